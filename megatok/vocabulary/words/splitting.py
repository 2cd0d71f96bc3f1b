"""The words of a text, as the tokenizers library would split it, at many times its speed."""

import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
import tokenizers

from megatok.errors import ConfigError, ExportError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.character.counts import code_points
from megatok.tokenizer.core.description import MarkerRule
from megatok.tokenizer.core.markers import Spellings
from megatok.tokenizer.engines.digits import DIGITS
from megatok.tokenizer.engines.families import GPT2, PATTERNS, Family, family_of, portable_form
from megatok.tokenizer.engines.routes.byte_level import family_of_steps
from megatok.tokenizer.engines.suspects import Strings
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.tokenizer_json import SPACE_MARK, Definition, stages
from megatok.vocabulary.words.chunks import ChunkRules, chunks

_LETTER = r"\p{L}\p{M}" + "\u200c\u200d"  # Persian and Indic words hold these joiners
PLAIN_WORDS = Family(
    names=("plain",),
    pattern=rf"[ {SPACE_MARK}]?(?:[{_LETTER}]+|[^\s{SPACE_MARK}{_LETTER}\p{{N}}]+)|[\s\S]",
)
"""For SentencePiece, which does not split. Its trainer keeps letters, symbols and digits apart."""

_NFC = {"type": "NFC"}
# In every family, such a chunk is one word. The regex that finds them all at once is Arrow's.
_ONE_WORD = "[A-ZА-Я]*[a-zа-яё]*"
_ASCII_LEAD = r"[\t -&(-/:-@\[-`{-~]"
_CLASS = regex.compile(r"\\p\{\w+\}|\\s")


@dataclass(frozen=True, kw_only=True)
class Splitting:
    """The steps of a `tokenizer.json` that come before its model."""

    normalizers: Sequence[Definition] = ()
    steps: Sequence[Definition]
    markers: Mapping[str, MarkerRule] = field(default_factory=dict)
    """The tokens that are found by their spelling. They are no words, and part of none."""

    @classmethod
    def named(cls, pattern: str, markers: Sequence[str] = ()) -> "Splitting":
        """Byte-level splitting by one of the names that `--tiktoken-pattern` takes."""
        portable = portable_form(PATTERNS[pattern]) if pattern in PATTERNS else None
        if portable is None:
            raise ConfigError(f"The pattern is {pattern!r:.60}. Give one of {', '.join(PATTERNS)}.")
        steps = [tokenizer_json.split_on(portable), tokenizer_json.byte_level(use_regex=False)]
        return cls(steps=steps, markers=dict.fromkeys(markers, MarkerRule()))

    @classmethod
    def of_tokenizer(cls, tokenizer: Tokenizer) -> "Splitting":
        try:
            return cls.of(tokenizer_json.standard_form(tokenizer.huggingface_files())[0])
        except ExportError as error:
            raise ConfigError(
                f"Cannot split words as {tokenizer!r} does: {error} Or give --pattern."
            ) from error

    @classmethod
    def of(cls, definition: Definition) -> "Splitting":
        normalizers = list(stages(definition.get("normalizer")))
        steps = list(stages(definition.get("pre_tokenizer")))
        if definition["model"].get("byte_fallback"):
            normalizers = [step for step in normalizers if not _only_marks_spaces(step)]
            steps = [step for step in steps if not _only_marks_spaces(step)]
            steps.append(tokenizer_json.split_on(PLAIN_WORDS.pattern))
        markers = {
            token["content"]: MarkerRule(lstrip=token["lstrip"], rstrip=token["rstrip"])
            for token in definition["added_tokens"]
        }
        return cls(normalizers=normalizers, steps=steps, markers=markers)

    def __getstate__(self) -> dict[str, Any]:
        return {"normalizers": self.normalizers, "steps": self.steps, "markers": self.markers}

    @cached_property
    def family(self) -> Family | None:
        """The family that splits so, but for NFC and for single digits."""
        if list(self.normalizers) not in ([], [_NFC]):
            return None
        steps = list(self.steps[1:] if self._splits_digits else self.steps)
        if steps == [tokenizer_json.split_on(PLAIN_WORDS.pattern)]:
            return PLAIN_WORDS
        return family_of_steps(steps)

    @property
    def pattern(self) -> str | None:
        """The name that `--pattern` has for just this splitting, if it has one."""
        is_plain = self.family and not (self.normalizers or self._splits_digits)
        name = self.family.names[0] if self.family and is_plain else None
        return name if name in PATTERNS else None

    @property
    def is_byte_level(self) -> bool:
        return any(step["type"] == "ByteLevel" for step in self.steps)

    @property
    def _splits_digits(self) -> bool:
        return list(self.steps[:1]) == [DIGITS]

    # From texts to chunks.

    def chunks(self, texts: Texts) -> Any:
        """An Arrow array of the texts' parts between markers, cut where words surely end."""
        if marked := self.runs_of_marked(texts):
            runs = [run for each in marked.values() for run in each]
            texts = Texts.joined([texts.blanked(list(marked)), Texts.of(runs)])
        return chunks(texts, self._chunk_rules)

    def runs_of_marked(self, texts: Texts) -> dict[int, list[str]]:
        """For the index of each text that holds a marker, in order, its parts between markers."""
        marked = sorted(self._marker_sieve.texts_with_any(texts))
        return {index: list(self._between_markers(texts[index])) for index in marked}

    def _between_markers(self, text: str) -> Iterator[str]:
        position, before = 0, MarkerRule()
        for start, end in [*self._marker_search.find(text), (len(text), len(text))]:
            run, after = text[position:start], self.markers.get(text[start:end], MarkerRule())
            run = run.lstrip() if before.rstrip else run
            yield run.rstrip() if after.lstrip else run
            position, before = end, after

    @cached_property
    def _marker_sieve(self) -> Strings:
        return Strings(self.markers)

    @cached_property
    def _marker_search(self) -> Spellings:
        return Spellings(self.markers)

    @cached_property
    def _chunk_rules(self) -> ChunkRules | None:
        if self.family is None:
            return None
        return ChunkRules(
            symbols_take_newlines=self.family not in (GPT2, PLAIN_WORDS),
            last_space_leads=self.family != family_of([PATTERNS["cl100k"]]),
        )

    # From chunks to words.

    def is_one_word(self, distinct: Any) -> Any:
        """For each chunk of an Arrow array, whether it surely is a single word."""
        if self.family is None:
            return pa.repeat(False, len(distinct))
        leads_with_symbols = self.family not in (GPT2, PLAIN_WORDS) and not self.family.first
        lead = _ASCII_LEAD if leads_with_symbols else " "
        return pc.match_substring_regex(distinct, f"^{lead}?{_ONE_WORD}$")

    def words(self, distinct: list[str]) -> list[list[str]]:
        """The words of each chunk."""
        if self.family is None or self.family.first:
            return list(map(self.reference_words, distinct))
        words = list(map(self._shortcut.split, distinct))
        suspects = self._shortcut.suspects(distinct)
        if self.normalizers:
            suspects += (
                index
                for index, chunk in enumerate(distinct)
                if not unicodedata.is_normalized("NFC", chunk)
            )
        for index in suspects:
            words[index] = self.reference_words(distinct[index])
        return words

    def reference_words(self, text: str) -> list[str]:
        normalizer, splitter = self._reference.normalizer, self._reference.pre_tokenizer
        words = [word for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))]
        if self.is_byte_level:
            return [tokenizer_json.unspell_bytes(word).decode(errors="replace") for word in words]
        return words

    @cached_property
    def _reference(self) -> Any:
        definition = tokenizer_json.define(
            {"type": "BPE", "vocab": {}, "merges": []},
            specials={},
            normalizer={"type": "Sequence", "normalizers": self.normalizers},
            pre_tokenizer={"type": "Sequence", "pretokenizers": self.steps},
        )
        return tokenizers.Tokenizer.from_buffer(tokenizer_json.encode(definition))

    @cached_property
    def _shortcut(self) -> "_Shortcut":
        assert self.family
        return _Shortcut(self.family.pattern, splits_digits=self._splits_digits)


class _Shortcut:
    """A pattern run by the regex library, and the chunks that the reference would split otherwise.

    The two know different versions of Unicode. So each character is looked up in both, once.
    """

    def __init__(self, pattern: str, *, splits_digits: bool) -> None:
        # tiktoken's $ is the very end, and only version 1 of the syntax has && in a class.
        self.split = regex.compile(pattern.replace("$", r"\Z"), regex.V1).findall
        self._classes = set(_CLASS.findall(pattern))
        self._splits_digits = splits_digits
        self._is_checked = np.zeros(sys.maxunicode + 1, bool)
        self._is_suspect = np.zeros(sys.maxunicode + 1, bool)

    def suspects(self, distinct: list[str]) -> list[int]:
        codes = code_points("".join(distinct))
        self._check(np.unique(codes[~self._is_checked[codes]]).tolist())
        ends = np.fromiter(map(len, distinct), np.int64, len(distinct)).cumsum()
        holders = ends.searchsorted(np.flatnonzero(self._is_suspect[codes]), "right")
        indices: list[int] = np.unique(holders).tolist()
        return indices

    def _check(self, codes: list[int]) -> None:
        characters = "".join(map(chr, codes))
        # That step goes by Rust's Unicode, which may know of more digits.
        suspects = set(regex.findall(r"[\p{N}\p{Cn}]", characters) if self._splits_digits else ())
        for members in self._classes:
            removing = tokenizers.normalizers.Replace(tokenizers.Regex(f"{members}+"), "")
            theirs, ours = removing.normalize_str(characters), regex.sub(members, "", characters)
            suspects |= set(theirs) ^ set(ours)
        self._is_checked[codes] = True
        self._is_suspect[list(map(ord, suspects))] = True


def _only_marks_spaces(step: Definition) -> bool:
    spacing = step.get("pattern") == {"String": " "} or step.get("prepend") == SPACE_MARK
    return spacing or step["type"] == "Metaspace"
