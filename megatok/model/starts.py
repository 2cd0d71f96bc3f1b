"""Where the rows of new tokens start: at a weighted sum of known rows.

A token that spells text takes the mean of the pieces in which the model has read that text so far.
One whose spelling means nothing takes a random blend. Either way, none starts with a higher logit
than every old token, and the rows depend on neither the parallel size nor later tokens.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import tokenizers
import torch
from torch import Tensor

from megatok.errors import ConfigError, ExportError, TokenizationError
from megatok.model.tables import Table
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tokenizer.extension import extensions, old_pieces

Start = list[tuple[int, float]]
"""Known ids, with weights that add up to 1."""

_BLENDED_ROWS = 4
_SHARE_TO_DIFFER = 1 / 16  # little, but far above what bf16 rounds away
_COMPARED_COLUMNS = 64
_ROUNDING = 2**-7  # twice the most that bf16 changes a row, in its lengths
_CODE = re.compile(r"<\S*\d\S*>|\[\S*\d\S*\]")  # such as <M7>, if added as an ordinary token


def plan_starts(
    tokenizer: Tokenizer, new: range, *, texts: Mapping[str, str], seed: int = 0
) -> list[Start]:
    """The start of each id in `new`. `texts` gives tokens another text than their own."""
    pieces = _pieces(tokenizer, new, texts)
    return [
        _mean(pieces[token_id]) if pieces.get(token_id) else blend
        for token_id, blend in zip(new, blends(new, seed), strict=True)
    ]


def write_starts(
    tables: Sequence[Table], starts: Mapping[int, Start], *, known: int, seed: int = 0
) -> None:
    """Write the row of each id in `starts`. Under tensor parallelism every rank must call it."""
    ids, distinct = torch.tensor(list(starts), dtype=torch.int64), list(starts.values())
    for table in tables if starts else ():
        if not table.values.is_floating_point():  # there is no mean of two experts' numbers
            table.write(ids, table.read(torch.tensor([start[0][0] for start in starts.values()])))
            continue
        if table.rows.dim() == 2:  # a bias goes with the weight before it
            distinct = _told_apart(starts, _first_columns(table, known), seed)
        table.write(ids, _weighted_sums(distinct, table.read))


def first_untrained(table: Table, tokenizer: Tokenizer, known: int) -> int:
    """`known`, or the start of the extensions below it whose rows are still where they started.

    `megatok extend --model` saves such a model. Under tensor parallelism every rank must call it.
    """
    first = known
    for added in reversed([each for each in extensions(tokenizer) if each.stop <= known]):
        pieces = old_pieces(tokenizer, added.start)
        if ids := [each for each in added if each in pieces]:
            means = _weighted_sums([_mean(pieces[each]) for each in ids], table.read)
            moved = (table.read(torch.tensor(ids)) - means).norm(dim=1) / means.norm(dim=1)
            if not moved.median() < _ROUNDING:  # a few start elsewhere, to be told apart
                break
            first = added.start
    return first


def blends(new: range, seed: int | Sequence[int]) -> list[Start]:
    # Drawn token by token, so a row does not depend on the number of tokens.
    draws = np.random.default_rng(seed).random((len(new), 2, _BLENDED_ROWS))
    sources = (draws[:, 0] * new.start).astype(np.int64)
    weights = torch.from_numpy(draws[:, 1] + 0.5).float()
    weights /= weights.sum(1, keepdim=True)
    rows = zip(sources.tolist(), weights.tolist(), strict=True)
    return [list(zip(*row, strict=True)) for row in rows]


def _mean(pieces: Sequence[int]) -> Start:
    return [(piece, count / len(pieces)) for piece, count in Counter(pieces).items()]


def _weighted_sums(starts: Sequence[Start], read: Callable[[Tensor], Tensor]) -> Tensor:
    """One term at a time and by rising id, so that equal starts give the same bits anywhere."""
    starts, sample = [sorted(start) for start in starts], read(torch.tensor([0]))
    rows = sample.new_zeros(len(starts), *sample.shape[1:], dtype=torch.float32)
    for term in range(max(map(len, starts))):
        places = [place for place, start in enumerate(starts) if term < len(start)]
        sources, weights = zip(*(starts[place][term] for place in places), strict=True)
        factors = rows.new_tensor(weights).view(-1, *[1] * (rows.dim() - 1))
        rows[places] += factors * read(torch.tensor(sources))
    return rows


def _told_apart(starts: Mapping[int, Start], known_rows: Tensor, seed: int) -> list[Start]:
    """The starts, with a little of a blend in each that would repeat a known or an earlier row.

    The mean of "aa" is the row of "a", and that of "ba" is that of "ab". Only the values can tell,
    since "ab" may stem from an earlier growth, which has also drawn from the same seed.
    """
    rows = _weighted_sums(list(starts.values()), known_rows.__getitem__).to(known_rows.dtype)
    taken, distinct = set(_rounded(known_rows)), []
    for (token_id, start), row in zip(starts.items(), _rounded(rows), strict=True):
        if row in taken:
            [blend] = blends(range(len(known_rows), len(known_rows) + 1), [seed, token_id])
            distinct.append(_scaled(start, 1 - _SHARE_TO_DIFFER) + _scaled(blend, _SHARE_TO_DIFFER))
        else:
            distinct.append(start)
        taken.add(row)
    return distinct


def _first_columns(table: Table, known: int) -> Tensor:
    """Enough of each known row to recognise it, from all ranks."""
    local = table.rows[: max(known - table.first_id, 0), :_COMPARED_COLUMNS]
    whole = local.new_zeros(known, local.shape[1])
    whole[table.first_id : table.first_id + len(local)] += local
    return table.sum_over_ranks(whole).cpu()


def _rounded(rows: Tensor) -> list[bytes]:
    """In bf16, since an earlier growth may have stored no more."""
    return [row.tobytes() for row in rows.bfloat16().view(torch.int16).numpy()]


def _scaled(start: Start, factor: float) -> Start:
    return [(source, weight * factor) for source, weight in start]


def _pieces(tokenizer: Tokenizer, new: range, texts: Mapping[str, str]) -> dict[int, list[int]]:
    """For each new id that means a text, the known ids of that text."""
    merged = old_pieces(tokenizer, new.start)
    named = named_starts(tokenizer, texts)
    spelled = {
        token_id: spelling
        for spelling, token_id in tokenizer.all_markers().items()
        if token_id in new and _is_text(tokenizer, token_id) and not _CODE.fullmatch(spelling)
    }
    spelled |= {token_id: text for token_id, text in named.items() if token_id in new}
    if not spelled:
        return merged

    pieces, encode = dict(merged), _encoder_before(tokenizer, new.start)
    for token_id, text in spelled.items():
        ids = [piece for each in encode(text) for piece in merged.get(each, [each])]
        pieces[token_id] = [each for each in ids if each < new.start and each != tokenizer.unk]
        if token_id in named and not pieces[token_id]:
            raise ConfigError(
                f"{tokenizer.inv_vocab[token_id]!r} cannot start from {text!r:.60}, in which the "
                "model knows no token. Give another text."
            )
    return pieces


def named_starts(tokenizer: Tokenizer, texts: Mapping[str, str]) -> dict[int, str]:
    """`texts`, by the ids of their tokens."""
    named = {}
    for token, text in texts.items():
        if (token_id := tokenizer.token_id(token)) is None:
            raise ConfigError(
                f"{token!r:.60} is to start from {text!r:.60}, but is no token. Add it first."
            )
        named[token_id] = text
    return named


def _is_text(tokenizer: Tokenizer, token_id: int) -> bool:
    layout = tokenizer.unpadded_layout
    return not any(token_id in ids for ids in (*layout.special, *layout.motion))


def _encoder_before(tokenizer: Tokenizer, known: int) -> Callable[[str], list[int]]:
    """Encodes without the tokens that were added from `known` on. No ids if it cannot."""
    while isinstance(tokenizer, ExtendedTokenizer) and tokenizer.vocab_size > known:
        tokenizer = tokenizer.base

    def encode(text: str) -> list[int]:
        try:
            return tokenizer.encode_spans(text).ids
        except TokenizationError:  # such as a character that a small vocabulary lacks
            return []

    if all(token_id < known for token_id in tokenizer.all_markers().values()):
        return encode
    try:  # they were added inside the tokenizer, as by transformers' add_tokens
        definition: Any = msgspec.json.decode(tokenizer.huggingface_files()["tokenizer.json"])
    except (ExportError, KeyError):
        return encode
    definition["added_tokens"] = [each for each in definition["added_tokens"] if each["id"] < known]
    earlier = tokenizers.Tokenizer.from_str(msgspec.json.encode(definition).decode())
    earlier.no_padding()
    return lambda text: list(earlier.encode(text, add_special_tokens=False).ids)
