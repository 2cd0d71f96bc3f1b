"""Megatron's prompt formats. Saved tokenizers name them, so what they train must not change."""

from collections.abc import Container
from dataclasses import dataclass
from importlib.resources import files

from megatok.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    template: str | None = None
    """None is the tokenizer's own."""
    unspaced_template: str | None = None
    """For a vocabulary that itself puts a space after `[INST]`, as SentencePiece does."""
    markers: tuple[str, ...] = ()
    """What the template expects to be single tokens."""
    pad: str | None = None
    """Megatron's choice, taken where the vocabulary holds it."""
    system_message: str | None = None
    """What `force_system_message` puts first."""
    parses_content: bool = False
    adds_bos: bool = False
    """Whether plain texts get a BOS, whatever the tokenizer's own habit."""
    force_eod: bool = False
    """Whether a dataset has to append `eod`, for lack of an end of turn."""


def _each_turn(body: str, *, prompt: str = "", bos: bool = False) -> str:
    """A template from the expression for one turn `m`, and the generation prompt."""
    return (
        ("{{ bos_token }}" if bos else "")
        + f"{{% for m in messages %}}{{{{ {body} }}}}{{% endfor %}}"
        + (f"{{{{ {prompt!r} if add_generation_prompt }}}}" if prompt else "")
    )


def _by_role(**turns: str) -> str:
    """An expression for a turn, from one for each role. Other roles give nothing."""
    return " else ".join(f"({turn}) if m.role == {role!r}" for role, turn in turns.items())


def _chatml(start: str, end: str, *, bos: bool) -> str:
    turn = rf"{start!r} ~ m.role ~ '\n' ~ m.content ~ {end!r} ~ '\n'"
    return _each_turn(turn, prompt=f"{start}assistant\n", bos=bos)


def _mistral(space: str) -> str:
    user, assistant = (
        f"'[INST]{space}' ~ m.content ~ '[/INST]'",
        f"'{space}' ~ m.content ~ eos_token",
    )
    return _each_turn(_by_role(user=user, assistant=assistant), bos=True)


_CHATML = ("<|im_start|>", "<|im_end|>")
_NEMOTRON5 = ("<SPECIAL_14>", "<SPECIAL_15>")
_NEMOTRON_PAD = "<SPECIAL_233>"
_TEXT = "m.content | trim"
_TEXT_WITHOUT_SWITCHES = "m.content | replace('/think', '') | replace('/no_think', '') | trim"

_LLAMA3P1 = PromptFormat(
    template=files(__package__).joinpath("llama3p1.jinja").read_text("utf-8"),
    markers=("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    pad="<|finetune_right_pad_id|>",
)
_QWEN = PromptFormat(
    template=_chatml(*_CHATML, bos=False),
    markers=_CHATML,
    system_message="You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
)

FORMATS = {
    "default": PromptFormat(),
    "chatml": PromptFormat(),
    "llama3": PromptFormat(pad="<|end_of_text|>"),
    "nemotron6-moe": PromptFormat(pad="<unk>"),
    "llama3p1": _LLAMA3P1,
    "llama3p2": _LLAMA3P1,
    "qwen2p0": _QWEN,
    "qwen2p5": _QWEN,
    "mistral": PromptFormat(
        template=_mistral(" "),
        unspaced_template=_mistral(""),
        pad="<unk>",
    ),
    "nvlm-yi-34b": PromptFormat(
        template=_chatml(*_CHATML, bos=True), markers=_CHATML, adds_bos=True
    ),
    "nemotron5": PromptFormat(
        template=_chatml(*_NEMOTRON5, bos=True), markers=_NEMOTRON5, pad=_NEMOTRON_PAD
    ),
    "nemotron5-aligned": PromptFormat(
        template=_each_turn(
            r"m.role | capitalize ~ '\n' ~ m.content ~ '\n[PREFIX]'", prompt="Assistant\n", bos=True
        ),
        markers=("[PREFIX]",),
        pad=_NEMOTRON_PAD,
    ),
    "nemotron-h-aligned": PromptFormat(
        template=_each_turn(
            _by_role(
                system=rf"'<SPECIAL_10>System\n' ~ {_TEXT} ~ '\n'",
                user=rf"'<SPECIAL_11>User\n' ~ {_TEXT} ~ '\n<SPECIAL_11>Assistant\n'",
                assistant=rf"{_TEXT} ~ '\n'",
            )
        ),
        markers=("<SPECIAL_10>", "<SPECIAL_11>"),
        pad=_NEMOTRON_PAD,
        force_eod=True,
    ),
    "nemotron-nano-v2": PromptFormat(
        template=_each_turn(
            _by_role(
                system=rf"'<SPECIAL_10>System\n' ~ {_TEXT_WITHOUT_SWITCHES} ~ '\n'",
                user=rf"'<SPECIAL_11>User\n' ~ {_TEXT_WITHOUT_SWITCHES} ~ '\n'",
                assistant=rf"'<SPECIAL_11>Assistant\n' ~ {_TEXT} ~ '\n<SPECIAL_12>\n'",
            ),
            prompt="<SPECIAL_11>Assistant\n",
        ),
        markers=("<SPECIAL_10>", "<SPECIAL_11>", "<SPECIAL_12>"),
        pad="<unk>",
    ),
    "identity": PromptFormat(template=_each_turn("m.content"), pad="<unk>", parses_content=True),
}

IMAGE = "<image>"
IMAGE_TAGS = {"": ("", ""), "nvlm": ("<Image>", "</Image>"), "internvl": ("<img>", "</img>")}


def with_processor_markup(template: str, tokens: Container[str]) -> str:
    """`template` for images that take several positions.

    Gemma 3's writes only an opening tag, around which its processor puts the rest.
    """
    opening, placeholder, closing = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
    if placeholder in template or placeholder not in tokens or closing not in tokens:
        return template
    return template.replace(opening, f"\n\n{opening}{placeholder}{closing}\n\n")


def format_named(name: str) -> PromptFormat:
    if name not in FORMATS:
        raise ConfigError(f"Unknown prompt format {name!r}. Give one of {', '.join(FORMATS)}.")
    return FORMATS[name]
