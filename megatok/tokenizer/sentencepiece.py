"""A SentencePiece model, encoded by sentencepiece."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from megatok.errors import ConfigError, ExportError, FileError, library_failure
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.codec import Roles
from megatok.tokenizer.core.decoding import Piece
from megatok.tokenizer.core.description import Description, MarkerRule, SentencePieceModel
from megatok.tokenizer.core.spans import Encoding, Place
from megatok.tokenizer.formats import tokenizer_json
from megatok.tokenizer.formats.sentencepiece_file import BPE, Kind, parse_model
from megatok.tokenizer.formats.tokenizer_json import MARK_SPACES, SPACE_MARK


class SentencePieceTokenizer(Tokenizer):
    backend = "sentencepiece"
    _file_names: ClassVar[Mapping[str, str]] = {"model": "tokenizer.model"}
    markers_restart_text = True

    def __init__(self, *, model: bytes, add_bos: bool = False, parse_special: bool = False) -> None:
        self._model = model
        proto = parse_model(model)
        self._has_dummy_prefix: bool = proto.normalizer_spec.add_dummy_prefix
        self._processor = processor = _load(model)
        special_types = (Kind.CONTROL, Kind.UNKNOWN)
        markers = {p.piece: i for i, p in enumerate(proto.pieces) if p.type in special_types}
        bos, eos, unk, pad = (
            None if token_id < 0 else token_id
            for token_id in (
                processor.bos_id(),
                processor.eos_id(),
                processor.unk_id(),
                processor.pad_id(),
            )
        )
        if add_bos and bos is None:
            raise ConfigError("This model has no BOS token to put first. Use another type.")
        super().__init__(
            vocab_size=len(proto.pieces),
            roles=Roles(eod=eos, bos=bos, eos=eos, unk=unk, pad=pad),
            markers=markers,
            special_ids=markers.values(),
            parse_special=parse_special,
            prefix=[bos] if add_bos and bos is not None else [],
        )

    @cached_property
    def _fragment_processor(self) -> Any:
        """For text that touches an added token: it neither gains nor loses a space at its ends."""
        proto = parse_model(self._model)
        proto.normalizer_spec.add_dummy_prefix = False
        proto.normalizer_spec.remove_extra_whitespaces = False
        return _load(proto.SerializeToString())

    def _encode_plain(self, text: str) -> list[int]:
        # As bytes, since sentencepiece would also take a list, and encode it as a batch.
        ids: list[int] = self._processor.encode(str.encode(text))
        return ids

    def _encode_plain_spans(self, text: str, place: Place) -> Encoding:
        processor = self._processor if place is Place.WHOLE else self._fragment_processor
        space = " " if place is Place.FIRST and self._has_dummy_prefix else ""
        mapping, lead = processor.encode(space + text, out_type="offset_mapping"), len(space)
        # All but the last byte token of a character come with an empty span.
        spans = [(max(a - lead, 0), max(b - lead, a + 1 - lead, 1)) for a, b in mapping["offsets"]]
        return Encoding(mapping["ids"], spans)

    def _piece(self, token_id: int) -> Piece | None:
        processor = self._processor
        spelling: str = processor.id_to_piece(token_id)
        if processor.is_byte(token_id):
            return Piece.plain(bytes([int(spelling[1:-1], 16)]))
        if token_id in self.special_ids:
            if self.parse_special:
                return self.marker_piece(spelling)
            # As in sentencepiece and Megatron: control tokens give nothing, and unk a sign.
            shown: str = processor.decode([token_id])
            return Piece.plain(shown.encode()) if shown else None
        inside = spelling.replace(SPACE_MARK, " ").encode()
        return Piece(inside, inside.removeprefix(b" ") if self._has_dummy_prefix else inside)

    def _vocabulary(self) -> dict[str, int]:
        ids = list(range(self.vocab_size))
        return dict(zip(self._processor.id_to_piece(ids), ids, strict=True))

    def _arguments(self) -> dict[str, Any]:
        return {
            "model": self._model,
            "add_bos": bool(self.prefix),
            "parse_special": self.parse_special,
        }

    def _renamed_arguments(self, names: Mapping[str, str]) -> dict[str, Any]:
        proto = parse_model(self._model)
        for old, new in names.items():
            piece = proto.pieces[self.vocab[old]]
            piece.piece, piece.type = new, Kind.CONTROL
        return self._arguments() | {"model": proto.SerializeToString()}

    def describe(self) -> Description:
        rules = dict.fromkeys(self.markers, MarkerRule(restarts_text=True))
        model = SentencePieceModel(self._model)
        return Description(model=model, markers=self.parsed_markers(), rules=rules)

    def huggingface_files(self) -> dict[str, bytes]:
        merges = _as_merges(parse_model(self._model))
        prepend = [{"type": "Prepend", "prepend": SPACE_MARK}] if self._has_dummy_prefix else []
        decoders = [
            {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": len(prepend), "stop": 0},
        ]
        prefix = {self.inv_vocab[each]: each for each in self.prefix}
        definition = tokenizer_json.define(
            {"type": "BPE", "byte_fallback": True, "vocab": self.vocab, "merges": merges},
            specials=self.markers,
            normalizer={"type": "Sequence", "normalizers": [*prepend, MARK_SPACES]},
            post_processor=tokenizer_json.template(prefix, {}, between=prefix),
            decoder={"type": "Sequence", "decoders": decoders},
        )
        return tokenizer_json.folder_files(self, definition)


def _as_merges(proto: Any) -> list[tuple[str, str]]:
    """The model as a merge list. It must be plain BPE with byte fallback, like Llama 2's."""
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    kinds = {each.type for each in proto.pieces}
    scores = {each.piece: each.score for each in proto.pieces if each.type == Kind.NORMAL}
    words = [score for piece, score in scores.items() if len(piece) > 1 and piece.strip(SPACE_MARK)]
    obstacles = {
        "is not BPE": trainer.model_type != BPE,
        "has no byte fallback": not trainer.byte_fallback,
        "normalizes text": normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces,
        "does not mark spaces before words": (
            trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces
        ),
        "has user-defined or unused pieces": kinds & {Kind.USER_DEFINED, Kind.UNUSED},
        "has pieces with characters that are no pieces": not scores.keys() >= set("".join(scores)),
        # sentencepiece breaks ties by place, and a list cannot.
        "has pieces with equal scores": len(set(words)) < len(words),
    }
    if found := next((obstacle for obstacle, applies in obstacles.items() if applies), None):
        raise ExportError(
            f"This SentencePiece model {found}, so a tokenizer.json would give other ids. "
            "Serve it with megatok, or build from the model's Hugging Face folder."
        )
    # Runs of spaces do tie. The leftmost grows first, which is the same as the longest first.
    ranked = sorted(scores, key=lambda piece: (-scores[piece], -len(piece)))
    return tokenizer_json.every_merge(dict.fromkeys(ranked))


def _load(model: bytes) -> Any:
    import sentencepiece

    with library_failure(FileError, "sentencepiece cannot load it"):
        return sentencepiece.SentencePieceProcessor(model_proto=model)
