"""The contract of every tokenizer, and all that can be derived from a backend's primitives."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property, partial
from typing import Any, ClassVar, Self

from megatok.checks import MAX_VOCAB_SIZE, has_surrogates, replace_surrogates, whole_number
from megatok.errors import TokenizationError
from megatok.files import first_line, is_library_failure
from megatok.tokenizer import saved
from megatok.tokenizer.core import fingerprint
from megatok.tokenizer.core.decoding import Ids, Piece, Stream, as_id_list
from megatok.tokenizer.core.description import Description
from megatok.tokenizer.core.layout import Layout, Padding, as_ranges
from megatok.tokenizer.core.markers import Span, Spellings
from megatok.tokenizer.core.spans import Encoding, Place, piece_spans, within
from megatok.tokenizer.megatron_view import MegatronView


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


@dataclass(kw_only=True)
class Context:
    """What the builder knows about a tokenizer. None of it changes an id of a plain text."""

    tokenizer_type: str | None = None
    megatron_compat: str | None = None
    chat_template: str | None = None
    padding: Padding = field(default_factory=Padding)


class Tokenizer(ABC):
    """Text to ids and back, with everything that Megatron reads from a tokenizer.

    A backend sets `backend`, calls this constructor and supplies the four abstract methods.
    """

    backend: ClassVar[str]
    """The name under which saved folders know this class."""

    _file_names: ClassVar[Mapping[str, str]] = {}
    """For each argument that is bytes, the file to save it in."""

    _markers_reopen: bool = False
    """Whether the text between markers is encoded as whole texts, dummy prefix and all."""

    _late_markers: frozenset[str] = frozenset()
    """Markers that are looked for only in what a wrapper's own markers leave of a text."""

    def __init_subclass__(cls) -> None:
        if "backend" in vars(cls):
            saved.register_backend(cls)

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
        self.context = Context()

        self.eod, self.bos, self.eos, self.unk = roles.eod, roles.bos, roles.eos, roles.unk
        self.cls, self.sep, self.mask = roles.cls, roles.sep, roles.mask
        self.pad = -1 if roles.pad is None else roles.pad  # None would crash Megatron's datasets
        self.additional_special_tokens_ids = list(roles.additional)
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

    @abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """The keyword arguments that build this tokenizer again: JSON, bytes or a Tokenizer.

        They are what is pickled, saved and broadcast, so their names are a stored format.
        """

    # What a backend may refine.

    @classmethod
    def _restore(cls, arguments: dict[str, Any], *, trust_remote_code: bool) -> Self:
        return cls(**arguments)

    def _rules(self) -> dict[str, Any]:
        """What decides the ids, beside the vocabulary, the roles, the prefix and the suffix."""
        return {
            name: value.fingerprint if isinstance(value, Tokenizer) else value
            for name, value in self._arguments().items()
        }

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

    def _motion_ranges(self) -> tuple[range, ...]:
        return ()

    def meanings(self) -> list[bytes]:
        """What each id stands for, in a form that is comparable between tokenizers."""
        tokens = map(self.inv_vocab.get, range(self.vocab_size))
        return [token.encode() if isinstance(token, str) else token or b"" for token in tokens]

    def describe(self) -> Description | None:
        """How an engine could get the same ids, if one could."""
        return None

    def huggingface_files(self) -> dict[str, bytes]:
        """The files from which stock AutoTokenizer gets the same ids; none if it cannot."""
        return {}

    # Encoding.

    def tokenize(self, text: str, *, bos: bool | None = None, eos: bool | None = None) -> list[int]:
        """The ids of `text`. For `bos` and `eos`, None is the type's default."""
        try:
            ids = self._encode(text)
        except BaseException as error:
            if not is_library_failure(error):
                raise
            if not has_surrogates(_checked(text)):  # asked only now, to keep the common case fast
                raise self._failure(text, error) from error
            return self.tokenize(replace_surrogates(text), bos=bos, eos=eos)
        if bos is None and eos is None and not self.prefix and not self.suffix:
            return ids
        before = _edge(self.prefix, self.bos, bos, "bos")
        return [*before, *ids, *_edge(self.suffix, self.eos, eos, "eos")]

    def tokenize_batch(
        self, texts: Iterable[str], *, bos: bool | None = None, eos: bool | None = None
    ) -> list[list[int]]:
        """What `tokenize` gives for each text."""
        if isinstance(texts, str):
            raise TokenizationError("tokenize_batch got one string. Use tokenize, or give a list.")
        return [self.tokenize(text, bos=bos, eos=eos) for text in texts]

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
            if not is_library_failure(error):
                raise
            raise self._failure(text, error) from error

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

    def _encode(self, text: str) -> list[int]:
        """The ids of a document, without prefix or suffix."""
        if self._document_markers and self._document_markers.occur_in(text):
            return self.encode_spans(text).ids
        return self._encode_plain(text)

    def _encode_run(self, text: str, literal: Sequence[Span] | None, place: Place) -> Encoding:
        """The text between two markers. A wrapper hands it, with `literal`, to its base."""
        return self._encode_plain_spans(text, place)

    def _failure(self, text: str, error: BaseException) -> TokenizationError:
        return TokenizationError(
            f"The {self.backend} library failed on a text of {len(text):,} characters that starts "
            f"{text[:30]!r}: {first_line(error)} Split the text or leave it out."
        )

    def _split(
        self, text: str, literal: Sequence[Span] | None, place: Place
    ) -> list[tuple[int, int, Place, str]]:
        """Each run of plain text, with the marker that ends it."""
        runs, position = [], 0
        for start, end in self._rival_markers.find(text):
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
        first, later = Place.LATER if place is Place.LATER else Place.FIRST, Place.LATER
        if self._markers_reopen:
            first, later = place, Place.WHOLE
        return [(start, end, later if start else first, marker) for start, end, marker in runs]

    @cached_property
    def _rival_markers(self) -> Spellings:
        """Where markers overlap, the leftmost and longest wins, be it a wrapper's or its base's."""
        return Spellings([*self.markers, *(self.all_markers().keys() - self._late_markers)])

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

    def control_tokens(self) -> dict[str, int]:
        """The special tokens that a text could spell out, parsed or not."""
        return {name: each for name, each in self.all_markers().items() if each in self.special_ids}

    # Decoding.

    def detokenize(self, ids: Ids, skip_special_tokens: bool = False) -> str:
        """The text of a list, array or tensor of ids. Padding ids give nothing."""
        return self.stream(skip_special_tokens=skip_special_tokens).whole(as_id_list(ids))

    def stream(self, prompt_ids: Ids = (), *, skip_special_tokens: bool = False) -> Stream:
        """A decoder for the ids that follow `prompt_ids`."""
        stream = Stream(self._text_piece_of if skip_special_tokens else self._piece_of)
        for token_id in as_id_list(prompt_ids):
            stream.step(token_id)
        return stream

    def offsets(self, ids: Ids, text: str) -> list[int]:
        """For each id, the index in `text` of the character where it starts."""
        ids, text = as_id_list(ids), _checked(text)
        try:
            own = self.encode_spans(text)
        except TokenizationError:  # generated ids may spell what a pruned vocabulary refuses
            return self.stream().align(ids, text, self.special_ids)
        # A text's own ids may stand between special ones. Only they can be traced through a
        # normaliser; any others are decoded and held against the text.
        for before in range(len(self.prefix) + 2):
            after = before + len(own.ids)
            around = [*ids[:before], *ids[after:]]
            if ids[before:after] == own.ids and self.special_ids.issuperset(around):
                starts, latest = [0] * before, 0
                for start, _ in own.spans:
                    starts.append(latest := max(latest, start))
                return starts + [len(text)] * (len(ids) - after)
        return self.stream().align(ids, text, self.special_ids)

    def _piece_of(self, token_id: int) -> Piece | None:
        try:
            return self._pieces[token_id]
        except KeyError:
            if 0 <= token_id < self.vocab_size:
                with suppress(KeyError):
                    return self._pieces.setdefault(token_id, self._piece(token_id))
        if token_id in self.layout.padding:
            return None
        raise TokenizationError(
            f"The id {token_id} is not in this vocabulary of {self.vocab_size} ids (padded to "
            f"{self.layout.padded_size}). Remove label values such as -100 before decoding, and "
            "check that the ids come from this tokenizer."
        )

    def marker_piece(self, spelling: str) -> Piece:
        """What a marker decodes to where it is written out."""
        return Piece(spelling.encode(), spelling.encode(), reopens=self._markers_reopen)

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

    @property
    def layout(self) -> Layout:
        padding = self.context.padding
        return Layout(
            vocab_size=self.vocab_size,
            padded_size=padding.padded_size(self.vocab_size),
            tensor_parallel_size=padding.tensor_parallel_size,
            special=self._special_ranges,
            motion=self._motion_ranges(),
        )

    @cached_property
    def _special_ranges(self) -> tuple[range, ...]:
        return as_ranges(self.special_ids.difference(*self._motion_ranges()))

    # For Megatron's inference servers.

    @property
    def chat_template(self) -> str | None:
        return self.context.chat_template

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        chat_template: str | None = None,
        **options: Any,
    ) -> str | list[int]:
        """The ids of a prompt, or with `tokenize=False` its text. Options reach the template."""
        from megatok.tokenizer.templates.encoder import apply_chat_template

        return apply_chat_template(self, conversation, {"chat_template": chat_template, **options})

    @property
    def eos_id(self) -> int | None:
        return self.eod if self.eos is None else self.eos

    @cached_property
    def _tokenizer(self) -> MegatronView:
        """Megatron's FIM dataset and inference servers reach for this private attribute."""
        return MegatronView(self)

    # Identity and storage.

    @cached_property
    def vocabulary_digests(self) -> list[str]:
        return fingerprint.vocabulary_digests(self.meanings())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and the rules: equal fingerprints give equal ids."""
        rules = {
            "backend": self.backend,
            "roles": asdict(self.roles),
            "edges": [self.prefix, self.suffix],
            "rules": self._rules(),
        }
        return fingerprint.fingerprint(self.vocabulary_digests, rules)

    @property
    def unique_identifiers(self) -> dict[str, str]:
        """What Megatron's datasets put into the names of their index caches."""
        return {"class": "megatok.Tokenizer", "fingerprint": self.fingerprint}

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a self-contained folder that `build_tokenizer` restores."""
        saved.save(self, folder)

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild = partial(type(self)._restore, trust_remote_code=True)  # a pickle is code already
        return rebuild, (self._arguments(),), {"context": self.context}

    def __repr__(self) -> str:
        name = self.context.tokenizer_type or type(self).__name__
        return f"<{name} of {self.vocab_size} ids>"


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
