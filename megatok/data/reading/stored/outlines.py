"""What ids cannot tell of a document, which is kept with its source so that it decodes exactly.

SentencePiece gives a `▁` the ids of a space, and an empty text in a list may leave no sequence.
"""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from megatok.data.reading.text_columns import TextColumn, Value
from megatok.errors import TokenizationError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.engines.texts import Texts
from megatok.tokenizer.formats.tokenizer_json import SPACE_MARK

Outline = dict[str, Any]
"""The `length` of a text, or of each in a list, and where `marks` stand, counted through all."""


def hides_marks(tokenizer: Tokenizer) -> bool:
    try:
        return tokenizer.tokenize(f"a{SPACE_MARK}b") == tokenizer.tokenize("a b")
    except TokenizationError:
        return False


def outlines_of(column: TextColumn, *, with_marks: bool) -> dict[int, Outline]:
    """For the few records that need one, by their place in the column."""
    texts, counts, is_list = column
    ends = np.cumsum(counts)
    # A shorter list would come back as a text, and change its side of a holdout.
    needs_one = counts < 2
    needs_one[ends.searchsorted(np.flatnonzero(texts.sizes == 0), "right")] = True
    needs_one &= is_list
    if with_marks:
        needs_one[ends.searchsorted(_texts_with_marks(texts), "right")] = True
    outlines = {}
    for record in np.flatnonzero(needs_one).tolist():
        own = [texts[at] for at in range(ends[record] - counts[record], ends[record])]
        before_marks = "".join(own).split(SPACE_MARK)[:-1] if with_marks else []
        outlines[record] = {
            "length": list(map(len, own)) if is_list[record] else len(own[0]),
            "marks": [end - 1 for end in accumulate(len(each) + 1 for each in before_marks)],
        }
    return outlines


def _texts_with_marks(texts: Texts) -> list[int]:
    content, (first, *others) = np.frombuffer(texts.utf8, np.uint8), SPACE_MARK.encode()
    starts = np.flatnonzero(content == first)
    for offset, byte in enumerate(others, 1):
        starts = starts[content[starts + offset] == byte]
    return list(texts.indices_at(starts))


def restored(decoded: Value, outline: Outline) -> Value:
    """The value as it was read, unless the tokenizer has lost more of it than the outline tells."""
    length, characters = outline["length"], list("".join(decoded))
    lengths = length if isinstance(length, list) else [length]
    if sum(lengths) != len(characters):
        return decoded
    for place in outline["marks"]:
        characters[place] = SPACE_MARK
    whole = "".join(characters)
    texts = [whole[start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]
    return texts if isinstance(length, list) else whole
