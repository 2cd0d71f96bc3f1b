"""Splitting documents into sentences with NLTK's Punkt, as Megatron's tool does."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from megatok.errors import ConfigError, import_extra

_WINDOW = 1_000_000  # Megatron splits a long text in windows of this many characters


@dataclass(frozen=True)
class Sentences:
    lang: str
    keep_newlines: bool

    def split(self, value: str | list[str]) -> list[str]:
        punkt = _punkt(self)
        return [
            sentence
            for text in ([value] if isinstance(value, str) else value)
            for start in range(0, len(text), _WINDOW)
            for sentence in punkt.tokenize(text[start : start + _WINDOW])
        ]


@cache
def _punkt(options: Sentences) -> Any:
    punkt = import_extra("nltk.tokenize.punkt", extra="sentences")
    try:
        splitter = punkt.PunktTokenizer(options.lang)
    except (LookupError, OSError, ValueError) as error:
        raise ConfigError(
            f"NLTK has no Punkt model for {options.lang!r}. Check --lang, or fetch the models "
            "with 'python -m nltk.downloader punkt_tab' (NLTK_DATA says where they go)."
        ) from error
    if options.keep_newlines:
        # The whitespace after a sentence's end counts as part of that sentence.
        context = r"\S*%(SentEndChars)s\s*(?=(?P<after_tok>%(NonWord)s|(?P<next_tok>\S+)))"
        rules = type("Rules", (punkt.PunktLanguageVars,), {"_period_context_fmt": context})
        splitter._lang_vars = rules()
    return splitter
