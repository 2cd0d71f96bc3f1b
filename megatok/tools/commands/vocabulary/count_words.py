"""`megatok count-words`: a corpus's words with their counts, for `train-bpe --counts`."""

import argparse
from typing import Any

from megatok.builders.added_tokens import listed_tokens
from megatok.builders.config import TokenizerConfig
from megatok.builders.flags import add_tokenizer_args
from megatok.errors import ConfigError
from megatok.io.files import output_path
from megatok.tools.flags.corpus import corpus_inputs
from megatok.tools.flags.help import introduce
from megatok.tools.flags.running import add_running_args, add_shard_flag, running_options
from megatok.tools.flags.vocabulary import (
    add_pattern_flag,
    add_table_flag,
    add_text_args,
    base_tokenizer,
    dropped,
    text_options,
)
from megatok.tools.progress import progress_display
from megatok.tools.terminal import print_fields
from megatok.vocabulary.counting import count_words
from megatok.vocabulary.words.tables import check_replaceable

_WITHOUT_A_TOKENIZER = {"tiktoken_pattern", "add_special_tokens", "add_special_tokens_file"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "--input FILES --output FILE", "--input data/web --output counts.parquet")
    group = parser.add_argument_group("counting (by a pattern, or by a tokenizer's own rules)")
    group.add_argument(
        "--output", type=output_path, required=True, metavar="FILE", help="a Parquet file"
    )
    add_pattern_flag(group)
    add_table_flag(group)
    add_text_args(parser)
    add_shard_flag(add_running_args(parser))
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    check_replaceable(args.output, args.shard)
    rules: dict[str, Any]
    if args.tokenizer_type or args.tokenizer_model:
        rules = {"tokenizer": base_tokenizer(args), "pattern": args.pattern}
    else:
        config = TokenizerConfig.of(args)
        if unused := sorted(config.given() - _WITHOUT_A_TOKENIZER):
            raise ConfigError(f"{unused[0]} needs a tokenizer. Give --tokenizer-model, or drop it.")
        specials = listed_tokens(config, "add_special_tokens")
        rules = {"pattern": args.pattern or args.tiktoken_pattern, "special_tokens": specials}
    with progress_display() as progress:
        table = count_words(
            corpus_inputs(args),
            table_bytes=args.table_bytes,
            shard=args.shard,
            progress=progress,
            **rules,
            **running_options(args),
            **text_options(args),
        )
    table.save(args.output)
    print_fields(
        [
            ("words", int(table.counted.counts.sum())),
            ("distinct", len(table.counted)),
            dropped(table.counted.dropped_share),
            ("saved in", args.output),
        ]
    )
