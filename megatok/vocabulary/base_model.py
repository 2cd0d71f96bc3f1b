"""The BPE model of a tokenizer that is to be extended, and how it encodes single words."""

import logging

import numpy as np

from megatok.errors import ConfigError, ExportError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.character.counts import code_points
from megatok.tokenizer.engines.encoded import Encoded, batches
from megatok.tokenizer.engines.encoder import Encoder
from megatok.tokenizer.engines.engine import EngineMismatchError
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.tokenizer_json import MARK_SPACES, SPACE_MARK, Definition
from megatok.tokenizer.huggingface import BYTE_TOKEN, HuggingFaceTokenizer
from megatok.tokenizer.pruned.renumbering import merges_of
from megatok.vocabulary.merges import Words
from megatok.vocabulary.rebuilding import editable_form
from megatok.vocabulary.words.counts import WordCounts
from megatok.vocabulary.words.splitting import Splitting

logger = logging.getLogger("megatok")

_WORDS_THAT_PAY_FOR_ENGINE = 50_000
_BYTES_AT_ONCE = 1 << 21


class BaseModel:
    """Refuses a tokenizer that cannot be extended."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        try:
            self.definition, self.settings = editable_form(tokenizer)
        except ExportError as error:
            raise ConfigError(f"Cannot extend {tokenizer!r}. {error}") from error
        self.splitting = Splitting.of(self.definition)
        self._is_byte_level = self.splitting.is_byte_level
        self._model = model = self.definition["model"]
        if obstacle := self._obstacle():
            raise ConfigError(
                f"Cannot extend {tokenizer!r}: {obstacle}. Only byte-level BPE, and SentencePiece "
                "BPE with byte fallback, can go on training. For whole words, use --add-tokens."
            )
        model["merges"] = [(left, right) for left, right, _ in merges_of(model)]
        self.size = tokenizer.vocab_size
        self._tokenizer = tokenizer

    def _obstacle(self) -> str | None:
        model = self._model
        if model.get("type") != "BPE":
            return f"it is a {model.get('type')} model, which has no merges"
        if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
            return "its tokens mark their place in a word"
        if model.get("dropout"):
            return "it skips merges at random"
        if self._is_byte_level == bool(model.get("byte_fallback")):
            return "it does not spell unknown characters in bytes"
        if not self._is_byte_level and SPACE_MARK not in model["vocab"]:
            return "it has no token for the space"
        if not self._is_byte_level and any(BYTE_TOKEN.search(each[2]) for each in merges_of(model)):
            return "it merges its byte tokens, so that a new character could make a text longer"
        return None

    def bytes_of(self, spelling: str) -> bytes:
        return tokenizer_json.unspell_bytes(spelling) if self._is_byte_level else spelling.encode()

    def encode(self, counted: WordCounts) -> tuple[Words, list[str]]:
        """The words as ids, and each id's spelling.

        The bytes or characters that the model lacks are given the ids from `size` on.
        """
        texts = counted.texts()
        vocab = self._model["vocab"]
        lacking = sorted(self._alphabet(texts) - vocab.keys())
        vocab = vocab | {letter: each for each, letter in enumerate(lacking, self.size)}
        spellings = [""] * (self.size + len(lacking))
        added = ((token["content"], token["id"]) for token in self.definition["added_tokens"])
        for spelling, token_id in (*vocab.items(), *added):
            spellings[token_id] = spelling

        is_fit = self._is_byte_level and self.splitting.family and not lacking
        reference = self._tokenizer if is_fit else self._for_single_words(vocab)
        wants_engine = self._tokenizer.context.engine != "reference"
        pays = wants_engine and len(texts) > _WORDS_THAT_PAY_FOR_ENGINE
        try:
            encoded = _encoded(reference, texts, refusal=None if pays else "it would not pay")
        except EngineMismatchError as error:
            logger.warning("%s The reference encodes the words again. Please report this.", error)
            encoded = _encoded(reference, texts, refusal=str(error))
        return Words(encoded.ids, encoded.lengths, counted.counts), spellings

    def _alphabet(self, texts: Texts) -> set[str]:
        if self._is_byte_level:
            return set(tokenizer_json.spell_bytes(bytes(range(256))))
        codes = np.flatnonzero(np.bincount(code_points(str(texts.utf8, "utf-8"))))
        return set(map(chr, codes.tolist())) - {" "}

    def _for_single_words(self, vocab: dict[str, int]) -> Tokenizer:
        """The model, with no step before it that would change a word or split it again."""
        stages: Definition = {"normalizer": MARK_SPACES}
        if self._is_byte_level:
            # Engines know only the families' splittings, which leave a single word whole.
            whole = [tokenizer_json.byte_level(use_regex=False)]
            steps = self.splitting.steps if self.splitting.family else whole
            stages = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
        definition = tokenizer_json.define(self._model | {"vocab": vocab}, specials={}, **stages)
        return HuggingFaceTokenizer(definition=tokenizer_json.encode(definition), roles={})


def _encoded(reference: Tokenizer, texts: Texts, *, refusal: str | None) -> Encoded:
    encoder = Encoder(reference.describe(), reference, refusal=refusal)
    parts = [encoder.encode(texts[some]) for some in batches(texts.sizes, _BYTES_AT_ONCE)]
    ids, lengths = zip(Encoded.of([]), *parts, strict=True)
    return Encoded(np.concatenate(ids, dtype=np.int32, casting="unsafe"), np.concatenate(lengths))
