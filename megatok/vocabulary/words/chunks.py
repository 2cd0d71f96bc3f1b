"""Cutting text into chunks, at places where a few bytes show that a word must end.

Most chunks are one word, and most are repeats. So they are counted first, and only the distinct
ones go through a regex. Each rule holds for every family in `engines/families.py` that it is
applied to, also after NFC, and also if digits are split off first.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from megatok.tokenizer.engines.texts import Texts

_BLOCK = 1 << 16  # bytes: few enough to stay in the processor's cache
_BEFORE, _AFTER = 2, 1  # the rules read two bytes before a cut, and two from it on
# The last byte but one of each white space beyond ASCII, such as C2 A0 and E2 80 83.
_IN_WIDE_SPACES = (0xC2, 0x9A, 0x80, 0x81)


class ChunkRules(NamedTuple):
    """Where families differ."""

    symbols_take_newlines: bool
    """Whether a line break ends a word. If not, it starts one, as in GPT-2."""
    last_space_leads: bool
    """Whether the rest of a run of spaces splits as it would at the end of a text."""


def chunks(texts: Texts, rules: ChunkRules | None) -> Any:
    """An Arrow array over the same bytes. Without rules, each text is one chunk."""
    size = len(texts.utf8)
    is_start = np.zeros(size + 1, bool)
    if rules:
        content = np.frombuffer(texts.utf8, np.uint8)
        for start in range(_BEFORE, size - _AFTER, _BLOCK):
            window = content[start - _BEFORE : start + _BLOCK + _AFTER]
            found = _starts(window, rules)
            is_start[start : start + len(found)] = found
        # Bytes of another text say nothing about this one.
        for distance in range(-_AFTER, _BEFORE):
            is_start[np.clip(texts.offsets + distance, 0, size)] = False
    is_start[texts.offsets] = True
    offsets = np.flatnonzero(is_start)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(texts.utf8)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def _starts(window: NDArray[np.uint8], rules: ChunkRules) -> NDArray[np.bool_]:
    """Whether a word surely starts, for each byte that has its context in `window`."""
    size = len(window) - _BEFORE - _AFTER
    earlier, last, this, following = (slice(shift, shift + size) for shift in range(4))
    is_ascii, space, newline = window < 0x80, window == ord(" "), window == ord("\n")
    blank = space | (window == ord("\t"))
    ink = _between(window, "!", "~")
    letter, digit = _between(window | 0x20, "a", "z"), _between(window, "0", "9")
    symbol = ink & ~letter & ~digit
    ends_wide_ink = ~is_ascii[last]
    for byte in _IN_WIDE_SPACES:
        ends_wide_ink &= window[earlier] != byte
    after_ink = ink[last] | ends_wide_ink
    not_slash = window != ord("/")  # some families join it to the line break before it

    starts: NDArray[np.bool_] = after_ink & blank[this]
    starts |= letter[last] & is_ascii[this] & ~letter[this] & (window[this] != ord("'"))
    starts |= digit[last] & is_ascii[this] & ~digit[this]
    starts |= symbol[last] & digit[this]
    # A symbol may lead a word, but not if a space or another symbol has taken it.
    starts |= (space | (symbol & not_slash))[earlier] & symbol[last] & letter[this]
    if rules.last_space_leads:
        starts |= blank[this] & (letter | symbol)[following]
    if rules.symbols_take_newlines:
        starts_wide_ink = (window > 0xC2) & ~_between(window, "\xe1", "\xe3")
        starts |= newline[last] & ((ink & not_slash) | starts_wide_ink)[this]
    else:
        starts |= after_ink & newline[this]
    return starts


def _between(window: NDArray[Any], lowest: str, highest: str) -> NDArray[np.bool_]:
    return (window >= ord(lowest)) & (window <= ord(highest))
