"""The ways in which byte-level vocabularies split text into words, as one table.

To add a family whose splitting gigatoken has, add a row and run `python -m scripts.suspects`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Family:
    """Vocabularies that split text alike."""

    names: tuple[str, ...]
    """For `--tiktoken-pattern`. The first also names the family's set in suspects.json."""
    pattern: str
    variants: tuple[str, ...] = ()
    """Other regexes in use that split the same."""
    first: tuple[str, ...] = ()
    """Regexes that cut the text before `pattern` does. A rank file cannot have any."""
    engine_pattern: str | None = None
    """The regex by which gigatoken knows this splitting, if that is not `pattern`."""
    engine_scheme: str | None = None
    """gigatoken's name for a splitting that it knows by no regex, and has for ranks alone."""
    differs_at: str | None = None
    """A Python regex for the places where the engine's splitting is not this one."""


_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SYMBOL, _SPACES = r" ?[^\s\p{L}\p{N}]", r"\s+(?!\S)|\s+"
_BLANKS = rf"\s*[\r\n]+|{_SPACES}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_GPT2_WORDS = rf" ?\p{{L}}+| ?\p{{N}}+|{_SYMBOL}+|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOL}+[\r\n]*|{_BLANKS}"
_CL100K = (
    rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}+\p{{L}}++|\p{{N}}{{1,3}}+|{_SYMBOL}++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)


def _cased_words(*, ending: str = "", within: str = "") -> str:
    """Words that also end where lower case turns to upper."""
    upper, lower = f"[{_UPPER}{within}]", f"[{_LOWER}{within}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


GPT2 = Family(
    names=("gpt2", "r50k", "gpt-neox"),
    pattern=rf"'s|'t|'re|'ve|'m|'ll|'d|{_GPT2_WORDS}",
    variants=(
        rf"'(?:[sdmt]|ll|ve|re)|{_GPT2_WORDS}",
        rf"'(?:[sdmt]|ll|ve|re)| ?\p{{L}}++| ?\p{{N}}++|{_SYMBOL}++|\s++$|\s+(?!\S)|\s",
    ),
    engine_pattern=rf"'(?:[sdmt]|ll|ve|re)|{_GPT2_WORDS}",
)
FAMILIES = (
    Family(
        names=("v1",),
        pattern=rf"{_LEAD}+\p{{L}}+|\p{{N}}|{_SYMBOL}++[\r\n]*|\s*[\r\n]|{_SPACES}",
        engine_pattern=_QWEN2,
        # Qwen 2 ends a word after 's and the like. After a space or a symbol, neither starts one.
        # Case folding makes an s of the long s, but not in a regex of bytes.
        differs_at=r"""'(?<![ !-/:-@\[-`{-~]')(?i:[sdmt]|ſ|ll|ve|re)[^\0-@\[-`{-\x7f]""",
    ),
    Family(
        names=("v2", "tekken", "nemotron"),
        pattern=rf"{_cased_words()}|\p{{N}}|{_SYMBOL}+[\r\n/]*|{_BLANKS}",
    ),
    GPT2,
    Family(
        names=("llama3", "olmo2", "glm"),
        pattern=rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOL}+[\r\n]*|{_BLANKS}",
        variants=(
            rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOL}+[\r\n]*"
            rf"|\s*[\r\n]|{_SPACES}",
            rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}+\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOL}++[\r\n]*"
            rf"|\s*[\r\n]|{_SPACES}",
        ),
    ),
    Family(
        names=("cl100k",),
        pattern=_CL100K,
        variants=(_CL100K.replace("{1,3}+", "{1,3}").replace("$", r"\z"),),
        engine_pattern=f"{_CL100K}+",
    ),
    Family(
        names=("o200k", "llama4"),
        pattern=_cased_words(ending=f"{_CONTRACTION}?")
        + rf"|\p{{N}}{{1,3}}|{_SYMBOL}+[\r\n/]*|{_BLANKS}",
    ),
    Family(names=("qwen2", "qwen3"), pattern=_QWEN2),
    Family(
        names=("qwen3.5",),
        pattern=rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
        rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}",
    ),
    Family(
        names=("kimi",),
        pattern=r"[\p{Han}]+|"
        + _cased_words(ending=f"{_CONTRACTION}?", within=r"&&[^\p{Han}]")
        + rf"|\p{{N}}{{1,3}}|{_SYMBOL}+[\r\n]*|{_BLANKS}",
        engine_scheme="kimi",
    ),
    Family(
        names=("deepseek-v3",),
        first=(r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"),
        # Its file has line breaks themselves, where the others have their escapes.
        pattern=r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
        f"|\\s*[\r\n]+|{_SPACES}",
    ),
)
PATTERNS = {name: each.pattern for each in FAMILIES if not each.first for name in each.names}

# What the regex engine of tokenizers reads otherwise than tiktoken's: there {1,3}+ repeats and is
# not possessive, ^ and $ match at each line, and the flag m lets a dot match a line break.
_READ_OTHERWISE = re.compile(r"[\d,]\}\+|(?<![\\\[])\^|(?<!\\)\$|\(\?[a-z]*[ms]")


def is_portable(pattern: str) -> bool:
    """Whether tokenizers is sure to split by this regex of tiktoken's as tiktoken does."""
    return _READ_OTHERWISE.search(pattern) is None


def portable_form(pattern: str) -> str | None:
    """A regex by which tokenizers splits as tiktoken does by `pattern`, if one is known."""
    family = family_of([pattern])
    return next(filter(is_portable, [pattern, *(family.variants if family else ())]), None)


def family_of(regexes: Sequence[str]) -> Family | None:
    """The family that splits by these regexes, one after another."""
    for family in FAMILIES:
        if any([*family.first, last] == regexes for last in (family.pattern, *family.variants)):
            return family
    return None
