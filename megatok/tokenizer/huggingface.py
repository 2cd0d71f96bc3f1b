"""A `tokenizer.json`, encoded by the tokenizers library. transformers is not needed for it."""

import re
import struct
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

import msgspec

from megatok.errors import FileError, library_failure
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.cache import Entry, installed_version
from megatok.tokenizer.core.codec import Roles
from megatok.tokenizer.core.decoding import Piece
from megatok.tokenizer.core.description import Description, MarkerRule, TokenizersModel
from megatok.tokenizer.core.fingerprint import hash_bytes
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.core.spans import Encoding, Place, within
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.tokenizer_json import Definition, essentials, stages

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_FIRST_WORD_ONLY = re.compile(rb'"prepend_scheme":\s*"first"')
_NO_TOKEN = 2**32 - 1


class _Essence(msgspec.Struct):
    """What the fingerprint takes from a definition."""

    meanings: list[bytes]
    rules: dict[str, Any]


class HuggingFaceTokenizer(Tokenizer):
    """
    Args:
        definition: The content of a `tokenizer.json`.
        roles: The fields of `Roles`.
        config: Entries for `tokenizer_config.json` that do not bear on ids, kept for export.
    """

    backend = "tokenizers"
    _file_names: ClassVar[Mapping[str, str]] = {"definition": "tokenizer.json"}

    def __init__(
        self,
        *,
        definition: bytes,
        roles: Mapping[str, Any],
        parse_special: bool = True,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.definition = definition
        self.config = dict(config or {})
        library, self._ids = _load(definition, parse_special=parse_special)
        self._library = library
        self._variants: dict[tuple[bool, bool], Any] = {}
        prefix, suffix = _edges(library)
        library.post_processor = None  # it would also trim spaces off the offsets
        added = library.get_added_tokens_decoder()
        super().__init__(
            vocab_size=max(self._ids.values(), default=-1) + 1,
            roles=Roles(**roles),
            markers={token.content: token_id for token_id, token in added.items()},
            special_ids=[token_id for token_id, token in added.items() if token.special],
            parse_special=parse_special,
            prefix=prefix,
            suffix=suffix,
        )
        self.normalized_markers = frozenset(
            each.content for each in added.values() if each.normalized
        )

    def parsed_definition(self) -> Definition:
        parsed: Definition = msgspec.json.decode(self.definition)
        return parsed

    def _encode_plain(self, text: str) -> list[int]:
        ids: list[int] = self._library.encode(text).ids
        return ids

    # The library finds markers itself, with rules for the spaces around them that only it knows.
    _encode = _encode_plain

    def _encode_spans(self, text: str, literal: Sequence[Span] | None, place: Place) -> Encoding:
        parsed = self._run(text, self.parse_special or literal is not None, place)
        if not literal:
            return parsed
        controls = [
            index
            for index, (token_id, span) in enumerate(zip(*parsed, strict=True))
            if self._is_control(token_id, text, span)
        ]
        hidden = {index for index in controls if _hides(text, parsed.spans[index], literal)}
        kept = [index for index in controls if index not in hidden]
        # Between two control tokens that stay, encode again if one there must be text.
        whole, size = Encoding([], []), len(parsed.ids)
        for before, after in pairwise([-1, *kept, size]):
            first = before + 1
            if not hidden.isdisjoint(range(first, after)):
                start = parsed.spans[before][1] if first else 0
                end = parsed.spans[after][0] if after < size else len(text)
                run = self._run(text[start:end], False, Place.LATER if start else place)
                whole.ids.extend(run.ids)
                whole.spans.extend((start + a, start + b) for a, b in run.spans)
                first = after
            whole.ids.extend(parsed.ids[first : after + 1])
            whole.spans.extend(parsed.spans[first : after + 1])
        return whole

    def _is_control(self, token_id: int, text: str, span: Span) -> bool:
        if token_id == self.unk:  # it also stands for text that the model does not know
            return text[slice(*span)].strip() in self.markers
        return token_id in self.special_ids

    def _run(self, text: str, parse_special: bool, place: Place) -> Encoding:
        key = (parse_special, place is Place.LATER and self._prefixes_first_word_only)
        if key == (self.parse_special, False):
            library = self._library
        elif (library := self._variants.get(key)) is None:
            definition = self.definition
            if key[1]:
                definition = _FIRST_WORD_ONLY.sub(b'"prepend_scheme":"never"', definition)
            library = self._variants[key] = _load(definition, parse_special=parse_special)[0]
            library.post_processor = None
        encoding = library.encode(text)
        return Encoding(encoding.ids, encoding.offsets)

    @cached_property
    def _prefixes_first_word_only(self) -> bool:
        return _FIRST_WORD_ONLY.search(self.definition) is not None

    @cached_property
    def _decoders(self) -> dict[str, Definition]:
        decoder = self._library.decoder
        steps = stages(msgspec.json.decode(decoder.__getstate__()) if decoder else None)
        return {step["type"]: step for step in steps}

    def _piece(self, token_id: int) -> Piece:
        token: str | None = self._library.id_to_token(token_id)
        if token is None:
            raise KeyError(token_id)
        if "ByteLevel" in self._decoders:
            return Piece.plain(self._byte_level_meaning(token))
        if "ByteFallback" in self._decoders and (byte := BYTE_TOKEN.fullmatch(token)):
            return Piece.plain(bytes.fromhex(byte[1]))
        if "BPEDecoder" in self._decoders:
            return Piece.plain(token.replace(self._decoders["BPEDecoder"]["suffix"], " ").encode())
        if self._library.decoder is None:
            return Piece(f" {token}".encode(), token.encode())
        # The other decoders look at one token at a time, and at whether it is the first.
        decode = self._library.decoder.decode
        return Piece(decode(["a", token])[1:].encode(), decode([token]).encode())

    def _byte_level_meaning(self, token: str) -> bytes:
        return token.encode() if token in self.markers else tokenizer_json.unspell_bytes(token)

    def meanings(self) -> list[bytes]:
        return list(self._essence.meanings)

    @cached_property
    def _essence(self) -> _Essence:
        entry = Entry[_Essence](
            "essence", _Essence, self.definition, installed_version("tokenizers")
        )
        return entry.get(lambda: _Essence(self._meanings(), _rules_of(self.parsed_definition())))

    def _meanings(self) -> list[bytes]:
        if "ByteLevel" not in self._decoders:
            return super().meanings()
        tokens = (self.inv_vocab.get(token_id, "") for token_id in range(self.vocab_size))
        return list(map(self._byte_level_meaning, tokens))

    def _vocabulary(self) -> dict[str, int]:
        return self._ids

    def _arguments(self) -> dict[str, Any]:
        return {
            "definition": self.definition,
            "roles": {**self.roles.named(), "additional": list(self.roles.additional)},
            "parse_special": self.parse_special,
            "config": self.config,
        }

    def _renamed_arguments(self, names: Mapping[str, str]) -> dict[str, Any]:
        definition = self.parsed_definition()
        model, added = definition["model"], definition.setdefault("added_tokens", [])
        if isinstance(model["vocab"], list):
            model["vocab"] = [(names.get(token, token), score) for token, score in model["vocab"]]
        else:
            model["vocab"] = {names.get(token, token): i for token, i in model["vocab"].items()}
        for token in added:
            token["content"] = names.get(token["content"], token["content"])
        for old in sorted(names.keys() - self.markers.keys()):  # such as BERT's [unused0]
            added.append(tokenizer_json.added_token(names[old], self._ids[old], special=True))
        content = tokenizer_json.encode(tokenizer_json.mended(definition))
        return self._arguments() | {"definition": content}

    def _rules(self) -> dict[str, Any]:
        return self._essence.rules | {"parse_special": self.parse_special}

    def describe(self) -> Description:
        rules = {
            token.content: MarkerRule(
                normalized=token.normalized,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                needs_reference=token.single_word,
            )
            for token in self._library.get_added_tokens_decoder().values()
        }
        model = TokenizersModel(self.definition)
        return Description(model=model, markers=self.parsed_markers(), rules=rules)

    def huggingface_files(self) -> dict[str, bytes]:
        return tokenizer_json.folder_files(self, self.definition, self.config)


def _rules_of(parsed: Definition) -> dict[str, Any]:
    model = parsed["model"]
    vocab, merges = model.pop("vocab"), model.pop("merges", [])
    scores = [score for _, score in vocab] if isinstance(vocab, list) else []
    pairs = (merge if isinstance(merge, str) else " ".join(merge) for merge in merges)
    return {
        "normalizer": essentials(list(stages(parsed.get("normalizer")))),
        "pre_tokenizer": essentials(list(stages(parsed.get("pre_tokenizer")))),
        "added_tokens": essentials(parsed.get("added_tokens", [])),
        "model": essentials(model),
        "merges": hash_bytes("\n".join(pairs).encode()),
        "scores": hash_bytes(struct.pack(f"<{len(scores)}f", *scores)),
    }


def _hides(text: str, span: Span, literal: Sequence[Span]) -> bool:
    """Whether a marker's spelling, without the spaces that it swallowed, touches `literal`."""
    found = text[slice(*span)]
    start = span[0] + len(found) - len(found.lstrip())
    return bool(within(literal, start, start + len(found.strip())))


def _load(definition: bytes, *, parse_special: bool) -> tuple[Any, dict[str, int]]:
    """The library's tokenizer, and its vocabulary."""
    import tokenizers

    with library_failure(FileError, "it is cut short, or no tokenizer.json"):
        library = tokenizers.Tokenizer.from_buffer(definition)
    ids = library.get_vocab(with_added_tokens=True)
    if isinstance(library.model, tokenizers.models.Unigram):
        # Built again, for exact scores (see unigram_scores.py). Also, such a model would find
        # control tokens in text by itself; with a space in their names it cannot.
        model = msgspec.json.decode(definition)["model"]
        vocab = [(token, float(score)) for token, score in model["vocab"]]
        for token_id, token in library.get_added_tokens_decoder().items():
            if token.special and not parse_special and token_id < len(vocab):
                vocab[token_id] = (f"{token.content} ", vocab[token_id][1])
        fallback = model.get("byte_fallback", False)
        library.model = tokenizers.models.Unigram(vocab, model.get("unk_id"), fallback)
    # Settings left over from a model's fine-tuning would cut or pad every document.
    library.no_truncation()
    library.no_padding()
    library.encode_special_tokens = not parse_special
    return library, ids


def _edges(library: Any) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before and after a text."""
    text = library.encode("", add_special_tokens=False)
    text.pad(1, pad_id=_NO_TOKEN)  # a one-token text that no vocabulary can fail to encode
    ids: list[int] = library.post_process(text).ids
    return ids[: ids.index(_NO_TOKEN)], ids[ids.index(_NO_TOKEN) + 1 :]
