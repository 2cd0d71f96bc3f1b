"""`megatok info`."""

import argparse
from collections.abc import Iterable

from megatok.builders.build import build_tokenizer
from megatok.builders.flags import add_tokenizer_args
from megatok.tokenizer.core.layout import as_ranges
from megatok.tools.flags.help import introduce
from megatok.tools.terminal import add_json_flag, print_fields, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    introduce(
        parser,
        "(--tokenizer-model DIR | --tokenizer-type TYPE)",
        "--tokenizer-model my-tokenizer --tensor-model-parallel-size 2",
    )
    add_json_flag(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    tokenizer = build_tokenizer(args)
    layout, roles = tokenizer.layout, tokenizer.roles.named()
    facts = {
        "tokenizer_type": tokenizer.context.tokenizer_type,
        "megatron_compat": tokenizer.context.megatron_compat,
        "fingerprint": tokenizer.fingerprint,
        "vocab_size": tokenizer.vocab_size,
        "padded_vocab_size": layout.padded_size,
    }
    ranges = {
        "text": layout.text,
        "special": layout.special,
        "motion": layout.motion,
        "padding": (layout.padding,) if layout.padding else (),
        "additional": as_ranges(tokenizer.additional_special_tokens_ids),
    }
    shards = [layout.shard(rank) for rank in range(layout.tensor_parallel_size)]
    if args.json:
        named = {name: _pairs(ids) for name, ids in ranges.items()}
        report = {**facts, "special_ids": roles, "ranges": named, "shards": _pairs(shards)}
        if layout.codebooks:
            report["codebooks"] = {name: _pairs(ids) for name, ids in layout.codebooks.items()}
        print_json(report)
        return
    print_fields(
        [
            *facts.items(),
            *((role, f"{each} {tokenizer.inv_vocab[each]!r}") for role, each in roles.items()),
            *((f"{name} ids", _shown(ids)) for name, ids in ranges.items() if ids),
            *((f"codebook {name}", _shown(ids)) for name, ids in layout.codebooks.items()),
            *((f"rank {rank}", _shown([ids])) for rank, ids in enumerate(shards)),
        ]
    )


def _pairs(ranges: Iterable[range]) -> list[dict[str, int]]:
    return [{"start": ids.start, "stop": ids.stop} for ids in ranges]


def _shown(ranges: Iterable[range]) -> str:
    return ", ".join(f"{ids[0]}-{ids[-1]}" if len(ids) > 1 else str(ids[0]) for ids in ranges)
