"""The codes of a VQ-VAE, for motion or anything else, as tokens of a language model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer.base import Tokenizer, Wrapper
from megatok.tokenizer.core.codec import Codec
from megatok.tokenizer.core.decoding import Ids, as_id_list
from megatok.tokenizer.core.layout import Layout, as_ranges
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.loading import as_tokenizer
from megatok.tokenizer.motion.codebook import Codebook, Codes, MotionSpan
from megatok.tokenizer.motion.examples import ExampleWriter, MotionExample, MotionTask
from megatok.tokenizer.motion.spelling import (
    MASK_RATE,
    RAW_PAD,
    Spelling,
    check_motiongpt_size,
    participant_tokens,
    sizes_of_levels,
    spell,
)


class MotionTokenizer(ExtendedTokenizer):
    """`base` (ours, transformers', a folder or a Hub name) with a codebook and its markers added.

    Motion tokens are content, not control: text that spells one always gets its id, and
    `skip_special_tokens` keeps them.

    Over another MotionTokenizer it adds a further codebook. The methods work on the one added last,
    unless their `codebook` gives the spelling of another.

    Args:
        codebook_size, levels: The number of codes on each level, and the number of levels.
        level_sizes: In place of those two, a number of codes for each level.
        spelling: default, raw, motiongpt, or a pattern such as `<audio_{}>`.
        markers: For a pattern, the tokens that begin and end a span, and perhaps hide a code.

    Attributes:
        codebooks: All of them by their spellings, the first added first.
        motion_code_ids: Those of the last codebook.
        motion_tokens: The tokens of all codebooks and participants.
    """

    backend = "motion"
    _is_restored = False

    def __init__(
        self,
        base: Any,
        *,
        codebook_size: int | None = None,
        levels: int = 1,
        level_sizes: Iterable[int] | None = None,
        participants: Iterable[str | int] | None = None,
        spelling: str = "default",
        markers: Sequence[str] | None = None,
    ) -> None:
        sizes = sizes_of_levels(codebook_size, levels, level_sizes)
        names = spell(spelling, sum(sizes), markers)
        if participants is not None and not isinstance(participants, str):
            participants = list(participants)
        tokens = names.in_order + participant_tokens(participants)
        self.codebook_size, self.levels, self.spelling = max(sizes), len(sizes), spelling
        self.participants = tuple(map(str, participants or ()))
        self._chosen_markers = list(markers or ())

        is_reopened = not isinstance(base, Tokenizer)
        base = as_tokenizer(base)
        _check_base(base, names)
        ordinary = [token for token in tokens if token != RAW_PAD]
        needs_pad = spelling == "raw" and base.roles.pad is None
        super().__init__(
            base,
            tokens=tokens,
            ordinary=ordinary,
            roles={"pad": RAW_PAD} if needs_pad else None,
            parse_special=base.parse_special,
        )
        # A checkpoint's own tokenizer may call them special.
        self.special_ids -= frozenset(map(self.markers.__getitem__, ordinary))

        own, inner = Codebook(names, sizes, self.markers), _motion_tokenizer_below(base)
        earlier = inner.codebooks if inner else {}
        if not self._is_restored:  # one that was stored keeps its ids
            _check_spelling_is_free(earlier, own, may_repeat=is_reopened or bool(participants))
        self.codebooks: dict[str, Codebook] = _joined(earlier, own)
        self.motion_tokens: frozenset[str] = frozenset(ordinary).union(
            inner.motion_tokens if inner else ()
        )
        self.motion_code_ids = own.code_ids
        self._writers: dict[tuple[str | None, str | None], ExampleWriter] = {}

    def codebook(self, spelling: str | None = None) -> Codebook:
        """The codebook with this spelling, or else the one added last."""
        found = self.codebooks.get(self.spelling if spelling is None else spelling)
        if found is None:
            raise ConfigError(
                f"This tokenizer has no codebook {spelling!r:.60}. Give one of its spellings: "
                f"{', '.join(self.codebooks)}."
            )
        return found

    # Codes and ids.

    def encode_motion(self, codes: ArrayLike, *, codebook: str | None = None) -> list[int]:
        """The ids of a span, with its markers.

        `codes` is a list, array or tensor of shape (frames,), or (frames, levels). An array or
        tensor may also be a batch of one, such as (1, frames).
        """
        return self.codebook(codebook).encode(codes)

    def decode_motion(self, ids: Ids, *, codebook: str | None = None) -> Codes:
        """The codes of `ids`, which are one span with its markers and nothing else."""
        ids = as_id_list(ids)
        spans = self.motion_spans(ids, codebook=codebook)
        if len(spans) != 1 or spans[0].stop - spans[0].start != len(ids):
            raise TokenizationError(
                f"Expected one motion span and nothing else, but found {len(spans)} among "
                f"{len(ids)} ids. For ids with text around their spans, use motion_spans."
            )
        return spans[0].codes

    def motion_spans(self, ids: Ids, *, codebook: str | None = None) -> list[MotionSpan]:
        """Every span of one codebook in a row of ids. A code in no well-formed span is an error."""
        return self.codebook(codebook).spans(as_id_list(ids), self)

    def check_content(self, text: str) -> None:
        """Refuse a malformed span, and what is spelled like a code but is none."""
        for spelling in (codebook.spelling for codebook in self.codebooks.values()):
            for token in spelling.any_code.findall(text):
                if self.token_id(token) is None:
                    raise TokenizationError(
                        f"{token:.60} is no token: the codes run from {spelling.codes[0]} to "
                        f"{spelling.codes[-1]}. Mend the text, or check the codebook's size."
                    )
        for codebook in self.codebooks.values():
            # A prompt may end with the marker, for the model to go on from there.
            codebook.check_text(text.removesuffix(codebook.spelling.begin), self)
        if _motion_tokenizer_below(self.base) is None:  # or its codebooks are among ours
            super().check_content(text)

    # Training examples.

    def motion_example(
        self,
        task: MotionTask,
        *,
        codes: ArrayLike,
        text: str | None = None,
        participant: str | int | None = None,
        system: str | None = None,
        mask_rate: float = MASK_RATE,
        seed: int = 0,
        codebook: str | None = None,
    ) -> MotionExample:
        """Ids, and unshifted labels that are -100 but for the answer and its end token.

        `task` is "t2m" (text to motion), "m2t" (motion to text) or "denoise", which hides each
        frame with the chance `mask_rate`. The same `seed` and codes hide the same frames.
        """
        writer = self._writer(codebook)
        draft = writer.draft(
            task,
            codes=codes,
            text=text,
            participant=participant,
            system=system,
            mask_rate=mask_rate,
            seed=seed,
        )
        return writer.example(draft)

    def motion_prompt(
        self,
        task: MotionTask,
        *,
        text: str | None = None,
        codes: ArrayLike | None = None,
        hidden: Iterable[int] = (),
        participant: str | int | None = None,
        system: str | None = None,
        codebook: str | None = None,
    ) -> list[int]:
        """The ids before an example's answer. `hidden` are the frames for "denoise" to fill."""
        return self._writer(codebook).prompt(
            task,
            text=text,
            codes=codes,
            hidden=list(hidden),
            participant=participant,
            system=system,
        )

    def _writer(self, codebook: str | None) -> ExampleWriter:
        key = codebook, self.chat_template  # which the builder sets later
        if key not in self._writers:
            self._writers[key] = ExampleWriter(self, self.codebook(codebook), self.motion_tokens)
        return self._writers[key]

    # The contract.

    @cached_property
    def unpadded_layout(self) -> Layout:
        own, below = self.codebook(), self.base.unpadded_layout
        unshared = (as_ranges(set(ids).difference(own.numbers)) for ids in below.motion)
        motion = (*(ids for ranges in unshared for ids in ranges), *own.ranges)
        # The markers and task tokens are no text either.
        no_text = self.special_ids.union(self.markers.values(), *below.special)
        return replace(
            super().unpadded_layout,
            special=as_ranges(no_text.difference(*motion)),
            motion=motion,
            codebooks={name: codebook.ranges for name, codebook in self.codebooks.items()},
        )

    def _arguments(self) -> dict[str, Any]:
        sizes = self.codebook().level_sizes
        arguments: dict[str, Any] = {"base": self.base}
        # The fingerprint covers these names, so a newer option appears only where it is used.
        if len(set(sizes)) == 1:
            arguments |= {"codebook_size": self.codebook_size, "levels": self.levels}
        else:
            arguments["level_sizes"] = list(sizes)
        arguments |= {"participants": list(self.participants), "spelling": self.spelling}
        if self._chosen_markers:
            arguments["markers"] = self._chosen_markers
        return arguments

    @classmethod
    def _restore(cls, arguments: dict[str, Any], *, trust_remote_code: bool) -> Self:
        restored = cls.__new__(cls)
        restored._is_restored = True
        cls.__init__(restored, **arguments)
        return restored


def motion_tokenizer_in(tokenizer: Any) -> MotionTokenizer:
    """`tokenizer`, or the MotionTokenizer that it appends more tokens to."""
    found = _motion_tokenizer_below(tokenizer) or getattr(tokenizer, "with_codebooks", None)
    if not isinstance(found, MotionTokenizer):
        raise ConfigError(
            f"This needs a MotionTokenizer, but found {type(tokenizer).__name__}. Use "
            "--tokenizer-type MotionTokenizer with --motion-codebook-size."
        )
    return found


def with_codebooks_of(earlier: Tokenizer, later: Tokenizer) -> Tokenizer:
    """`later`, which has all motion tokens of `earlier`, with the methods for their codebooks."""
    found = _motion_tokenizer_below(earlier)
    if found is None:
        return later
    rebuilt = found.rebuilt_over(with_codebooks_of(found.base, later))
    rebuilt.context = replace(later.context, tokenizer_type=None)
    return rebuilt


def end_outside_spans(tokenizer: Codec, ids: NDArray[np.int64], limit: int) -> int:
    """Where to cut `ids` to at most `limit`: there, or before the span that it falls into."""
    layer = tokenizer
    while isinstance(layer, Wrapper) and not isinstance(layer, MotionTokenizer):
        layer = layer.base
    for codebook in layer.codebooks.values() if isinstance(layer, MotionTokenizer) else ():
        begin, end = map(tokenizer.token_id, (codebook.spelling.begin, codebook.spelling.end))
        markers = np.flatnonzero((ids[:limit] == begin) | (ids[:limit] == end))
        if len(markers) and ids[markers[-1]] == begin:
            return int(markers[-1])
    return limit


def _motion_tokenizer_below(tokenizer: Any) -> MotionTokenizer | None:
    while isinstance(tokenizer, ExtendedTokenizer):
        if isinstance(tokenizer, MotionTokenizer):
            return tokenizer
        tokenizer = tokenizer.base
    return None


def _check_base(base: Tokenizer, names: Spelling) -> None:
    if names.name == "motiongpt":
        check_motiongpt_size(len(names.codes), lambda token: base.token_id(token) is not None)
    for role, token_id in base.roles.named().items():
        for marker in (names.begin, names.end, names.mask):
            if names.name == names.pattern and base.token_id(marker) == token_id:
                raise ConfigError(
                    f"{marker} is the base's {role} token, and a marker is ordinary content. "
                    "Give another marker."
                )


def _check_spelling_is_free(
    earlier: dict[str, Codebook], new: Codebook, *, may_repeat: bool
) -> None:
    """`may_repeat` allows the very same codebook, named again to open it or to add participants."""
    for name, old in earlier.items():
        is_same = (old.spelling, old.level_sizes) == (new.spelling, new.level_sizes)
        if old.spelling.pattern == new.spelling.pattern and not (is_same and may_repeat):
            raise ConfigError(
                f"The base already has the codebook {name}, of {sum(old.level_sizes):,} codes "
                f"spelled {old.spelling.pattern}, and a second one would share their ids. Give it "
                "a spelling of its own, such as <audio_{}>, or use the base as it is."
            )


def _joined(earlier: dict[str, Codebook], new: Codebook) -> dict[str, Codebook]:
    """All codebooks by their spellings. `new` takes the place of one that is spelled alike."""
    kept = {
        name: old for name, old in earlier.items() if old.spelling.pattern != new.spelling.pattern
    }
    for name, old in kept.items():
        if {old.begin, old.end} & {new.begin, new.end}:
            raise ConfigError(
                f"The codebooks {name} and {new.spelling.name} share a marker, so their spans "
                "could not be told apart. Give the second one other markers."
            )
    return kept | {new.spelling.name: new}
