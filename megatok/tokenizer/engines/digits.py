"""The step that cuts a text around every digit, as SmolLM2 has it before GPT-2's splitting.

gigatoken lacks that step. Without the tokens that hold a digit and more, it gives the same ids
anyway, but for one place: of a run of spaces before a digit, it splits the last off. So texts are
cut there.
"""

import re

import numpy as np

from megatok.tokenizer.engines.texts import Texts

DIGITS = {"type": "Digits", "individual_digits": True}
CUT_BEFORE_DIGIT = r"[^!-\x7f][0-9]"
"""Matches in every string that `cut_before_digits` may cut."""
_DIGIT = re.compile("[0-9]")


def can_form(token: str) -> bool:
    return len(token) == 1 or not _DIGIT.search(token)


def cut_before_digits(texts: Texts) -> Texts:
    """The same bytes as more texts. A cut that was not needed does no harm."""
    content = np.frombuffer(texts.utf8, np.int8)  # signed, so that all beyond ASCII is below "!"
    places = np.flatnonzero((content[2:] - ord("0")).view(np.uint8) < 10)
    may_follow_spaces = np.maximum(content[places], content[places + 1]) <= ord(" ")
    return Texts(texts.utf8, np.sort(np.append(texts.offsets, places[may_follow_spaces] + 2)))
