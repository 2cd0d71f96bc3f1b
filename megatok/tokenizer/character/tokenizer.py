"""One id for each code point, looked up in a table."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from megatok.checks import MAX_VOCAB_SIZE, has_surrogates, whole_number
from megatok.errors import ConfigError, FileError
from megatok.io.files import output_path, write_atomically
from megatok.io.locations import locate
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.character import files as character_files
from megatok.tokenizer.character.counts import Order, choose, code_points, count_characters
from megatok.tokenizer.core.codec import Roles
from megatok.tokenizer.core.decoding import Ids, Piece, as_id_list
from megatok.tokenizer.core.spans import Encoding, Place
from megatok.tokenizer.formats import saved_folder, tokenizer_json
from megatok.tokenizer.loading import load_saved

_BYTES = character_files.BYTE_TOKENS
_AS_BYTES = -1


class CharacterTokenizer(Tokenizer):
    """One token for each code point, without normalisation.

    Args:
        vocab: Token to id. The tokens below that it lacks are appended.
        additional_special_tokens: More control tokens.
        added_tokens: Ordinary tokens that are found in text by their whole spelling.
        byte_fallback: Encode an unknown character as its UTF-8 bytes, not as `unk_token`.
            By default, if `vocab` holds `<0x00>` to `<0xFF>`.
        add_bos, add_eos, add_sep: The template: before a text, after it, and within a pair.
        parse_special: Whether a text that spells a special token gets its id.
        model_max_length: Only passed on to Hugging Face.
    """

    backend = "character"
    _file_names: ClassVar[Mapping[str, str]] = {"vocab": character_files.VOCABULARY}

    def __init__(
        self,
        vocab: Mapping[str, int] | None = None,
        unk_token: str = "[UNK]",
        pad_token: str = "[PAD]",
        bos_token: str = "[BOS]",
        eos_token: str = "[EOS]",
        sep_token: str = "[SEP]",
        *,
        cls_token: str | None = None,
        mask_token: str | None = None,
        additional_special_tokens: Sequence[str] = (),
        added_tokens: Sequence[str] = (),
        byte_fallback: bool | None = None,
        add_bos: bool = False,
        add_eos: bool = False,
        add_sep: bool = False,
        parse_special: bool = True,
        padding_side: Literal["left", "right"] = "right",
        model_max_length: int | None = None,
        chat_template: str | None = None,
    ) -> None:
        if padding_side not in ("left", "right"):
            raise ConfigError(f"padding_side is {padding_side!r}. Give 'left' or 'right'.")
        if model_max_length is not None:
            model_max_length = whole_number("model_max_length", model_max_length, least=1)
        self.padding_side, self.model_max_length = padding_side, model_max_length
        self._template = {"add_bos": add_bos, "add_eos": add_eos, "add_sep": add_sep}
        self._ids = ids = _checked({} if vocab is None else vocab)
        self.byte_fallback = _BYTES.keys() <= ids.keys() if byte_fallback is None else byte_fallback

        five = (unk_token, pad_token, bos_token, eos_token, sep_token)
        leading = dict(zip(("unk", "pad", "bos", "eos", "sep"), five, strict=True))
        optional = {"cls": cls_token, "mask": mask_token}
        self._role_tokens = leading | {role: name for role, name in optional.items() if name}
        self._leading = _spellings(five)
        self._additional = _spellings(additional_special_tokens)
        special = _spellings([*self._role_tokens.values(), *self._additional])
        self._added = [token for token in _spellings(added_tokens) if token not in special]
        self._trailing = [*(_BYTES if self.byte_fallback else ()), *special, *self._added]
        missing = [token for token in self._reserved() if token not in ids]
        first_free = max(ids.values(), default=-1) + 1
        ids.update((token, each) for each, token in enumerate(missing, first_free))

        roles = {role: ids[token] for role, token in self._role_tokens.items()}
        additional = [ids[token] for token in self._additional]
        super().__init__(
            vocab_size=first_free + len(missing),
            roles=Roles(**roles, eod=roles["eos"], additional=additional),
            markers={token: ids[token] for token in (*special, *self._added)},
            parse_special=parse_special,
            prefix=[roles["bos"]] if add_bos else [],
            suffix=[roles["eos"]] if add_eos else [],
        )
        self.note(chat_template=chat_template)
        self.character_counts: dict[str, int] = {}
        """What `train` counted, kept or not. It is not saved."""
        self._between = [roles["sep"]] if add_sep else []
        self._table = _table(ids, unknown=_AS_BYTES if self.byte_fallback else roles["unk"])
        self._byte_ids = np.array([ids[token] for token in _BYTES if self.byte_fallback], np.int32)

    def _reserved(self) -> list[str]:
        """The tokens that every vocabulary gets, whatever it was trained on."""
        return list(dict.fromkeys([*self._leading, *self._trailing]))

    # Changing the vocabulary.

    def train(
        self,
        texts: Iterable[str],
        *,
        min_count: int = 1,
        max_size: int | None = None,
        order: Order = "appearance",
        verbose: bool = True,
    ) -> Self:
        """Replace the vocabulary: the five special tokens, the characters, then the other tokens.

        `max_size` bounds the whole vocabulary, and the rarest characters make way.
        """
        count = partial(self.count_characters, texts)
        self.train_by(count, min_count=min_count, max_size=max_size, order=order)
        if verbose:
            print(f"Vocabulary size: {self.vocab_size}")
        return self

    def count_characters(self, texts: Iterable[str]) -> dict[str, int]:
        """Those outside the tokens that a text spells, in the order of first appearance."""
        return count_characters(texts, skipping=self._document_markers)

    def train_by(
        self,
        count: Callable[[], dict[str, int]],
        *,
        min_count: int,
        max_size: int | None,
        order: Order,
    ) -> None:
        """`train`, where the caller counts. `count` is called once the options are found sound."""
        if order not in get_args(Order):
            raise ConfigError(f"order is {order!r}. Give 'appearance' or 'sorted'.")
        min_count, reserved, room = whole_number("min_count", min_count), self._reserved(), None
        if max_size is not None:
            room = whole_number("max_size", max_size, least=len(reserved)) - len(reserved)
        counts = count()
        unreserved = {each: count for each, count in counts.items() if each not in reserved}
        characters = choose(unreserved, min_count=min_count, room=room, order=order)
        tokens = [*self._leading, *characters]
        self._rebuild(vocab={token: each for each, token in enumerate(tokens)})
        self.character_counts = counts

    def add_tokens(self, tokens: str | Iterable[str], *, special_tokens: bool = False) -> int:
        """Append tokens that are found by their whole spelling. Returns how many were new."""
        tokens, before = [tokens] if isinstance(tokens, str) else list(tokens), self.vocab_size
        if special_tokens:
            self._rebuild(additional_special_tokens=[*self._additional, *tokens])
        else:
            self._rebuild(added_tokens=[*self._added, *tokens])
        return self.vocab_size - before

    def snapshot(self) -> Self:
        return copy.copy(self)

    def _rebuild(self, **changes: Any) -> None:
        # Taking over a new object's whole state also drops all that was cached from the old.
        changed = type(self)(**self._options() | changes)
        changed.context, changed.character_counts = self.context, self.character_counts
        self.__dict__ = changed.__dict__

    # Encoding and decoding.

    def _encode(self, text: str) -> list[int]:
        if not self._document_markers.occur_in(text):
            return self._encode_plain(text)
        ids: list[int] = []
        for start, end, _, marker in self._split(text, None, Place.WHOLE):  # without the spans
            ids += self._encode_plain(text[start:end])
            if marker:
                ids.append(self.markers[marker])
        return ids

    def _encode_plain(self, text: str) -> list[int]:
        ids = self._table.take(code_points(text), mode="clip")
        if self.byte_fallback and ids.min(initial=0) == _AS_BYTES:
            ids = self._with_bytes(text, ids)[0]
        as_list: list[int] = ids.tolist()
        return as_list

    def _encode_plain_spans(self, text: str, place: Place) -> Encoding:
        ids, characters = self._with_bytes(text, self._table.take(code_points(text), mode="clip"))
        return Encoding(ids.tolist(), [(start, start + 1) for start in characters.tolist()])

    def _with_bytes(
        self, text: str, ids: NDArray[np.int32]
    ) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
        """The ids with bytes in place of unknown characters, and each id's character index."""
        content = np.frombuffer(text.encode(), np.uint8)
        opens = content & 0xC0 != 0x80
        characters = opens.cumsum() - 1
        per_byte = ids.take(characters)
        unknown = per_byte == _AS_BYTES
        per_byte[unknown] = self._byte_ids[content[unknown]]
        return per_byte[opens | unknown], characters[opens | unknown]

    def _piece(self, token_id: int) -> Piece:
        token = self.inv_vocab[token_id]
        is_byte = self.byte_fallback and token in _BYTES
        return Piece.plain(_BYTES[token] if is_byte else token.encode())

    def encode(
        self, text: str, text_pair: str | None = None, *, add_special_tokens: bool = True
    ) -> list[int]:
        """The ids of a text or a pair, within the template."""
        ids = self.tokenize(text, bos=False, eos=False)
        if text_pair is not None:
            ids += self._between if add_special_tokens else []
            ids += self.tokenize(text_pair, bos=False, eos=False)
        return [*self.prefix, *ids, *self.suffix] if add_special_tokens else ids

    def batch_encode(
        self,
        texts: Iterable[str],
        add_special_tokens: bool = False,
        padding: bool = False,
        truncation: bool = True,
        max_length: int | None = None,
    ) -> list[list[int]]:
        """Rows of ids. `add_special_tokens` wraps each in BOS and EOS, within `max_length`.

        `padding` fills them up to `max_length` or to the longest row, whichever is more.
        """
        rows = self.tokenize_batch(texts, bos=add_special_tokens, eos=add_special_tokens)
        if max_length is not None:
            edge = 1 if add_special_tokens else 0  # the ids at each end that are never cut
            max_length = whole_number("max_length", max_length, least=2 * edge)
            if truncation:
                for row in rows:
                    del row[max_length - edge : len(row) - edge]
        if padding:
            width = max([max_length or 0, *map(len, rows)])
            for row in rows:
                at = 0 if self.padding_side == "left" else len(row)
                row[at:at] = [self.pad] * (width - len(row))
        return rows

    def convert_ids_to_tokens(self, ids: Ids) -> list[str]:
        """Unlike `detokenize`, this gives the unknown token for an unknown id."""
        return [self.inv_vocab.get(each, self._role_tokens["unk"]) for each in as_id_list(ids)]

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        as_bytes = _BYTES if self.byte_fallback else {}
        content = b"".join(as_bytes.get(token) or token.encode() for token in tokens)
        return content.decode(errors="replace")

    def _vocabulary(self) -> dict[str, int]:
        return dict(sorted(self._ids.items(), key=lambda entry: entry[1]))

    def get_vocab(self) -> dict[str, int]:
        return dict(self.vocab)

    def __len__(self) -> int:
        return self.vocab_size

    # Saving and loading.

    def _options(self) -> dict[str, Any]:
        return {
            "vocab": self.vocab,
            **{f"{role}_token": token for role, token in self._role_tokens.items()},
            "additional_special_tokens": self._additional,
            "added_tokens": self._added,
            "byte_fallback": self.byte_fallback,
            **self._template,
            "parse_special": self.parse_special,
            "padding_side": self.padding_side,
            "model_max_length": self.model_max_length,
        }

    def _arguments(self) -> dict[str, Any]:
        return self._options() | {"vocab": msgspec.json.format(msgspec.json.encode(self.vocab))}

    def _renamed_arguments(self, names: Mapping[str, str]) -> dict[str, Any]:
        vocab = {names.get(token, token): each for token, each in self.vocab.items()}
        return super()._renamed_arguments(names) | {"vocab": msgspec.json.encode(vocab)}

    @classmethod
    def _restore(cls, arguments: dict[str, Any], *, trust_remote_code: bool) -> Self:
        return cls(**arguments | {"vocab": msgspec.json.decode(arguments["vocab"])})

    def _rules(self) -> dict[str, Any]:
        return {
            "added_tokens": sorted(self._added),
            "between": self._between,
            "byte_fallback": self.byte_fallback,
            "parse_special": self.parse_special,
        }

    def huggingface_files(self) -> dict[str, bytes]:
        config = {
            "padding_side": self.padding_side,
            "model_max_length": self.model_max_length,
            "additional_special_tokens": self._additional,
        }
        return tokenizer_json.folder_files(
            self,
            character_files.define(self, self._between, byte_fallback=self.byte_fallback),
            {name: value for name, value in config.items() if value},
        )

    def save_vocabulary(
        self, save_directory: str | os.PathLike[str], filename_prefix: str | None = None
    ) -> tuple[str]:
        """Write the vocabulary alone. `save_pretrained` also keeps the options."""
        prefix = f"{filename_prefix}-" if filename_prefix else ""
        path = output_path(save_directory) / (prefix + character_files.VOCABULARY)
        with write_atomically(path) as file:
            file.write(self._arguments()["vocab"])
        return (str(path),)

    @classmethod
    def from_vocab(cls, vocab: Mapping[str, int], **options: Any) -> Self:
        return cls(vocab, **options)

    @classmethod
    def from_json(cls, vocab_file: str | os.PathLike[str], **options: Any) -> Self:
        """From one file: a token-to-id object, or a `tokenizer.json` without merges."""
        path = locate(vocab_file).fetch([character_files.VOCABULARY])
        return cls._from_files(character_files.read_file(path) | options, path)

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike[str], *, revision: str | None = None, **options: Any
    ) -> Self:
        """From a folder, a Hub name, or a file with the settings beside it. `options` override."""
        location = locate(name_or_path, revision=revision)
        path = (
            location.fetch_folder(["*.json", "*.jinja"]) if location.is_folder else location.fetch()
        )
        if not saved_folder.is_saved_folder(path):
            return cls._from_files(character_files.read_with_settings(path) | options, path)
        loaded = load_saved(path)
        if not isinstance(loaded, CharacterTokenizer):
            raise FileError(f"{name_or_path} holds {loaded!r}. Load it with build_tokenizer.")
        options.setdefault("chat_template", loaded.chat_template)
        kind = type(loaded) if isinstance(loaded, cls) else cls  # a subclass was saved as itself
        return kind(**loaded._options() | options)

    @classmethod
    def _from_files(cls, options: dict[str, Any], source: Path) -> Self:
        try:
            tokenizer = cls(**options)
        except ConfigError as error:
            raise FileError(f"Cannot load {source}: {error}") from error
        character_files.warn_of_unreachable(tokenizer.vocab.keys() - tokenizer._reserved(), source)
        return tokenizer


def _spellings(tokens: Iterable[object]) -> list[str]:
    """`tokens`, each once."""
    if isinstance(tokens, str):
        raise ConfigError(f"Expected a list of tokens, but found {tokens!r:.60}. Put it in a list.")
    checked = []
    for token in tokens:
        if not isinstance(token, str) or not token or has_surrogates(token):
            raise ConfigError(
                f"{token!r:.60} cannot be a token. Give a non-empty string without surrogates."
            )
        checked.append(token)
    return list(dict.fromkeys(checked))


def _checked(vocab: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(vocab, Mapping):
        raise ConfigError(
            f"vocab is {vocab!r:.60}. Give a mapping of tokens to ids, or call from_pretrained."
        )
    tokens: dict[int, str] = {}
    for token in _spellings(vocab):
        token_id = whole_number(f"The id of {token!r:.60}", vocab[token], most=MAX_VOCAB_SIZE - 1)
        if tokens.setdefault(token_id, token) != token:
            raise ConfigError(
                f"{tokens[token_id]!r:.60} and {token!r:.60} share the id {token_id}. "
                "Give each token its own."
            )
    return {token: token_id for token_id, token in tokens.items()}


def _table(ids: Mapping[str, int], *, unknown: int) -> NDArray[np.int32]:
    """Ids by code point. The last entry is `unknown`, and stands for all that lie beyond it."""
    known = {ord(token): token_id for token, token_id in ids.items() if len(token) == 1}
    table = np.full(max(known, default=-1) + 2, unknown, np.int32)
    table[list(known)] = list(known.values())
    return table
