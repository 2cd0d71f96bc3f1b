"""A tokenizer that splits text as its base does, and then maps the ids into a smaller space."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, get_args

from megatok.errors import ConfigError, TokenizationError
from megatok.tokenizer.base import Tokenizer, Wrapper
from megatok.tokenizer.core.codec import Roles
from megatok.tokenizer.core.decoding import Piece
from megatok.tokenizer.core.description import Description
from megatok.tokenizer.core.layout import Layout, as_ranges
from megatok.tokenizer.core.markers import Span
from megatok.tokenizer.core.spans import Encoding, Place
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.pruned import id_map
from megatok.tokenizer.pruned.export import exported_files
from megatok.tokenizer.pruned.id_map import UNMAPPED, IdMap

UnmappedRule = Literal["error", "unknown", "shared", "resplit"]


class PrunedTokenizer(Wrapper):
    """`base` with its ids mapped, several to one if need be. Every id that it shows is a new one.

    Args:
        old_to_new: A dict, or a list indexed by old id with -1 for gaps. None changes no id.
        unmapped: What becomes of a token that the map lacks. `error` refuses the text, `unknown`
            gives the unknown token, `shared` gives one further id that all such tokens share,
            and `resplit` spells the token with the fewest that are left.

    Attributes:
        old_to_new: The new id of each base id, `unknown` and `shared` applied; otherwise -1.
        representatives: For each new id, the base id that it is spelled and decoded as: a special
            token if it stands for one, and else the lowest.
    """

    backend = "pruned"
    _file_names: ClassVar[Mapping[str, str]] = {"old_to_new": id_map.FILE_NAME}

    def __init__(
        self, base: Tokenizer, old_to_new: IdMap | None = None, *, unmapped: UnmappedRule = "error"
    ) -> None:
        if not isinstance(base, Tokenizer):
            raise ConfigError(f"The base is a {type(base).__name__}. Make it with build_tokenizer.")
        if unmapped not in get_args(UnmappedRule):
            choices = ", ".join(get_args(UnmappedRule))
            raise ConfigError(f"{unmapped!r} is no policy for unmapped ids. Give {choices}.")
        self.base, self.unmapped = base, unmapped
        self.markers_restart_text = base.markers_restart_text
        self._given = given = id_map.as_table(
            range(base.vocab_size) if old_to_new is None else old_to_new, old_size=base.vocab_size
        )
        fallback = self._fallback_id()
        self.old_to_new = tuple(fallback if new == UNMAPPED else new for new in given)
        self.representatives = self._choose_representatives()
        self._resplit: dict[int, list[int]] = {}

        for old in (*base.prefix, *base.suffix):
            if given[old] == UNMAPPED:
                raise ConfigError(
                    f"The id map lacks {self._name(old)}, which the base adds to every text. "
                    "Give it a new id."
                )
        roles: dict[str, Any] = self._mapped(base.roles.named())
        super().__init__(
            base,
            vocab_size=len(self.representatives),
            roles=Roles(**roles, additional=self._kept(base.roles.additional)),
            markers=self._mapped(base.all_markers()),
            special_ids=self._kept(sorted(base.special_ids)),
            parse_special=base.parse_special,
            prefix=self._kept(base.prefix),
            suffix=self._kept(base.suffix),
        )

    def _fallback_id(self) -> int:
        unk = self.base.unk
        if self.unmapped == "shared":
            return max(self._given) + 1
        if self.unmapped != "unknown":
            return UNMAPPED
        if unk is None or self._given[unk] == UNMAPPED:
            problem = "there is none in the map"
        elif unk == self.base.eod:
            problem = "the base's also ends documents"
        else:
            return self._given[unk]
        raise ConfigError(
            f"The policy 'unknown' needs an unknown token, but {problem}. "
            "Use 'shared' or 'resplit'."
        )

    def _choose_representatives(self) -> tuple[int, ...]:
        base, given = self.base, self._given
        specials = [*sorted(base.roles.named().values()), *sorted(base.special_ids)]
        mapped = [old for old in (*specials, *range(base.vocab_size)) if given[old] != UNMAPPED]
        # These matter for the shared id alone, which should not pass for a control token.
        others = sorted(range(base.vocab_size), key=base.special_ids.__contains__)
        chosen: dict[int, int] = {}
        for old in (*mapped, *others):
            chosen.setdefault(self.old_to_new[old], old)
        return tuple(chosen[new] for new in range(max(chosen) + 1))

    def _kept(self, old_ids: Sequence[int]) -> list[int]:
        return [self._given[old] for old in old_ids if self._given[old] != UNMAPPED]

    def _mapped(self, named: Mapping[str, int]) -> dict[str, int]:
        given = self._given
        return {name: given[old] for name, old in named.items() if given[old] != UNMAPPED}

    def _name(self, old: int) -> str:
        return f"the token {self.base.inv_vocab.get(old)!r} (base id {old})"

    # The base finds markers itself, so each route maps what the base's own route gives.

    def _encode_plain(self, text: str) -> list[int]:
        ids = self.base.encode_text(text)
        mapped = list(map(self.old_to_new.__getitem__, ids))
        return [new for old in ids for new in self._new_ids(old)] if UNMAPPED in mapped else mapped

    _encode = _encode_plain

    def _encode_spans(self, text: str, literal: Sequence[Span] | None, place: Place) -> Encoding:
        mapped = Encoding([], [])
        encoding = self.base.encode_spans(text, literal=literal, place=place)
        for old, span in zip(*encoding, strict=True):
            ids = self._new_ids(old)
            mapped.ids.extend(ids)
            mapped.spans.extend([span] * len(ids))
        return mapped

    def _new_ids(self, old: int) -> list[int]:
        if self.old_to_new[old] != UNMAPPED:
            return [self.old_to_new[old]]
        if self.unmapped == "error":
            raise TokenizationError(
                f"The text holds {self._name(old)}, which the id map lacks. Add it to the map, or "
                "choose the policy 'unknown', 'shared' or 'resplit' for unmapped ids."
            )
        if old not in self._resplit:
            self._resplit[old] = self._spell(old)
        return self._resplit[old]

    def _spell(self, old: int) -> list[int]:
        """The fewest new ids that decode to what `old` decodes to."""
        piece = self.base.piece(old)
        content = piece.inside if piece else b""
        shortest: dict[int, list[int]] = {0: []}  # for each beginning of `content`, by its length
        for end in range(1, len(content) + 1):
            ways = [
                [*ids, self._ids_by_content[content[start:end]]]
                for start, ids in shortest.items()
                if content[start:end] in self._ids_by_content
            ]
            if ways:
                shortest[end] = min(ways, key=len)
        if not shortest.get(len(content)):
            raise TokenizationError(
                f"The text holds {self._name(old)}, which the mapped tokens cannot spell. Keep the "
                "base's single characters or bytes in the map."
            )
        return shortest[len(content)]

    @cached_property
    def _ids_by_content(self) -> dict[bytes, int]:
        # Of two tokens with one content the base's later one wins, as byte fallbacks come first.
        ordinary = sorted(
            old
            for new, old in enumerate(self.representatives)
            if new not in self.special_ids and old in self.base.inv_vocab
        )
        pieces = ((self.base.piece(old), self.old_to_new[old]) for old in ordinary)
        return {piece.inside: new for piece, new in pieces if piece}

    @cached_property
    def offsets_follow_pieces(self) -> bool:
        # The parts of a token that was split all start where it did.
        return self.unmapped != "resplit" and self.base.offsets_follow_pieces

    def _piece(self, token_id: int) -> Piece | None:
        return self.base.piece(self.representatives[token_id])

    def _vocabulary(self) -> dict[Any, int]:
        tokens = self.base.inv_vocab
        return {tokens[old]: new for new, old in enumerate(self.representatives) if old in tokens}

    def token_id(self, spelling: str) -> int | None:
        """Unlike `vocab`, this also knows the tokens that were merged into another."""
        old = self.base.token_id(spelling)
        if old is None:
            return None
        return self.vocab.get(spelling) if self._given[old] == UNMAPPED else self._given[old]

    def meanings(self) -> list[bytes]:
        return list(map(self.base.meanings().__getitem__, self.representatives))

    @cached_property
    def unpadded_layout(self) -> Layout:
        def mapped(ranges: Sequence[range]) -> set[int]:
            return {new for ids in ranges for new in self._kept(ids)}

        below = self.base.unpadded_layout
        codes = mapped(below.motion)
        return replace(
            super().unpadded_layout,
            special=as_ranges(self.special_ids - codes),
            motion=as_ranges(codes),
            codebooks={name: as_ranges(mapped(ids)) for name, ids in below.codebooks.items()},
        )

    @cached_property
    def with_codebooks(self) -> Tokenizer | None:
        """If the base has codebooks, a tokenizer with the new ids and the methods for them."""
        layers, layer = [], self.base
        while isinstance(layer, ExtendedTokenizer):
            if hasattr(layer, "codebooks"):
                layers.append(layer)
            layer = layer.base
        rebuilt: Tokenizer = self
        for layer in reversed(layers):
            rebuilt = layer.rebuilt_over(rebuilt)
            if rebuilt.new_tokens:
                raise ConfigError(
                    f"The id map lacks the motion token {rebuilt.new_tokens[0]}. To work with "
                    "codes, give each token of the codebook a new id."
                )
        return rebuilt if layers else None

    def __getattr__(self, name: str) -> Any:
        """`encode_motion`, `codebook_size` and their like, if the base has them."""
        is_of_codes = "motion" in name or name.startswith(("codebook", "levels", "participants"))
        if is_of_codes and self.with_codebooks is not None:
            return getattr(self.with_codebooks, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _rules(self) -> dict[str, Any]:
        return {"base": self.base.fingerprint, "old_to_new": self._given, "unmapped": self.unmapped}

    def _arguments(self) -> dict[str, Any]:
        table = id_map.to_file(self._given)
        return {"base": self.base, "old_to_new": table, "unmapped": self.unmapped}

    @classmethod
    def _restore(cls, arguments: dict[str, Any], *, trust_remote_code: bool) -> Self:
        table = id_map.from_file(arguments["old_to_new"], source=id_map.FILE_NAME)
        return cls(arguments["base"], table, unmapped=arguments["unmapped"])

    def describe(self) -> Description | None:
        inner = self.base.describe()
        if inner is None:
            return None
        table = self.old_to_new
        if inner.id_map is not None:
            table = tuple(UNMAPPED if old < 0 else table[old] for old in inner.id_map)
        return replace(inner, id_map=table)

    def huggingface_files(self) -> dict[str, bytes]:
        resplits = self.unmapped == "resplit" and UNMAPPED in self.old_to_new
        return exported_files(self, self.old_to_new, self.representatives, resplits=resplits)
