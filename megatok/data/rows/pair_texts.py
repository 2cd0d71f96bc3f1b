"""Preference pairs as texts, for TRL's DPOTrainer, which takes no ids and encodes for itself."""

import numpy as np
from numpy.typing import NDArray

from megatok.data.store.reader import IndexedReader
from megatok.errors import MismatchError
from megatok.tokenizer.base import Tokenizer


class PairTexts:
    """Each text is encoded again as the trainer will, and must give the stored ids.

    Only the whitespace after the last end token is left out, or the trainer would add another.
    """

    def __init__(self, tokenizer: Tokenizer, reader: IndexedReader) -> None:
        self._tokenizer, self._reader = tokenizer, reader
        self._theirs = tokenizer.to_huggingface()
        self._pairs_done = 0

    def columns(
        self, chosen: list[list[int]], rejected: list[list[int]], *, masks: list[NDArray[np.bool_]]
    ) -> dict[str, list[str]]:
        """For the next pairs, with the masks of both sides in turn."""
        starts = [int(mask.argmax()) for mask in masks[::2]]
        for place, mask in enumerate(masks):
            if not mask[starts[place // 2] :].all():
                raise self._refusal(
                    place // 2, "holds a tool's or user's turn, which it would score"
                )
        prompts = [self._text(ids[:start]) for ids, start in zip(chosen, starts, strict=True)]
        columns = {"prompt": prompts}
        for name, side in (("chosen", chosen), ("rejected", rejected)):
            texts = [self._text(ids).rstrip() for ids in side]
            encoded = self._theirs(texts, verbose=False).input_ids
            for number, (text, ids, found) in enumerate(zip(texts, side, encoded, strict=True)):
                if not text.endswith(self._theirs.eos_token):
                    raise self._refusal(number, "lacks its end token, as when it was cut")
                is_same = found == ids[: len(found)] and text.startswith(prompts[number])
                if not is_same or self._tokenizer.detokenize(ids[len(found) :]).strip():
                    raise self._refusal(number, "would get other ids, as when it spells a token")
            columns[name] = [
                text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)
            ]
        self._pairs_done += len(prompts)
        return columns

    def _text(self, ids: list[int]) -> str:
        """Without the BOS that the trainer's tokenizer puts first again."""
        prefix = list(self._tokenizer.prefix)
        return self._tokenizer.detokenize(
            ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids
        )

    def _refusal(self, number: int, fault: str) -> MismatchError:
        document = self._reader.document_of(2 * (self._pairs_done + number))
        where = self._reader.source(document) or f"document {document}"
        return MismatchError(
            f"DPOTrainer takes only texts, and an answer of {where} {fault}. Remove that pair, or "
            "for long ones preprocess with --too-long drop. Without a tokenizer, to_dataset gives "
            "the ids alone."
        )
