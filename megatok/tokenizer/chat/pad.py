"""Choosing a pad token that no trained position holds."""

from collections.abc import Collection, Iterator
from itertools import count

from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.templates.encoder import turn_frame
from megatok.tokenizer.templates.renderers import Renderer

_HARD_TO_ENCODE = "\U00010348\ua66e\u0f12"


def choose_pad(
    base: Tokenizer, renderer: Renderer, *, wanted: str | None, declared: Collection[str]
) -> str:
    """`wanted`, else the base's own, else an unused special token, else a name for a new one."""
    free = _unwritten(base, renderer, declared)
    with_job = {*base.roles.named().values(), *base.roles.additional}
    jobless = [each for each in free if each not in with_job]
    candidates = [
        base.control_tokens().get(wanted or ""),
        # Megatron's other datasets refuse a pad that also ends documents.
        None if base.pad == base.eod else base.pad,
        *(each for each in jobless if "pad" in free[each].lower()),
        *jobless,
        base.unk if base.unk not in (base.eod, base.bos) else None,
    ]
    for candidate in candidates:
        if candidate in free:
            return free[candidate]
    return new_pad(base, declared)


def new_pad(base: Tokenizer, declared: Collection[str]) -> str:
    return next(n for n in pad_names() if base.token_id(n) is None and n not in declared)


def pad_names() -> Iterator[str]:
    return (f"<pad_{number}>" if number else "<pad>" for number in count())


def pad_with_a_row(base: Tokenizer, renderer: Renderer, declared: Collection[str]) -> str | None:
    """One of the base's special tokens. transformers masks by position, so any of them will do."""
    roles, names = base.roles.named().values(), base.control_names
    unused = [each for each in _unwritten(base, renderer, declared) if each not in roles]
    return next((names[each] for each in (*unused, base.pad, base.eod) if each in names), None)


def _unwritten(base: Tokenizer, renderer: Renderer, declared: Collection[str]) -> dict[int, str]:
    """The special tokens that no conversation holds, the last one first."""
    controls, roles = base.control_tokens(), base.roles.named()
    written = renderer.source + turn_frame(renderer)
    in_use = {each for role, each in roles.items() if role != "pad" and f"{role}_token" in written}
    in_use |= {each for name, each in controls.items() if name in written or name in declared}
    if base.unk is not None and base.unk in base.tokenize(_HARD_TO_ENCODE):
        in_use.add(base.unk)  # any answer may hold it
    motion = base.unpadded_layout.motion
    return {
        each: name
        for name, each in sorted(controls.items(), key=lambda item: -item[1])
        if each not in in_use and not any(each in ids for ids in motion)
    }
