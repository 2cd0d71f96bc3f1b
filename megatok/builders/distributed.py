"""One tokenizer on every rank of a job, or the same error on all of them."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

from megatok.builders.build import apply_padding, build_tokenizer
from megatok.builders.collectives import Ranks, ranks_by_value
from megatok.builders.config import OPTION_TYPES, PADDING_OPTIONS, TokenizerConfig
from megatok.errors import MismatchError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.core.fingerprint import IDS_PER_DIGEST
from megatok.tokenizer.loading import from_files

# Where files lie is each machine's own matter, and padding is compared by its result.
_MAY_DIFFER = {
    "tokenizer_model",
    "vocab_file",
    "merge_file",
    "chat_template",
    "pruned_id_map",
    "add_tokens_file",
    "add_special_tokens_file",
    "metadata_path",
    "trust_remote_code",
    "engine",
    "rank",
    "given_options",
    *PADDING_OPTIONS,
}


def build_on_all_ranks(args: object, group: Any = None) -> Tokenizer:
    """`build_tokenizer` for all ranks of `group`, of which only the first reads files or the Hub.

    Every rank returns a tokenizer with the same fingerprint and padded size, or every rank
    raises. Under NCCL, set each rank's CUDA device first.
    """
    ranks = Ranks.joined(group)
    if len(ranks.members) == 1:
        return build_tokenizer(args)
    config = ranks.together(lambda: TokenizerConfig.of(args))
    _check_options(config, ranks)
    files = ranks.from_first(lambda: build_tokenizer(config).to_files())

    def restore() -> Tokenizer:  # on the reader too, so that all ranks hold the very same thing
        tokenizer = from_files(
            files.__getitem__,
            source=f"the tokenizer from rank {ranks.members[0]}",
            trust_remote_code=config.trust_remote_code,
        )
        return apply_padding(tokenizer, args)

    tokenizer = ranks.together(restore)
    check_agreement(tokenizer, group)
    return tokenizer


def check_agreement(tokenizer: Tokenizer, group: Any = None) -> None:
    """Raise on every rank of `group` unless all have the same fingerprint and padded size."""
    ranks = Ranks.joined(group)
    identity = ranks.together(lambda: (tokenizer.fingerprint, tokenizer.layout.padded_size))
    if len(set(map(tuple, ranks.gather(identity).values()))) == 1:
        return
    lines = [
        *_differences(ranks.gather(_facts(tokenizer))),
        *_first_different_tokens(ranks.gather(tokenizer.vocabulary_digests)),
    ]
    raise MismatchError(
        "The ranks do not have the same tokenizer.\n"
        + "".join(f"  {line}\n" for line in lines)
        + "Give every rank the same options and files, or use megatok.build_on_all_ranks."
    )


def _check_options(config: TokenizerConfig, ranks: Ranks) -> None:
    """A rank may leave the options to the reader, but one that asks for others must be told."""
    names = OPTION_TYPES.keys() if ranks.is_first else config.given()
    options = {name: repr(getattr(config, name)) for name in sorted(names - _MAY_DIFFER)}
    if lines := list(_differences(ranks.gather(options))):
        raise MismatchError(
            "The ranks ask for different tokenizers.\n"
            + "".join(f"  {line}\n" for line in lines)
            + "Give every rank the same options."
        )


def _facts(tokenizer: Tokenizer) -> dict[str, str]:
    roles = asdict(tokenizer.roles)
    facts = {
        "tokenizer_type": tokenizer.context.tokenizer_type,
        "megatron_compat": tokenizer.context.megatron_compat,
        "vocab_size": tokenizer.vocab_size,
        "padded size": tokenizer.layout.padded_size,
        "number of additional special tokens": len(roles.pop("additional")),
        **roles,
        "ids around a text": [list(tokenizer.prefix), list(tokenizer.suffix)],
        "special tokens in text": tokenizer.special_tokens_in_text,
        "fingerprint": tokenizer.fingerprint,
    }
    return {name: str(value) for name, value in facts.items()}


def _differences(reports: Mapping[int, Mapping[str, str]]) -> Iterator[str]:
    """A line for each of the first rank's facts that another rank reports otherwise."""
    for name in next(iter(reports.values())):
        values = {rank: facts[name] for rank, facts in reports.items() if name in facts}
        if len(holders := ranks_by_value(values)) > 1:
            yield f"{name}: " + "; ".join(f"{value} on {who}" for value, who in holders.items())


def _first_different_tokens(digests: Mapping[int, list[str]]) -> Iterator[str]:
    for run, column in enumerate(zip_longest(*digests.values())):
        if len(holders := ranks_by_value(dict(zip(digests, column, strict=True)))) > 1:
            start = run * IDS_PER_DIGEST
            yield (
                f"tokens: the first that differs lies among ids {start} to "
                f"{start + IDS_PER_DIGEST - 1} ({' against '.join(holders.values())})"
            )
            return
