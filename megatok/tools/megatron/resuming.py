"""Holding a job's tokenizer against that of the checkpoint which it loads."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatok.builders.build import build_tokenizer
from megatok.builders.config import OPTION_TYPES, PADDING_OPTIONS, TokenizerConfig
from megatok.errors import MegatokError, MismatchError, TokenizationError
from megatok.tokenizer.base import Tokenizer, Wrapper
from megatok.tokenizer.chat.conversational import ConversationTokenizer
from megatok.tools.megatron.checkpoints import FINGERPRINT, Checkpoint

logger = logging.getLogger("megatok")

# Texts on which split patterns and normalisers disagree.
_PROBES = (
    "Hello, World! It's THEIR camelCase word.",
    "1234567 + 3.14159 = 2024",
    " two  spaces,\ta tab\n\n    and lines\r\n",
    "path/to/file.py: x[0] += f(y);/",
    "Caf\u00e9 cafe\u0301 \ufb01ne \uff21 \u732b\u3067\u3059 \U0001f600",
)
_PROBES_FROM_VOCABULARY = 200
_FORMAT_OPTIONS = ("prompt_format", "image_tag_type", "force_system_message")
# What `--use-checkpoint-args` leaves to the job. `choose_compat` asks the checkpoint by itself.
_NOT_RESTORED = {
    *PADDING_OPTIONS,
    "rank",
    "trust_remote_code",
    "megatron_compat",
    "legacy_tokenizer",
}


def restore_options(checkpoint: Checkpoint, args: Namespace, flags: Namespace) -> None:
    """Make `args` name the checkpoint's tokenizer. `flags` are the arguments as they were typed.

    As in Megatron, the checkpoint's type and model replace the typed ones. Its other options fill
    in for those that were left out.
    """
    config = checkpoint.tokenizer_config()
    if config is None:
        return
    typed = TokenizerConfig.of(flags)
    restored = (config.given() - typed.given()) | {"tokenizer_type", "tokenizer_model"}
    for name in OPTION_TYPES.keys() - _NOT_RESTORED:
        source = config if name in restored else flags
        setattr(args, name, getattr(source, name, None))
    if (typed.tokenizer_type or typed.tokenizer_model) and not args.rank:
        logger.warning(
            "--use-checkpoint-args takes the tokenizer from %s, and not from --tokenizer-type and "
            "--tokenizer-model. To keep those, add --no-use-tokenizer-model-from-checkpoint-args.",
            checkpoint.location,
        )


def learned_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, args: Namespace) -> int | None:
    """How many ids the checkpoint has learned, if that can be told.

    Raises unless `tokenizer` is the checkpoint's own, or only appends ids to that.
    """
    try:
        earlier = _tokenizer_of(checkpoint, tokenizer, args)
    except MegatokError as error:
        _refuse(
            f"Cannot build the tokenizer of {checkpoint.location}, to compare it with this job's. "
            f"{error} Or save that tokenizer as {checkpoint.location}/tokenizer.",
            args,
        )
        return None
    if earlier is None:
        _check_unnamed(checkpoint, tokenizer, args)
        return None
    has_chatted = getattr(checkpoint.args, "sft", False)
    found = list(differences(earlier, tokenizer, has_chatted=has_chatted))
    rows = checkpoint.padded_size or earlier.vocab_size
    # Megatron's own conversation tokenizers leave their added tokens out of the size.
    if earlier.vocab_size > rows and not _conversation_tokenizer(earlier):
        found.append(f"the checkpoint has {rows:,} rows, too few for the files that it names")
    if found:
        _refuse(
            f"{checkpoint.location} was trained with another tokenizer, {earlier!r}, than this "
            f"job's {tokenizer!r}: {'; '.join(found)}. To use the checkpoint's, pass "
            "--use-checkpoint-args.",
            args,
        )
        if _changed_ids(earlier, tokenizer):  # it may be a converter's placeholder
            return rows  # so that no row is overwritten that may have been trained
    return min(earlier.vocab_size, rows)


def differences(earlier: Tokenizer, later: Tokenizer, *, has_chatted: bool) -> Iterator[str]:
    """Why a model that was trained with `earlier` would misread `later`.

    `has_chatted` says that the model was trained on conversations, whatever its tokenizer's type.
    """
    if earlier.fingerprint != later.fingerprint:
        yield from _vocabulary_differences(earlier, later) or _encoding_differences(earlier, later)
    if has_chatted or _conversation_tokenizer(earlier):
        yield from _format_differences(earlier, later)


def _check_unnamed(checkpoint: Checkpoint, tokenizer: Tokenizer, args: Namespace) -> None:
    unnamed = f"{checkpoint.location} does not name its tokenizer"
    remedy = f"Save the checkpoint's tokenizer as {checkpoint.location}/tokenizer."
    sizes = [checkpoint.padded_size, *(each.vocab_size for each in _layers(tokenizer))]
    if any(size and size < tokenizer.vocab_size for size in sizes):
        _refuse(f"{unnamed}, so the tokens that this job adds would get no rows. {remedy}", args)
    else:
        logger.warning("%s, so this job's is not checked. %s", unnamed, remedy)


def _refuse(message: str, args: Namespace) -> None:
    if not getattr(args, "allow_tokenizer_mismatch", False):
        raise MismatchError(f"{message} --allow-tokenizer-mismatch overrides this check.")
    logger.warning("Going on, as --allow-tokenizer-mismatch says: %s", message)


def _tokenizer_of(checkpoint: Checkpoint, ours: Tokenizer, args: Namespace) -> Tokenizer | None:
    config = checkpoint.tokenizer_config()
    if config is None:
        return None
    if not checkpoint.has_saved_folder:
        if getattr(checkpoint.args, FINGERPRINT, None) == ours.fingerprint:
            return ours
        compat: Any = config.megatron_compat or ours.context.megatron_compat
        config = replace(config, megatron_compat=compat)
    if renamed := getattr(args, "rename_tokens", None):  # the flag says that those ids were spare
        config = replace(config, rename_tokens=renamed)
    try:
        # Only rank 0 logs, and the job that wrote the checkpoint has had these warnings.
        return build_tokenizer(replace(config, rank=1, trust_remote_code=args.trust_remote_code))
    except MegatokError as error:
        alike = [
            each for each in _layers(ours) if each.context.tokenizer_type == config.tokenizer_type
        ]
        may_assume = getattr(args, "allow_tokenizer_mismatch", False)
        if checkpoint.has_saved_folder or not (alike and may_assume):
            raise
        logger.warning(
            "Assuming that %s was trained with this job's %r, since its own cannot be built: %s",
            checkpoint.location,
            alike[0],
            error,
        )
        return alike[0]


def _vocabulary_differences(earlier: Tokenizer, later: Tokenizer) -> list[str]:
    found = []
    if later.vocab_size < earlier.vocab_size:
        found.append(f"it had {earlier.vocab_size:,} ids, and now has {later.vocab_size:,}")
    if changed := _changed_ids(earlier, later):
        first = changed[0]
        found.append(
            f"the token of id {first} was {earlier.inv_vocab.get(first)!r}, and is now "
            f"{later.inv_vocab.get(first)!r} ({len(changed):,} changed in all)"
        )
    if earlier.eod is not None and earlier.eod != later.eod:
        found.append(f"eod was {earlier.eod}, and is now {later.eod}")
    return found


def _changed_ids(earlier: Tokenizer, later: Tokenizer) -> list[int]:
    pairs = enumerate(zip(earlier.meanings(), later.meanings(), strict=False))
    return [token_id for token_id, (old, new) in pairs if old != new]


def _encoding_differences(earlier: Tokenizer, later: Tokenizer) -> Iterator[str]:
    """The same vocabulary can give other ids. Rules cannot be compared, so their results are."""
    edges = [(list(each.prefix), list(each.suffix)) for each in (earlier, later)]
    # A prompt format places these itself.
    if edges[0] != edges[1] and not _conversation_tokenizer(later):
        yield f"the ids before and after a text were {edges[0]}, and are now {edges[1]}"
    for text in (*_PROBES, *_texts_from_vocabulary(earlier)):
        old, new = _ids_of(text, earlier), _ids_of(text, later)
        if old != new and all(each < earlier.vocab_size for each in new):
            yield f"the text {text!r} gets other ids"
            return


def _texts_from_vocabulary(tokenizer: Tokenizer) -> Iterator[str]:
    step = max(1, tokenizer.vocab_size // _PROBES_FROM_VOCABULARY)
    ids = [each for each in list(tokenizer.inv_vocab)[::step] if each not in tokenizer.special_ids]
    for start in range(0, len(ids), 4):
        yield tokenizer.detokenize(ids[start : start + 4])


def _ids_of(text: str, tokenizer: Tokenizer) -> list[int]:
    try:
        return tokenizer.encode_text(text)
    except TokenizationError:  # a small vocabulary cannot spell every text
        return []


def _format_differences(earlier: Tokenizer, later: Tokenizer) -> Iterator[str]:
    layers = [_conversation_tokenizer(each) for each in (earlier, later)]
    for option in _FORMAT_OPTIONS if layers[0] else ():
        old, new = (getattr(each, option, None) or None for each in layers)
        if old != new:
            yield f"{option} was {old}, and is now {new}"
            return
    if earlier.chat_template != later.chat_template:
        yield "the chat template has changed"


def _conversation_tokenizer(tokenizer: Tokenizer) -> Tokenizer | None:
    return next(
        (each for each in _layers(tokenizer) if isinstance(each, ConversationTokenizer)), None
    )


def _layers(tokenizer: Tokenizer) -> Iterator[Tokenizer]:
    yield tokenizer
    if isinstance(tokenizer, Wrapper):
        yield from _layers(tokenizer.base)
