"""The fields of a motion record: its codes, its captions and its participant."""

import math
import re
from typing import Any, NamedTuple

import msgspec

from megatok.data.reading.batches import Record
from megatok.errors import RecordError
from megatok.tokenizer.motion.codebook import in_frames

CODES_KEY = "motion_tokens"
TEXT_KEYS = ("word", "text_query", "caption", "captions", "text", "texts")

_TAGGED_WORD = re.compile(r"\S/[A-Z]+\b")  # such as walk/VERB


class Caption(NamedTuple):
    text: str
    seconds: tuple[float, float] | None = None
    """The start and end of the part that it describes. None is the whole motion."""


def timed_caption(line: str) -> Caption | None:
    """From HumanML3D's `caption#tagged words#start#end`. None if the line has another form."""
    try:
        text, tagged, *times = line.rsplit("#", 3)
        start, end = (0.0 if math.isnan(time) else time for time in map(float, times))
    except ValueError:
        return None
    if tagged and not _TAGGED_WORD.search(tagged):  # ordinary text, such as "Press #1 #2 #3"
        return None
    if not (0 <= start < math.inf and 0 <= end < math.inf):
        return None
    return Caption(text.strip(), None if start == end == 0 else (start, end))


def captions_of(record: Record) -> list[Caption]:
    """Those of the first of `TEXT_KEYS` that holds any."""
    for key in TEXT_KEYS:
        value = record.get(key)
        if not isinstance(value, list):
            value = [value]
        elif not all(text is None or type(text) in (str, int) for text in value):
            raise RecordError(f"{key} is {value!r:.60}. Give a list of texts.")
        if found := [caption for text in value for caption in _captions_in(text)]:
            return found
    raise RecordError(
        "The record has no text in word or text_query, and none in caption, captions, text or "
        "texts. Add one, or use --motion-tasks denoise."
    )


def _captions_in(text: Any) -> list[Caption]:
    if type(text) is int:  # numbers are signed too
        return [Caption(str(text))]
    if not isinstance(text, str):
        return []
    # Tables made from HumanML3D hold a clip's whole text file in one cell.
    timed = [timed_caption(line) for line in text.splitlines() if line.strip()]
    return [Caption(text)] if None in timed else list(filter(None, timed))


def given_codes(record: Record) -> list[Any]:
    """The record's codes as lists of integers, nested as it nests them."""
    value = record.get(CODES_KEY)
    try:
        if isinstance(value, str) and value.lstrip().startswith("["):  # a list in a CSV cell
            value = msgspec.json.decode(value)
        elif isinstance(value, str):
            value = [int(word) for word in value.split()]
        elif type(value) is int:  # a table's reader makes a number of a one-code string
            value = [value]
        codes: list[Any] = msgspec.convert(value, list[int | list[int | list[int]]])
    except (ValueError, RecursionError):
        codes = []
    if not codes or codes == [[]]:
        hint = " If the input lists clips, give --motion-codes." if value is None else ""
        raise RecordError(
            f"{CODES_KEY} is {record.get(CODES_KEY)!r:.60}. Give integer codes, as a list or as "
            f"one string with spaces between.{hint}"
        )
    return codes


def frames_of(record: Record, levels: int) -> list[Any]:
    """An item for each frame. Whether it fits the codebook is left to the codebook."""
    codes = given_codes(record)
    if len(codes) == 1 and isinstance(only := codes[0], list):
        is_batch_of_one = levels == 1 or isinstance(only[0], list)  # (1, T) or (1, T, levels)
        codes = only if is_batch_of_one else codes
    if isinstance(codes[0], list):
        return codes
    if len(codes) % levels:
        raise RecordError(
            f"{CODES_KEY} holds {len(codes)} codes, which are no whole frames of {levels} "
            "levels. Give each frame's codes in turn, or check motion_levels."
        )
    return in_frames(codes, levels)


def participant_of(record: Record) -> str | None:
    participant = record.get("participant_id")
    if participant in (None, ""):
        return None
    # pandas saves a column of integers as floats once one of them is missing.
    is_whole = isinstance(participant, float) and participant.is_integer()
    return str(int(participant) if is_whole else participant)
