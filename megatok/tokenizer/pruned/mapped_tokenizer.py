"""A fast tokenizer whose ids go through a many-to-one map.

megatok copies this file into the folders that need it, so it must not import megatok. The map
sits in the backend, below transformers: padding, truncation, tensors, lookup and decoding then
all see the new ids, and only those.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

FORMAT = 1


def base_definition(stored: dict[str, Any]) -> str:
    """The unmapped tokenizer.json. Its model stays text, as parsing it would round its scores."""
    return f'{{"model": {stored["base_model"]}, {json.dumps(stored["base"])[1:]}'


class MappedEncoding:
    """A `tokenizers.Encoding` in the new ids. Positions and offsets are the base's."""

    def __init__(self, encoding: Any, backend: "MappedBackend") -> None:
        self._encoding = encoding
        self.ids = backend.new_ids(encoding.ids)
        self.tokens = [backend.id_to_token(new) for new in self.ids]
        self.overflowing = [MappedEncoding(window, backend) for window in encoding.overflowing]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("pad", "truncate"):  # these two would change the ids
            raise AttributeError(name)
        return getattr(self._encoding, name)

    def __len__(self) -> int:
        return len(self.ids)


class MappedBackend:
    """The part of `tokenizers.Tokenizer` that transformers uses, in the new ids."""

    _OWN = ("base", "old_to_new", "representatives", "_header")
    _UNCHANGED = (
        *("model", "normalizer", "pre_tokenizer", "post_processor", "decoder"),
        *("truncation", "enable_truncation", "no_truncation", "padding", "no_padding"),
        *("encode_special_tokens", "num_special_tokens_to_add"),
    )

    def __init__(self, content: str) -> None:
        stored = json.loads(content)
        if stored.get("format") != FORMAT:
            raise ValueError(f"This is no mapped tokenizer.json of format {FORMAT}.")
        self.base: Any = Tokenizer.from_str(base_definition(stored))
        self.old_to_new: list[int] = stored.pop("old_to_new")
        self.representatives: list[int] = stored.pop("representatives")
        self._header = stored

    def __getattr__(self, name: str) -> Any:
        if name not in self._UNCHANGED:
            raise AttributeError(f"A mapped tokenizer has no {name}: it would ignore the map.")
        return getattr(self.base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN:
            super().__setattr__(name, value)
        else:
            setattr(self.base, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.to_str(),)

    def to_str(self) -> str:
        base = json.loads(self.base.to_str()) | {"truncation": None, "padding": None}
        maps = {"old_to_new": self.old_to_new, "representatives": self.representatives}
        del base["model"]
        return json.dumps({**self._header, **maps, "base": base})

    def save(self, path: str) -> None:
        Path(path).write_text(self.to_str(), encoding="utf-8")

    def new_ids(self, old_ids: list[int]) -> list[int]:
        ids = [self.old_to_new[old] for old in old_ids]
        if -1 in ids:
            token = self.base.id_to_token(old_ids[ids.index(-1)])
            raise ValueError(f"The text holds the token {token!r}, which the id map lacks.")
        return ids

    def encode(self, *args: Any, **options: Any) -> MappedEncoding:
        return MappedEncoding(self.base.encode(*args, **options), self)

    def encode_batch(self, *args: Any, **options: Any) -> list[MappedEncoding]:
        return [MappedEncoding(each, self) for each in self.base.encode_batch(*args, **options)]

    def enable_padding(self, *, pad_id: int, **options: Any) -> None:
        self.base.enable_padding(pad_id=self.representatives[pad_id], **options)

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> Any:
        if min(ids, default=0) < 0:
            raise ValueError(f"Cannot decode the id {min(ids)}.")
        known = [self.representatives[new] for new in ids if new < len(self.representatives)]
        return self.base.decode(known, skip_special_tokens=skip_special_tokens)

    def token_to_id(self, token: str) -> int | None:
        old = self.base.token_to_id(token)
        return None if old is None or self.old_to_new[old] < 0 else self.old_to_new[old]

    def id_to_token(self, new: int) -> Any:
        known = 0 <= new < len(self.representatives)
        return self.base.id_to_token(self.representatives[new]) if known else None

    def get_vocab(self, with_added_tokens: bool = True) -> dict[str, int]:
        vocab = self.base.get_vocab(with_added_tokens=with_added_tokens)
        shown = set(self.representatives)
        return {token: self.old_to_new[old] for token, old in vocab.items() if old in shown}

    def get_vocab_size(self, with_added_tokens: bool = True) -> int:
        return len(self.representatives if with_added_tokens else self.get_vocab(False))

    def get_added_tokens_decoder(self) -> dict[int, Any]:
        return {
            new: token
            for old, token in self.base.get_added_tokens_decoder().items()
            if (new := self.old_to_new[old]) >= 0 and self.representatives[new] == old
        }

    def add_tokens(self, tokens: list[Any]) -> int:
        self.base.add_tokens(tokens)
        return self._admit(tokens)

    def add_special_tokens(self, tokens: list[Any]) -> int:
        self.base.add_special_tokens(tokens)
        return self._admit(tokens)

    def _admit(self, tokens: list[Any]) -> int:
        """Give the next new id to each token that has none, and count those."""
        size = len(self.representatives)
        for old in (self.base.token_to_id(str(token)) for token in tokens if str(token)):
            self.old_to_new += [-1] * (old + 1 - len(self.old_to_new))
            if self.old_to_new[old] < 0:
                self.old_to_new[old] = len(self.representatives)
                self.representatives.append(old)
        return len(self.representatives) - size


class MappedTokenizer(PreTrainedTokenizerFast):  # type: ignore[misc]
    _auto_class = "AutoTokenizer"  # so that save_pretrained writes this file before any upload
    _tokenizer: Any

    def __init__(self, tokenizer_file: str, **options: Any) -> None:
        backend = MappedBackend(Path(tokenizer_file).read_text(encoding="utf-8"))
        super().__init__(tokenizer_object=backend, **options)

    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **options: Any) -> Any:
        return options  # transformers 5 would read tokenizer.json as a standard one

    def update_post_processor(self) -> None:
        """The post-processor runs before the map, so it is built from the base's ids."""
        backend, self._tokenizer = self._tokenizer, self._tokenizer.base
        try:
            super().update_post_processor()
        finally:
            self._tokenizer = backend

    def _encode_without_added_tokens(self, text: str) -> Any:
        return self._tokenizer.new_ids(super()._encode_without_added_tokens(text))
