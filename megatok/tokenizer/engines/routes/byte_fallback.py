"""BPE on characters that falls back to bytes, as in Llama 2, Mistral and Gemma, for gigatoken."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

from megatok.tokenizer.core.description import SentencePieceModel
from megatok.tokenizer.engines.libraries import GIGATOKEN, ByteFallback
from megatok.tokenizer.engines.route import (
    DISTRUSTED,
    DummyPrefix,
    NoRouteError,
    Route,
    merges_among,
    with_fillers,
)
from megatok.tokenizer.formats.sentencepiece_file import BPE, Kind, parse_model
from megatok.tokenizer.formats.tokenizer_json import MARK_SPACES, SPACE_MARK, Definition, stages

# A lone space between words. No merge crosses it, unless a token has a space after that character.
_CUTS = rf" (?<=[^\s{SPACE_MARK}] )(?=[^\s{SPACE_MARK}])"
_INNER_SPACE = re.compile(f"([^{SPACE_MARK}]){SPACE_MARK}")
_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_LIKE_A_BYTE = re.compile("<0x..>")

_PREPEND = {"type": "Prepend", "prepend": SPACE_MARK}


def for_sentencepiece(model: SentencePieceModel) -> Route:
    proto = parse_model(model.proto)
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type != BPE or not trainer.byte_fallback:
        raise NoRouteError("only BPE models with byte fallback have an engine")
    if (
        normalizer.precompiled_charsmap
        or normalizer.remove_extra_whitespaces
        or not normalizer.escape_whitespaces
        or trainer.treat_whitespace_as_suffix
    ):
        raise NoRouteError("no engine is known to normalise text exactly as this model does")

    ids: dict[int, dict[str, int]] = defaultdict(dict)
    for token_id, each in enumerate(proto.pieces):
        ids[each.type][each.piece] = token_id
    merged = ids[Kind.NORMAL] | ids[Kind.UNUSED]
    scores = {token: proto.pieces[each].score for token, each in merged.items() if len(token) > 1}
    order, tied = _merge_order(scores)
    vocab = {token: each for of_kind in ids.values() for token, each in of_kind.items()}
    # sentencepiece joins characters that have no token of their own too.
    parts = {*merged, *"".join(merged)}
    merges = [
        (token[:cut], token[cut:])
        for token in order
        for cut in range(1, len(token))
        if token[:cut] in parts and token[cut:] in parts
    ]
    # It takes unused tokens apart again, and a text that spells a control token is only text.
    distrusted = [
        *ids[Kind.UNUSED],
        *ids[Kind.CONTROL],
        *ids[Kind.UNKNOWN],
        *_holding(tied, merged),
    ]
    # It finds user-defined tokens after spaces have become marks, and gigatoken before.
    defined = {token: each for token, each in ids[Kind.USER_DEFINED].items() if " " not in token}
    suspect = ids[Kind.USER_DEFINED].keys() - defined.keys()
    if SPACE_MARK in "".join(defined):
        suspect.add(SPACE_MARK)
    return _route(
        vocab,
        merges,
        distrusted=distrusted,
        dummy_prefix=DummyPrefix.ALWAYS if normalizer.add_dummy_prefix else DummyPrefix.NEVER,
        own_markers={token.replace(SPACE_MARK, " "): each for token, each in defined.items()},
        suspect_spellings=suspect,
    )


def _merge_order(scores: Mapping[str, float]) -> tuple[list[str], set[str]]:
    """The tokens in the order in which they are merged, and those for which no order is right.

    Among equal scores sentencepiece takes the leftmost, and an engine has one fixed order. The two
    agree as long as the engine merges only the last of the group. Runs of spaces tie in most
    models, but there the leftmost grows first, which is the same as the longest first.
    """
    groups = defaultdict(list)
    for token, score in scores.items():
        groups[score].append(token)
    runs = {token for token in scores if not token.strip(SPACE_MARK)}
    order, tied = [], set()
    for score in sorted(groups, reverse=True):
        group = groups[score]
        if len(group) > 1:
            group.sort(key=len, reverse=True)
            if set(group) != runs:
                tied.update(group[:-1])
        order += group
    return order, tied


def _holding(parts: Collection[str], tokens: Iterable[str]) -> list[str]:
    """The tokens that hold one of `parts`, and so may have been merged from it."""
    lengths = set(map(len, parts))
    return [
        token
        for token in tokens
        if any(
            token[n : n + size] in parts for size in lengths for n in range(len(token) - size + 1)
        )
    ]


def for_definition(definition: Definition) -> Route:
    model = definition["model"]
    if model.get("ignore_merges"):
        raise NoRouteError("gigatoken does not take whole words first in this kind of model")
    normalizers = list(stages(definition.get("normalizer")))
    spacing = _spacing(normalizers, list(stages(definition.get("pre_tokenizer"))))
    # A normalizer also changes the added tokens that are looked for after it.
    added = definition.get("added_tokens", ())
    changed = [token["content"] for token in added if token["normalized"] and normalizers]
    if {" ", SPACE_MARK} & set("".join(changed)):
        raise NoRouteError("it has an added token that its own normalizer changes")
    vocab = {token: each for token, each in model["vocab"].items() if token}
    merges = merges_among(model, vocab)
    if any(left in _BYTES or right in _BYTES or left + right in _BYTES for left, right in merges):
        raise NoRouteError("it has merges of byte tokens, which gigatoken takes for characters")
    suspect = changed if _PREPEND in normalizers else []
    return _route(vocab, merges, suspect_spellings=suspect, **spacing)


def _spacing(normalizers: list[Definition], splits: list[Definition]) -> dict[str, Any]:
    """The options of `_route` for these stages, if they do nothing but mark spaces."""
    if normalizers in ([MARK_SPACES], [_PREPEND, MARK_SPACES]) and all(
        step.get("pattern") == {"String": " "} and not step["invert"] for step in splits
    ):  # Gemma splits at spaces when none are left
        prefix = DummyPrefix.ALWAYS if _PREPEND in normalizers else DummyPrefix.NEVER
        return {"dummy_prefix": prefix, "prefixes_every_run": True}
    match normalizers, splits:
        case [], [{"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme} as step]:
            return {
                "dummy_prefix": DummyPrefix.NEVER
                if scheme == "never"
                else DummyPrefix.UNLESS_SPACE,
                "prefixes_every_run": scheme == "always",
                "splits_words": step.get("split", True),
            }
    raise NoRouteError("no engine is known to agree on this normalizer and pre-tokenizer")


def _route(
    tokens: Mapping[str, int],
    merges: list[tuple[str, str]],
    *,
    distrusted: Collection[str] = (),
    splits_words: bool = False,
    **fields: Any,
) -> Route:
    if any(token not in _BYTES for token in filter(_LIKE_A_BYTE.fullmatch, tokens)):
        raise NoRouteError("it has a token that gigatoken would take for a byte")
    if SPACE_MARK not in tokens or SPACE_MARK in distrusted:
        raise NoRouteError("it has no token for the space")
    # Without a token for a byte, gigatoken drops it where the reference has an unknown token.
    needed = {*_BYTES, *(part for pair in merges for part in pair)}
    vocab, model_ids = with_fillers(tokens, needed - tokens.keys())
    for token in distrusted:
        model_ids[vocab[token]] = DISTRUSTED
    model = {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": merges}
    marking = {"type": "Metaspace", "prepend_scheme": "never", "split": splits_words}
    return Route(
        name=GIGATOKEN,
        load=ByteFallback(msgspec.json.encode(model), {"pre_tokenizer": marking}),
        model_ids=model_ids,
        finds_markers=True,
        cuts=_CUTS,
        never_cut={f"{before} " for token in tokens for before in _INNER_SPACE.findall(token)},
        **fields,
    )
