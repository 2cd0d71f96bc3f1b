"""Giving the tokens of a `tokenizer.json` other ids, and leaving some out."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from megatok.tokenizer.formats.tokenizer_json import Definition, stages


def renumbered(definition: Definition, new_ids: Mapping[int, int]) -> Definition:
    """A copy with only the tokens in `new_ids`, which is one-to-one and holds every special id."""
    added = [
        token | {"id": new_ids[token["id"]]}
        for token in definition["added_tokens"]
        if token["id"] in new_ids
    ]
    processor = msgspec.json.decode(msgspec.json.encode(definition["post_processor"]))
    for holder, place in _id_slots(processor):
        holder[place] = new_ids[holder[place]]
    return definition | {
        "added_tokens": sorted(added, key=lambda token: token["id"]),
        "post_processor": processor,
        "model": _renumbered_model(definition["model"], new_ids),
        "truncation": None,
        "padding": None,
    }


def inserted_ids(definition: Definition) -> set[int]:
    """The ids that the post-processor puts around a text or a pair of texts."""
    return {holder[place] for holder, place in _id_slots(definition["post_processor"])}


def merges_of(model: Definition) -> Iterator[tuple[str, str, str]]:
    """Each merge of a BPE model in rank order: its two parts, and the token that they make."""
    skipped = len(model.get("continuing_subword_prefix") or "")
    for merge in model["merges"]:
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        yield left, right, left + right[skipped:]


def _renumbered_model(model: Definition, new_ids: Mapping[int, int]) -> Definition:
    in_new_order = sorted(new_ids, key=new_ids.__getitem__)
    if isinstance(model["vocab"], list):  # Unigram: a piece's place is its id
        pieces = [model["vocab"][old] for old in in_new_order if old < len(model["vocab"])]
        return model | {"vocab": pieces, "unk_id": new_ids.get(model["unk_id"])}
    spellings = {old: token for token, old in model["vocab"].items()}
    vocab = {spellings[old]: new_ids[old] for old in in_new_order if old in spellings}
    if "merges" not in model:
        return model | {"vocab": vocab}
    merges = [merge[:2] for merge in merges_of(model) if all(token in vocab for token in merge)]
    return model | {"vocab": vocab, "merges": merges}


def _id_slots(post_processor: Definition | None) -> Iterator[tuple[list[Any], int]]:
    """Each place where a post-processor holds an id, as a list and an index into it."""
    for step in stages(post_processor):
        for token in step.get("special_tokens", {}).values():
            yield from ((token["ids"], place) for place in range(len(token["ids"])))
        yield from ((step[role], 1) for role in ("cls", "sep") if role in step)
