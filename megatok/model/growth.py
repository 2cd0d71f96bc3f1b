"""Giving a trained model rows for the tokens that its tokenizer has gained."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from megatok.errors import ConfigError
from megatok.model.adapters.wrapping import follow_into_adapters
from megatok.model.origin import added_ids, growth_of, note_added_ids, note_growth
from megatok.model.resizing import checked_change, enlarge
from megatok.model.spare_rows import NewIds, find_new_ids
from megatok.model.starts import first_untrained, named_starts, plan_starts, write_starts
from megatok.model.tables import Model, find_tables, peft_model_in, transformers_model_in
from megatok.model.trainable_rows import altered_ids, rows_released
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat.new_stop import note_new_stop
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.extension import extended_ids
from megatok.tokenizer.loading import as_tokenizer

logger = logging.getLogger("megatok")


def grow_embeddings(
    model: Model,
    tokenizer: Any,
    *,
    known: int | None = None,
    starts: Mapping[str, str] | None = None,
    seed: int = 0,
    pad: bool = True,
) -> range:
    """Grow every tensor that ids index to the tokenizer's padded size. Returns the new ids.

    A token that spells text starts at the mean of its old pieces, and any other at a random blend
    of a few known rows. A row that may have been trained is kept, unless `known` says otherwise.
    The ids of `megatok extend --model` have rows already, and are new until those are trained.

    Args:
        tokenizer: One of megatok's or of transformers'.
        known: The number of ids that the model has learned. All later ones start anew.
        starts: Texts for tokens to start from, such as `{"<tool>": "function call"}`.
        pad: If false, grow to the vocabulary's exact size, as a PeftModel always does.
    """
    if not (isinstance(tokenizer, Tokenizer) or hasattr(tokenizer, "get_vocab")):
        raise ConfigError(f"Expected a tokenizer, but found {tokenizer!r:.60}.")
    tok, rows = as_tokenizer(tokenizer), min(table.size for table in find_tables(model))
    padded_size = tok.layout.padded_size
    if transformers_model_in(model) is not None:
        tok = tok.for_transformers()
    size = padded_size if pad and peft_model_in(model) is None else tok.vocab_size
    earlier, before = added_ids(model), growth_of(model)
    new, doubtful = _new_ids(model, tok, known, rows)
    _check_starts(tok, starts or {}, {*new, *(earlier or ())} - doubtful)
    if new or rows < size:
        planned = plan_starts(tok, new, texts=starts or {}, seed=seed)
        own = {each: planned[each - new.start] for each in new if each not in doubtful}
        kept = {each: each for each in range(new.start)}
        with rows_released(model), checked_change(model, kept):
            enlarge(model, size, known=new.start)
            write_starts(find_tables(model), own, known=new.start, seed=seed)
        follow_into_adapters(model)
        _note_stop(model, tok, started=own)
    if doubtful:
        logger.warning(
            "%d new ids, from %d on, have rows already that may have been trained, and those are "
            "kept. If they were not, give grow_embeddings known=%d, and they start anew.",
            len(doubtful),
            min(doubtful),
            new.start,
        )
    if new:
        note_added_ids(model, range(min((earlier or new).start, new.start), new.stop))
    note_growth(model, base_rows=before.base_rows if before else rows, tokenizer=tokenizer)
    if known is not None:
        return new
    return range(first_untrained(find_tables(model)[0], tok, new.start), new.stop)


def _note_stop(model: Model, tok: Tokenizer, *, started: Collection[int]) -> None:
    stops = [each for each in getattr(tok, "stop_ids", [tok.eod]) if each in started]
    if stops and (inner := transformers_model_in(model)) is not None:
        note_new_stop(inner, tok.inv_vocab[stops[0]], stops[0])


def _check_starts(tok: Tokenizer, starts: Mapping[str, str], started: set[int]) -> None:
    """`started` has the ids of earlier calls too, so that a script can run again on its result."""
    for token_id, text in named_starts(tok, starts).items():
        if token_id not in started:
            raise ConfigError(
                f"{tok.inv_vocab[token_id]!r} is to start from {text!r:.60}, but the model may "
                f"have learned its row. Leave it out of starts, or give known={token_id} to start "
                "it and all later ids anew."
            )


def _new_ids(model: Model, tok: Tokenizer, known: int | None, rows: int) -> NewIds:
    if known is not None:
        if not 0 < known <= rows:
            raise ConfigError(f"known is {known}, but the model has {rows} rows. Give 1 to {rows}.")
        return NewIds(range(known, max(known, tok.vocab_size)))
    earlier = added_ids(model)
    first_added = earlier.stop if earlier else _size_before_additions(tok)
    new, doubtful = find_new_ids(model, first_added=first_added, vocab_size=tok.vocab_size)
    return NewIds(new, doubtful.union(each for each in altered_ids(model) if each in new))


def _size_before_additions(tok: Tokenizer) -> int | None:
    """None if the tokenizer does not know of any."""
    if extended := extended_ids(tok):
        return extended.start
    base = tok.base if isinstance(tok, ExtendedTokenizer) else tok
    # A plain ExtendedTokenizer below is part of a base type, such as Megatron's <CLS> and <SEP>.
    while isinstance(base, ExtendedTokenizer) and type(base) is not ExtendedTokenizer:
        base = base.base
    return base.vocab_size if base.vocab_size < tok.vocab_size else None
