"""Text to ids and back: all that follows from a backend's way to encode and its pieces."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, ClassVar

from megatok.checks import MAX_VOCAB_SIZE, has_surrogates, replace_surrogates, whole_number
from megatok.errors import MegatokError, TokenizationError, first_line, is_panic
from megatok.tokenizer.core.decoding import Ids, Piece, Stream, as_id_list
from megatok.tokenizer.core.description import Description
from megatok.tokenizer.core.layout import Layout, Padding, as_ranges
from megatok.tokenizer.core.markers import Span, Spellings
from megatok.tokenizer.core.spans import Encoding, Place, piece_spans, within

if TYPE_CHECKING:
    from megatok.tokenizer.core.piece_table import IdArray, PieceTable

_FEWEST_IDS_FOR_NUMPY = 32  # below this, its fixed costs outweigh a loop


@dataclass(frozen=True, kw_only=True)
class Roles:
    """The ids that have a job. `additional` are T5's sentinels and the like."""

    eod: int | None = None
    bos: int | None = None
    eos: int | None = None
    unk: int | None = None
    cls: int | None = None
    sep: int | None = None
    mask: int | None = None
    pad: int | None = None
    additional: Sequence[int] = ()

    def named(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if isinstance(value, int)}


class Codec(ABC):
    """Encodes and decodes. Engines and chat templates need no more of a tokenizer than this."""

    backend: ClassVar[str]
    """The name under which errors and saved folders know this class."""

    markers_restart_text: bool = False
    """Whether the text after a marker is encoded as a whole text, dummy prefix and all."""

    normalized_markers: frozenset[str] = frozenset()
    """Markers that are looked for after normalizing, so that a wrapper's markers come first."""

    def __init__(
        self,
        *,
        vocab_size: int,
        roles: Roles,
        markers: Mapping[str, int] | None = None,
        special_ids: Iterable[int] = (),
        parse_special: bool = False,
        prefix: Sequence[int] = (),
        suffix: Sequence[int] = (),
    ) -> None:
        """
        Args:
            markers: Tokens that are found in text by their whole spelling.
            special_ids: Control tokens, beside those that have a role.
            parse_special: Whether a document that spells a special marker gets its id.
            prefix, suffix: The ids that go around every text by default.
        """
        self.vocab_size = whole_number("The vocabulary's size", vocab_size, most=MAX_VOCAB_SIZE)
        self.roles = roles
        self.markers = dict(markers or {})
        self.special_ids = frozenset((*special_ids, *roles.named().values(), *roles.additional))
        self.parse_special = parse_special
        self.prefix, self.suffix = tuple(prefix), tuple(suffix)

        self.eod, self.bos, self.eos, self.unk = roles.eod, roles.bos, roles.eos, roles.unk
        self.cls, self.sep, self.mask = roles.cls, roles.sep, roles.mask
        self.pad = -1 if roles.pad is None else roles.pad  # None would crash Megatron's datasets
        self.additional_special_tokens_ids = list(roles.additional)
        self._ids_decoded = 0
        self._pieces: dict[int, Piece | None] = {}

    # What a backend must supply.

    @abstractmethod
    def _encode_plain(self, text: str) -> list[int]:
        """A new list with the ids of a text in which no marker is to be parsed."""

    @abstractmethod
    def _piece(self, token_id: int) -> Piece | None:
        """What an id below `vocab_size` decodes to. None is nothing; KeyError, a gap in the ids."""

    @abstractmethod
    def _vocabulary(self) -> Mapping[Any, int]:
        """Every token with its id, markers included."""

    # What a backend may refine.

    def _encode(self, text: str) -> list[int]:
        """The ids of a document, without prefix or suffix."""
        if self._document_markers and self._document_markers.occur_in(text):
            return self.encode_spans(text).ids
        return self._encode_plain(text)

    def _encode_spans(self, text: str, literal: Sequence[Span] | None, place: Place) -> Encoding:
        whole = Encoding([], [])
        for start, end, run_place, marker in self._split(text, literal, place):
            if start < end:
                run = self._encode_run(text[start:end], within(literal, start, end), run_place)
                whole.ids.extend(run.ids)
                whole.spans.extend((start + first, start + last) for first, last in run.spans)
            if marker:
                whole.ids.append(self.markers[marker])
                whole.spans.append((end, end + len(marker)))
        return whole

    def _encode_run(self, text: str, literal: Sequence[Span] | None, place: Place) -> Encoding:
        """The text between two markers. A wrapper hands it, with `literal`, to its base."""
        return self._encode_plain_spans(text, place)

    def _encode_plain_spans(self, text: str, place: Place) -> Encoding:
        """This default is exact if the ids decode to the very text, and a close guess if not."""
        return self._with_spans(self._encode_plain(text), text)

    def _with_spans(self, ids: list[int], text: str) -> Encoding:
        spans = piece_spans(list(map(self._opening_bytes, ids)), text)
        if spans is None:
            firsts = self.stream().align(ids, text, frozenset())
            lasts = map(max, [*firsts[1:], len(text)], (first + 1 for first in firsts))
            spans = list(zip(firsts, lasts, strict=False))
        return Encoding(ids, spans)

    @cached_property
    def _opening_bytes(self) -> Callable[[int], bytes]:
        return cache(lambda token_id: (self._piece_of(token_id) or Piece.plain(b"")).opening)

    def describe(self) -> Description | None:
        """How an engine could get the same ids, if one could."""
        return None

    @property
    def innermost(self) -> "Codec":
        """The one that encodes plain text: for a wrapper, the base that wraps no other."""
        return self

    # Encoding.

    def tokenize(self, text: str, *, bos: bool | None = None, eos: bool | None = None) -> list[int]:
        """The ids of `text`. For `bos` and `eos`, None is the type's default."""
        try:
            ids = self._encode(text)
        except BaseException as error:
            if isinstance(error, Exception) and has_surrogates(_checked(text)):
                # Asked only now, to keep the common case fast.
                return self.tokenize(replace_surrogates(text), bos=bos, eos=eos)
            self._blame(text, error)
            raise
        if bos is None and eos is None:
            return [*self.prefix, *ids, *self.suffix] if self.prefix or self.suffix else ids
        before, after = self.edges(bos=bos, eos=eos)
        return [*before, *ids, *after]

    def edges(self, *, bos: bool | None, eos: bool | None) -> tuple[Sequence[int], Sequence[int]]:
        """The ids that `tokenize` puts before and after a text, given these options."""
        return _edge(self.prefix, self.bos, bos, "bos"), _edge(self.suffix, self.eos, eos, "eos")

    def encode_text(self, text: str) -> list[int]:
        """For wrappers: the ids without prefix or suffix, and a library's errors as they come."""
        return self._encode(text)

    def encode_spans(
        self, text: str, *, literal: Sequence[Span] | None = None, place: Place = Place.WHOLE
    ) -> Encoding:
        """The ids of `text` with their spans, and without prefix or suffix.

        Given `literal` (sorted, disjoint spans), special markers are parsed wherever they do not
        touch one of those spans. Otherwise they are treated as in a document.
        """
        text = replace_surrogates(_checked(text))
        try:
            return self._encode_spans(text, literal, place)
        except BaseException as error:
            self._blame(text, error)
            raise

    def _blame(self, text: str, error: BaseException) -> None:
        """Raise our error if a library gave up on `text`. A fault in code is not the text's."""
        gave_up = isinstance(error, ValueError) or type(error) in (Exception, RuntimeError)
        if (gave_up or is_panic(error)) and not isinstance(error, MegatokError):
            raise TokenizationError(
                f"The {self.backend} library failed on a text of {len(text):,} characters that "
                f"starts {text[:30]!r}: {first_line(error)} Split the text or leave it out."
            ) from error

    # Markers.

    def _split(
        self, text: str, literal: Sequence[Span] | None, place: Place
    ) -> list[tuple[int, int, Place, str]]:
        """Each run of plain text, with the marker that ends it."""
        runs, position = [], 0
        for start, end in self.marker_search.find(text):
            marker = text[start:end]
            if marker not in self.markers:  # it is left whole, for the base to find
                continue
            is_literal = not self.parse_special if literal is None else within(literal, start, end)
            if not (is_literal and self.markers[marker] in self.special_ids):
                runs.append((position, start, marker))
                position = end
        if not runs:
            return [(0, len(text), place, "")]
        runs.append((position, len(text), ""))
        if self.markers_restart_text:
            first, later = place, Place.WHOLE
        elif place is Place.LATER:
            first, later = Place.LATER, Place.LATER
        else:
            first, later = Place.FIRST, Place.LATER
        return [(start, end, later if start else first, marker) for start, end, marker in runs]

    @cached_property
    def marker_search(self) -> Spellings:
        """Where markers overlap, the leftmost and longest wins, be it a wrapper's or its base's."""
        return Spellings([*self.markers, *(self.all_markers().keys() - self.normalized_markers)])

    @cached_property
    def _document_markers(self) -> Spellings:
        return Spellings(self.parsed_markers())

    def parsed_markers(self) -> frozenset[str]:
        """The markers that get their own id when a document spells them."""
        return frozenset(
            spelling
            for spelling, token_id in self.markers.items()
            if self.parse_special or token_id not in self.special_ids
        )

    @property
    def special_tokens_in_text(self) -> str:
        """The value of that option which this tokenizer follows."""
        return "parse" if self.parse_special else "literal"

    def all_markers(self) -> Mapping[str, int]:
        """`markers`, and for a wrapper those of its base too."""
        return self.markers

    def check_content(self, text: str) -> None:  # noqa: B027 - most tokenizers take any text
        """Raise TokenizationError if a rendered conversation holds what must not be trained."""

    def control_tokens(self) -> dict[str, int]:
        """The special tokens that a text could spell out, parsed or not."""
        return {name: each for name, each in self.all_markers().items() if each in self.special_ids}

    @cached_property
    def control_names(self) -> dict[int, str]:
        """The same by their ids."""
        return {each: name for name, each in self.control_tokens().items()}

    # Decoding.

    def detokenize(self, ids: Ids, skip_special_tokens: bool = False) -> str:
        """The text of a list, array or tensor of ids. Padding ids give nothing."""
        if (row := self._row_for_table(ids)) is not None:
            text = self.piece_table.text(row, skip_special=skip_special_tokens)
            if text is not None:
                return text
        return self.stream(skip_special_tokens=skip_special_tokens).whole(as_id_list(ids))

    def decode_rows(self, ids: "IdArray", bounds: "IdArray") -> list[str]:
        """`detokenize` for rows that lie back to back, between their `bounds`."""
        row = self._row_for_table(ids)
        texts = None if row is None else self.piece_table.texts(row, bounds)
        return texts or [self.detokenize(ids[start:stop]) for start, stop in pairwise(bounds)]

    def stream(self, prompt_ids: Ids = (), *, skip_special_tokens: bool = False) -> Stream:
        """A decoder for the ids that follow `prompt_ids`."""
        stream = Stream(self._text_piece_of if skip_special_tokens else self._piece_of)
        for token_id in as_id_list(prompt_ids):
            stream.step(token_id)
        return stream

    def offsets(self, ids: Ids, text: str) -> list[int]:
        """For each id, the index in `text` of the character where it starts."""
        text = _checked(text)
        if (row := self._row_for_table(ids)) is not None and self.offsets_follow_pieces:
            may_stop_early = int(row[-1]) not in self.special_ids
            for skip_special in (False, True):  # a text may leave out special ids, such as BOS
                if starts := self.piece_table.starts(
                    row, text, skip_special=skip_special, may_stop_early=may_stop_early
                ):
                    return starts
        # Only a text's own ids can be traced through a normaliser. Any others are decoded and
        # held against the text.
        ids = as_id_list(ids)
        return self._own_offsets(ids, text) or self.stream().align(ids, text, self.special_ids)

    def _own_offsets(self, ids: list[int], text: str) -> list[int] | None:
        """None unless `ids` are the text's own, whole or cut short, between special ones."""
        try:
            own = self.encode_spans(text)
        except TokenizationError:  # generated ids may spell what a pruned vocabulary refuses
            return None
        starts = [*accumulate((start for start, _ in own.spans), max), len(text)]
        # The prefix is tried first, since a text may begin with the same token.
        for before in (len(self.prefix), *range(len(self.prefix) + 2)):
            if before > len(ids) or not self.special_ids.issuperset(ids[:before]):
                continue
            rest = ids[before:]
            whole, after = rest[: len(own.ids)], rest[len(own.ids) :]
            if whole == own.ids and self.special_ids.issuperset(after):
                return [0] * before + starts[:-1] + [len(text)] * len(after)
            for suffix in ([], list(self.suffix)):  # truncation may keep it
                kept = len(rest) - len(suffix)
                if kept > 0 and rest == own.ids[:kept] + suffix:
                    return [0] * before + starts[:kept] + [starts[kept]] * len(suffix)
        return None

    @cached_property
    def offsets_follow_pieces(self) -> bool:
        """Whether an id starts where its piece does. BERT's start after their space."""
        try:
            return any(start <= 1 < end for start, end in self.encode_spans("a b").spans)
        except TokenizationError:
            return False

    def _row_for_table(self, ids: Ids) -> "IdArray | None":
        """`ids` as an array, if they are many, and enough have come to pay for the table."""
        if not isinstance(ids, Sized) or getattr(ids, "ndim", 1) != 1:
            return None
        if len(ids) < _FEWEST_IDS_FOR_NUMPY:
            return None
        self._ids_decoded += len(ids)
        if self._ids_decoded < self.vocab_size:
            return None
        from megatok.tokenizer.core.piece_table import as_id_array  # numpy slows the start

        return as_id_array(ids)

    @cached_property
    def piece_table(self) -> "PieceTable":
        from megatok.tokenizer.core.piece_table import PieceTable

        return PieceTable(self._piece, self.vocab_size, self.special_ids)

    def piece(self, token_id: int) -> Piece | None:
        """What an id decodes to. None is nothing; KeyError, an id that is not in the vocabulary."""
        if token_id not in self._pieces:
            if not 0 <= token_id < self.vocab_size:
                raise KeyError(token_id)
            self._pieces[token_id] = self._piece(token_id)
        return self._pieces[token_id]

    def _piece_of(self, token_id: int) -> Piece | None:
        if known := self._pieces.get(token_id):
            return known
        try:
            return self.piece(token_id)
        except KeyError:
            if token_id in self.layout.padding or token_id == self.pad:  # which may be -1
                return None
        padded_size = self.layout.padded_size
        if token_id < 0:
            remedy = "Remove label values such as -100 before decoding."
        elif token_id < padded_size:
            remedy = "Check that the ids come from this tokenizer."
        else:
            remedy = (
                "Check that the ids come from this tokenizer. If your model has spare rows, give "
                "its number of rows as padded_vocab_size, and their ids decode to nothing."
            )
        raise TokenizationError(
            f"The id {token_id} is not in this vocabulary of {self.vocab_size} ids (padded to "
            f"{padded_size}). {remedy}"
        )

    def marker_piece(self, spelling: str) -> Piece:
        """What a marker decodes to where it is written out."""
        return Piece(spelling.encode(), spelling.encode(), reopens=self.markers_restart_text)

    def _text_piece_of(self, token_id: int) -> Piece | None:
        return None if token_id in self.special_ids else self._piece_of(token_id)

    # The vocabulary.

    @cached_property
    def vocab(self) -> Mapping[Any, int]:
        """Token to id. A token is a `str`, or `bytes` for TikToken's ordinary tokens."""
        return self._vocabulary()

    @cached_property
    def inv_vocab(self) -> Mapping[int, Any]:
        """Id to token, in the order of the ids."""
        return dict(sorted(zip(self.vocab.values(), self.vocab, strict=True)))

    def token_id(self, spelling: str) -> int | None:
        """The id of the token spelled so, if there is one."""
        found = self.markers.get(spelling)
        return self.vocab.get(spelling) if found is None else found

    def meanings(self) -> list[bytes]:
        """What each id stands for, in a form that is comparable between tokenizers."""
        tokens = map(self.inv_vocab.get, range(self.vocab_size))
        return [token.encode() if isinstance(token, str) else token or b"" for token in tokens]

    @property
    def padding(self) -> Padding:
        return Padding()

    @property
    def layout(self) -> Layout:
        return replace(
            self.unpadded_layout,
            padded_size=self.padding.padded_size(self.vocab_size),
            tensor_parallel_size=self.padding.tensor_parallel_size,
        )

    @cached_property
    def unpadded_layout(self) -> Layout:
        """Which ids are text, special or codes. Unlike `layout`, it never changes."""
        size = self.vocab_size
        return Layout(vocab_size=size, padded_size=size, special=as_ranges(self.special_ids))


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise TokenizationError(
            f"Expected a string to tokenize, but found {type(text).__name__} {text!r:.60}."
        ) from None
    return text


def _edge(
    default: tuple[int, ...], token_id: int | None, wanted: bool | None, name: str
) -> tuple[int, ...]:
    if wanted is None:
        return default
    if not wanted:
        return ()
    if token_id in default or (token_id is None and default):
        return default
    if token_id is None:
        raise TokenizationError(f"{name}=True, but this tokenizer has no {name} token.")
    return (token_id, *default) if name == "bos" else (*default, token_id)
