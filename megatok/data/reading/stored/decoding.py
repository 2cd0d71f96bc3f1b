"""Getting a stored document's text back from its ids, where they determine it."""

from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatok.data.reading.options import Reading
from megatok.data.reading.stored.files import Form
from megatok.data.reading.text_columns import Value
from megatok.data.store.indexed import Documents
from megatok.data.store.manifest import Policy
from megatok.errors import ConfigError, MismatchError, RecordError, TokenizationError
from megatok.tokenizer.base import Tokenizer

# What tokenizers are known to lose: case, accents, forms of Unicode, spaces and control characters.
_PROBES = (
    *("Plain Text", "it's a , b . c", "12345", "猫 和狗", "🦊", "caf\u00e9", "cafe\u0301"),
    *(" a", "a ", "a  b", "a\nb", "a\n\n b", "a\tb", "a\r\nb", "a\u00a0b", "a\u200bb"),
    *("\ufb01", "x\u00b2", "\uff21", "a\x00b", "a\x04b", "\ufffd", "\ufeffa", "\ue000"),
)
_AROUND_A_MARKER = ("{}", "a{}b", "a {} b")


def bounds_of(counts: NDArray[Any]) -> NDArray[np.int64]:
    """Where things of these sizes start when they lie back to back, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def decoder_for(form: Form, reading: Reading) -> "Decoder":
    """Raises unless the reading's tokenizer can give back the texts of such a dataset."""
    if reading.input_tokenizer is None:
        raise ConfigError(
            f"{form.name} is a finished dataset, which holds ids. To read its text, name the "
            "tokenizer that made it with --input-tokenizer."
        )
    decoder = _decoder(reading.input_tokenizer, reading.as_decoded)
    decoder.check(form)
    return decoder


@lru_cache(maxsize=1)
def _decoder(tokenizer: Tokenizer, as_decoded: bool) -> "Decoder":
    return Decoder(tokenizer, as_decoded=as_decoded)


class Decoder:
    """With `as_decoded`, whatever the tokenizer decodes counts as the text."""

    def __init__(self, tokenizer: Tokenizer, *, as_decoded: bool) -> None:
        self._tokenizer, self._as_decoded = tokenizer, as_decoded

    def check(self, form: Form) -> None:
        made_by, tokenizer = form.tokenizer, self._tokenizer
        if made_by and made_by.vocabulary_digests != tokenizer.vocabulary_digests:
            raise MismatchError(
                f"{form.name} was made by a {made_by.tokenizer_type} of {made_by.vocab_size:,} "
                f"ids, whose vocabulary is not that of the --input-tokenizer, {tokenizer!r}. Name "
                "the tokenizer that made it."
            )
        if self._as_decoded:
            return
        is_split = form.policy and form.policy.sentences
        if loss := "it was split into sentences" if is_split else self._loss:
            raise ConfigError(
                f"The ids of {form.name} cannot give its text back: {loss}. Use its first "
                "inputs, or add --as-decoded to take the text as it decodes."
            )

    @cached_property
    def _loss(self) -> str | None:
        """An example of what the tokenizer does not keep of a text."""
        results = {probe: self._round_trip(probe) for probe in _PROBES}
        for probe, result in results.items():
            if result not in (probe, None):
                return f"its tokenizer turns {probe!a} into {result!a}"
        return None if any(results.values()) else "its tokenizer takes no ordinary text"

    def values(self, documents: Documents, form: Form) -> list[Value | RecordError]:
        """For each document its text, a list if it has several, or why its ids do not tell."""
        ids, bounds = self._without_edges(documents, form.policy)
        if form.policy is None and len(documents.lengths):
            self._check_guess(documents.tokens[: documents.lengths[0]], ids[: bounds[1]], form)
        texts, firsts = self._tokenizer.decode_rows(ids, bounds), bounds_of(documents.sizes)
        values: list[Value | RecordError] = [
            texts[start:stop] if stop - start > 1 else "".join(texts[start:stop])
            for start, stop in pairwise(firsts.tolist())
        ]
        if not self._as_decoded and not (form.policy and form.policy.samples):
            places = np.flatnonzero(self._is_unclear.take(ids, mode="clip"))
            owners = bounds[firsts].searchsorted(places, "right") - 1
            for owner, token_id in dict(
                zip(owners.tolist(), ids[places].tolist(), strict=True)
            ).items():
                values[owner] = RecordError(
                    f"its id {token_id}, {self._tokenizer.inv_vocab.get(token_id)!a}, does not "
                    "tell what text stood there. Use the first inputs, or add --as-decoded"
                )
        return values

    def _without_edges(
        self, documents: Documents, policy: Policy | None
    ) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The ids of the texts alone, and the bounds of each sequence among those."""
        tokenizer, (tokens, lengths, sizes) = self._tokenizer, documents
        sequences, bounds = bounds_of(sizes), bounds_of(lengths)
        firsts, lasts = sequences[:-1][sizes > 0], sequences[1:][sizes > 0] - 1
        starts = bounds[:-1] + len((policy or tokenizer).prefix)
        stops = bounds[1:] - len((policy or tokenizer).suffix)
        if policy:
            starts[firsts] += policy.prepend_bos
            stops[lasts] -= policy.append_eod
        else:
            stops[lasts] -= tokens[bounds[lasts + 1] - 1] == tokenizer.eod
        stops = np.maximum(starts, stops)
        runs = np.diff(np.column_stack([starts, stops]).ravel(), prepend=0)
        is_text = np.repeat(np.tile([False, True], len(starts)), runs)[: len(tokens)]
        return tokens[: len(is_text)][is_text], bounds_of(stops - starts)

    def _check_guess(self, sequence: NDArray[Any], body: NDArray[Any], form: Form) -> None:
        """Without a manifest, only encoding a text again shows whether this is the tokenizer."""
        tokenizer = self._tokenizer
        text = tokenizer.detokenize(body)
        ids = tokenizer.tokenize(text)
        if sequence.tolist() not in (ids, [*ids, tokenizer.eod]) and not self._as_decoded:
            raise MismatchError(
                f"{form.name} has no manifest, and the --input-tokenizer does not give its ids for "
                f"the text that they decode to, {text[:60]!a}. Name the tokenizer that made it."
            )

    @cached_property
    def _is_unclear(self) -> NDArray[np.bool_]:
        """For each id: whether it stands for unknown text, or swallows the spaces beside it."""
        tokenizer = self._tokenizer
        is_unclear = np.zeros(tokenizer.vocab_size + 1, bool)
        is_unclear[[*tokenizer.special_ids, -1]] = True
        for spelling, token_id in tokenizer.all_markers().items():
            texts = [frame.format(spelling) for frame in _AROUND_A_MARKER]
            if token_id in tokenizer.encode_text(spelling):
                is_unclear[token_id] = any(
                    self._round_trip(text) not in (text, None) for text in texts
                )
        if tokenizer.unk is not None and self._has_unknowns:
            is_unclear[tokenizer.unk] = True
        return is_unclear

    @cached_property
    def _has_unknowns(self) -> bool:
        return None in map(self._round_trip, _PROBES)

    def _round_trip(self, text: str) -> str | None:
        """None if the vocabulary lacks some of it, which shows in each document that has that."""
        tokenizer = self._tokenizer
        try:
            ids = tokenizer.tokenize(text, bos=False, eos=False)
        except TokenizationError:
            return None
        decoded = tokenizer.detokenize(ids)
        return None if tokenizer.unk in ids and decoded != text else decoded
