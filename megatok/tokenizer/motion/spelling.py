"""How motion tokens are spelled, and in which order they join a vocabulary."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from megatok.checks import whole_number
from megatok.errors import ConfigError, MismatchError

MAX_CODES = 1 << 20
MASK_RATE = 0.15
TASK_TOKENS = {"t2m": "<T2M>", "m2t": "<M2T>", "denoise": "<DENOISE>"}
NO_PARTICIPANT = "<PID_NULL>"
RAW_BEGIN, RAW_END, RAW_PAD = "<M_START>", "<M_END>", "<PAD>"
_MASK = "<MOTION_MASK>"


@dataclass(frozen=True, kw_only=True)
class MotionSpelling:
    """The tokens of one spelling. `codes` are numbered through all levels."""

    begin: str
    end: str
    mask: str
    codes: list[str]
    in_order: list[str]
    """Every token that comes before the participants', in the order of the ids."""


def spell(name: str, codebook_size: int, levels: int = 1) -> MotionSpelling:
    count = whole_number("codebook_size", codebook_size, least=1)
    count *= whole_number("levels", levels, least=1)
    tasks = TASK_TOKENS.values()
    if count > MAX_CODES:
        raise ConfigError(f"That makes {count:,} motion codes. Give at most {MAX_CODES:,} in all.")

    if name == "default":
        begin, end, mask = "<MOT_BEGIN>", "<MOT_END>", _MASK
        codes = [f"<motion_{number}>" for number in range(count)]
        in_order = [begin, end, *codes, *tasks, mask]
    elif name == "raw":
        begin, end, mask = RAW_BEGIN, RAW_END, _MASK
        codes = [f"<M{number}>" for number in range(count)]
        in_order = [RAW_PAD, begin, end, *codes, *tasks, mask]
    elif name == "motiongpt":  # its markers are the three numbers after the codebook
        *codes, begin, end, mask = map(_motiongpt_token, range(count + 3))
        in_order = [*codes, begin, end, mask, *tasks]
    else:
        raise ConfigError(f"Unknown motion spelling {name!r}. Give default, raw or motiongpt.")
    return MotionSpelling(begin=begin, end=end, mask=mask, codes=codes, in_order=in_order)


def check_motiongpt_size(count: int, holds: Callable[[str], bool]) -> None:
    """Its markers are its last numbers, so under a wrong size other tokens would pass for them."""
    first, last, beyond = (_motiongpt_token(number) for number in (0, count + 2, count + 3))
    if holds(first) and (holds(beyond) or not holds(last)):
        raise MismatchError(
            f"This vocabulary has MotionGPT's tokens, but they do not end with {last}, as they "
            f"would with {count} codes. Give the codebook size that it was made with."
        )


def _motiongpt_token(number: int) -> str:
    return f"<motion_id_{number}>"


def participant_token(participant: str | int | None) -> str:
    return NO_PARTICIPANT if participant is None else f"<PID_{participant}>"


def participant_tokens(participants: Iterable[str | int] | None) -> list[str]:
    """The token for nobody, then one for each participant. None at all if there are none."""
    if isinstance(participants, str):
        raise ConfigError(f"The participants are the one string {participants!r}. Give a list.")
    tokens = [] if participants is None else list(map(participant_token, participants))
    if NO_PARTICIPANT in tokens or participant_token("") in tokens:
        raise ConfigError(
            f"A participant is empty, None or named NULL, but {NO_PARTICIPANT} already stands for "
            "a missing one. Rename it or leave it out."
        )
    for token, count in Counter(tokens).items():
        if count > 1:
            raise ConfigError(f"{count} participants would share {token}. List each one once.")
    return [NO_PARTICIPANT, *tokens] if tokens else []
