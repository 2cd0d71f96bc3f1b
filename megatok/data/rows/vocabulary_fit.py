"""Whether a trainer's tokenizer and model have the vocabulary that made the rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from megatok.data.store.checks.fit import first_new_ids, sampled_beginnings
from megatok.data.store.datasets import Dataset
from megatok.data.store.names import CONVERSATIONS, PREFERENCES
from megatok.errors import MismatchError
from megatok.tokenizer.chat.pad import pad_names
from megatok.tokenizer.core.fingerprint import vocabulary_digests
from megatok.tokenizer.formats.tokenizer_json import unspell_bytes

_FITTING: WeakKeyDictionary[Any, set[object]] = WeakKeyDictionary()
_ENCODED = (None, CONVERSATIONS, PREFERENCES)  # the kinds of record that are encoded as one text
_UNSURE_END = 8  # the last ids of a text that was cut depend on what followed


@dataclass(frozen=True)
class Vocabulary:
    """That of one dataset, as plain data: rows are pickled, and may outlast their files."""

    dataset: str
    size: int
    digests: tuple[str, ...] = field(hash=False)
    beginnings: list[list[int]] = field(hash=False)
    """Of some of its sequences."""
    largest_id: int
    """Among those."""
    is_canonical: bool
    """Whether they are the ids that their text encodes to. Sampled ids need not be."""

    @classmethod
    def of(cls, dataset: Dataset) -> "Vocabulary | None":
        if dataset.manifest is None:
            return None
        made_by, beginnings = dataset.manifest.tokenizer, sampled_beginnings(dataset)
        largest = max((max(ids) for ids in beginnings if ids), default=0)
        digests = tuple(made_by.vocabulary_digests)
        policy = dataset.manifest.policy
        is_canonical = policy is not None and (policy.samples or {}).get("format") in _ENCODED
        return cls(dataset.name, made_by.vocab_size, digests, beginnings, largest, is_canonical)

    def check_tokenizer(self, theirs: Any) -> None:
        """Once for each size of a transformers tokenizer, since its whole vocabulary is hashed."""
        if not hasattr(theirs, "get_added_vocab"):
            return
        fitting, case = _FITTING.setdefault(theirs, set()), (self, len(theirs))
        if case in fitting:
            return
        if fault := self._fault_of(theirs):
            raise MismatchError(
                f"The trainer's tokenizer did not make {self.dataset}: {fault}. The model would be "
                "served other ids than it was trained on. Give processing_class="
                "tok.to_huggingface(), of the tokenizer that made the data, or preprocess again."
            )
        fitting.add(case)

    def check_model(self, model: Any) -> None:
        if not hasattr(model, "get_input_embeddings"):
            return
        rows = getattr(model.get_input_embeddings(), "num_embeddings", None)
        if rows is not None and rows <= self.largest_id:
            raise MismatchError(
                f"{self.dataset} holds the id {self.largest_id:,}, and the model has {rows:,} "
                "rows. Call megatok.model.grow_embeddings(model, tok), or load the grown model."
            )

    def _fault_of(self, theirs: Any) -> str | None:
        shared = self._ids_shared_with(theirs)
        if shared is None and len(theirs) == self.size:
            return "its ids stand for other tokens"
        if shared is None:
            return f"it has {len(theirs):,} ids against {self.size:,}"
        if len(theirs) > shared:
            texts = (theirs.decode(ids, skip_special_tokens=True) for ids in self.beginnings)
            again = (theirs.encode(text, add_special_tokens=False) for text in texts)
            if new_ids := first_new_ids(again, first_new=shared):
                return f"it has gained tokens that the texts use, as {theirs.decode(new_ids[:1])!r}"
        for ids in self.beginnings if self.is_canonical else ():
            if text := _split_otherwise(theirs, ids):
                return f"it splits {text!r} into other tokens"
        return None

    def _ids_shared_with(self, theirs: Any) -> int | None:
        """All of ours, or all but the pad that is added for Megatron and kept from transformers."""
        for meanings in _possible_meanings(theirs):
            pad = next(name for name in pad_names() if name.encode() not in meanings[: self.size])
            for count, added in ((self.size, []), (self.size - 1, [pad.encode()])):
                if tuple(vocabulary_digests(meanings[:count] + added)) == self.digests:
                    return count
        return None


def _split_otherwise(theirs: Any, ids: list[int]) -> str | None:
    """The text at which `theirs` spells the same as `ids` with other tokens, if it does.

    transformers' class for a model may drop a rule of its tokenizer.json, as SmolLM2's does.
    """
    text = theirs.decode(ids, clean_up_tokenization_spaces=False)
    again = theirs.encode(text, add_special_tokens=False, verbose=False)
    if again == ids:
        return None
    added = theirs.added_tokens_decoder  # built anew each time, so only where the ids differ
    markers, their_markers = ([each for each in side if each in added] for side in (ids, again))
    if markers != their_markers:  # a message may spell one, and keep it as text
        return None
    spelled, respelled = ("".join(theirs.convert_ids_to_tokens(side)) for side in (ids, again))
    if spelled != respelled:  # decoding has lost something
        return None
    first = next(at for at, each in enumerate(ids) if each != again[at])
    is_at_a_cut = first >= len(ids) - _UNSURE_END and not any(each in added for each in ids[first:])
    return None if is_at_a_cut else str(theirs.decode(ids[first : first + _UNSURE_END]))


def _possible_meanings(theirs: Any) -> Iterator[list[bytes]]:
    """What `meanings` gives for this vocabulary depends on the type of tokenizer that held it."""
    by_id = {token_id: token for token, token_id in theirs.get_vocab().items()}
    tokens = [by_id.get(token_id, "") for token_id in range(max(by_id) + 1)]
    yield [token.encode() for token in tokens]
    added = theirs.get_added_vocab()
    as_bytes = [token.encode() if token in added else unspell_bytes(token) for token in tokens]
    yield as_bytes
    yield [b"<0x%02X>" % each[0] if len(each) == 1 else each for each in as_bytes]
