"""True pruning: a smaller vocabulary of the same kind, which splits dropped tokens further.

Two things hold for the result. A text that the base encoded without its unknown token still
encodes without it. A text whose base tokens were all kept is split exactly as before.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from megatok.errors import ConfigError, ExportError
from megatok.tokenizer import extension
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.formats.tokenizer_json import Definition
from megatok.tokenizer.huggingface import BYTE_TOKEN
from megatok.tokenizer.pruned.id_map import UNMAPPED
from megatok.tokenizer.pruned.renumbering import inserted_ids, merges_of, renumbered
from megatok.vocabulary.rebuilding import editable_form, rebuilt
from megatok.vocabulary.template_tokens import template_tokens


class Pruning(NamedTuple):
    tokenizer: Tokenizer
    old_to_new: list[int]


class Pruner:
    """Prunes `base`, but keeps `keep`, its added tokens, its alphabet and its templates' words.

    It is made before a corpus is counted, so that what cannot work is refused at once.
    """

    def __init__(
        self,
        base: Tokenizer,
        *,
        target_size: int | None = None,
        min_count: int | None = None,
        keep: Iterable[int] = (),
    ) -> None:
        problem = f"Cannot prune {base!r}: no BPE, unigram or WordPiece file gives its ids."
        remedy = "To map them instead, use PrunedTokenizer."
        try:
            self._definition, self._settings = editable_form(base)
        except ExportError as error:
            raise ConfigError(f"{problem} {error} {remedy}") from error
        if self._definition["model"].get("type") not in _ALPHABETS:
            raise ConfigError(f"{problem} {remedy}")
        self._base, self._min_count = base, min_count or 0
        self._size = base.vocab_size if target_size is None else target_size
        self._settings.pop(extension.CONFIG_KEY, None)  # its ids move
        model = self._definition["model"]
        self._ids = _model_ids(model)
        self._ancestry = _Ancestry(model, self._ids)

        alphabet = {*_ALPHABETS[model["type"]](model), model.get("unk_token")}
        if model.get("byte_fallback"):
            alphabet.update(filter(BYTE_TOKEN.fullmatch, self._ids))
        required = {self._ids[token] for token in alphabet if token in self._ids}
        required.update(token["id"] for token in self._definition["added_tokens"])
        required.update(base.special_ids, inserted_ids(self._definition), keep)
        required.update(template_tokens(base))
        self._required = self._ancestry.closure(required, held=set())
        if self._size < len(self._required):
            raise ConfigError(
                f"The target size is {self._size}, but the special tokens, the alphabet, any chat "
                f"template and the keep list take {len(self._required)} ids. Give at least that."
            )

    def prune(self, counts: Sequence[int]) -> Pruning:
        """The vocabulary for a corpus that held each base id so often. Ids keep their order."""
        kept = set(self._required)
        for token_id in sorted(self._ids.values(), key=lambda each: (-counts[each], each)):
            if len(kept) == self._size or counts[token_id] < self._min_count:
                break
            family = self._ancestry.closure([token_id], held=kept)
            if len(kept) + len(family) <= self._size:
                kept |= family
        new_ids = {old: new for new, old in enumerate(sorted(kept))}
        table = [new_ids.get(old, UNMAPPED) for old in range(self._base.vocab_size)]
        definition = renumbered(self._definition, new_ids)
        return Pruning(rebuilt(self._base, definition, self._settings, new_ids.__getitem__), table)


class _Ancestry:
    """The tokens that BPE passes through on its way to a token. Other models have none."""

    def __init__(self, model: Definition, ids: Mapping[str, int]) -> None:
        self._ids = ids
        self._has_affixes = any(_affixes(model))
        self._ranks: dict[tuple[str, str], int] = {}
        self._merges: defaultdict[int, list[tuple[str, str]]] = defaultdict(list)
        for rank, (left, right, token) in enumerate(merges_of(model) if "merges" in model else ()):
            self._ranks[left, right] = rank
            self._merges[ids[token]].append((left, right))

    def closure(self, token_ids: Iterable[int], *, held: set[int]) -> set[int]:
        """`token_ids` and their ancestors, without `held`, which holds its own ancestors."""
        found, waiting = set(), list(token_ids)
        while waiting:
            token_id = waiting.pop()
            if token_id not in held and token_id not in found:
                found.add(token_id)
                waiting += (self._ids[part] for part in self._parents(token_id))
        return found

    def _parents(self, token_id: int) -> list[str]:
        merges = self._merges.get(token_id, [])
        if len(merges) < 2 or self._has_affixes:
            return [part for merge in merges for part in merge]
        # Converted vocabularies list every way to cut a token in two, but only one is ever taken:
        # no merge crosses a token's ends, so it forms in any text as it does on its own.
        parts = list("".join(merges[0]))
        while len(parts) > 2:
            pairs = enumerate(pairwise(parts))
            possible = [(self._ranks[pair], at) for at, pair in pairs if pair in self._ranks]
            if not possible:  # merging never makes it; it can only be matched whole
                return []
            at = min(possible)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return parts


def _model_ids(model: Definition) -> dict[str, int]:
    vocab = model["vocab"]
    return vocab if isinstance(vocab, dict) else {piece: at for at, (piece, _) in enumerate(vocab)}


def _affixes(model: Definition) -> tuple[str, str]:
    return model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""


def _bpe_alphabet(model: Definition) -> list[str]:
    prefix, suffix = _affixes(model)
    return [
        token
        for token in model["vocab"]
        if len(token) == 1 or len(token.removeprefix(prefix).removesuffix(suffix)) == 1
    ]


def _unigram_alphabet(model: Definition) -> list[str]:
    """The characters, and any piece with a character that has no piece of its own."""
    pieces = model["vocab"]
    characters = {piece for piece, _ in pieces if len(piece) == 1}
    alphabet = [piece for piece, _ in pieces if len(piece) == 1 or not characters.issuperset(piece)]
    if model["unk_id"] is not None:
        alphabet.append(pieces[model["unk_id"]][0])
    # The cost of an unknown character is derived from the lowest score.
    return [*alphabet, min(pieces, key=lambda piece: piece[1])[0]]


def _wordpiece_alphabet(model: Definition) -> list[str]:
    """The characters, first in a word and later, and any token that they cannot spell."""
    vocab, prefix = model["vocab"], model["continuing_subword_prefix"]

    def can_be_split(token: str) -> bool:
        first = len(prefix) + 1 if token.startswith(prefix) else 1
        parts = [token[:first], *(prefix + character for character in token[first:])]
        return len(parts) > 1 and all(part in vocab for part in parts)

    return [token for token in vocab if not can_be_split(token)]


_ALPHABETS = {"BPE": _bpe_alphabet, "Unigram": _unigram_alphabet, "WordPiece": _wordpiece_alphabet}
