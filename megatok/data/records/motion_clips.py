"""Motion data in HumanML3D's layout: lists of clips, and a text and an array file for each clip."""

import io
import logging
import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from megatok.data.reading import streams
from megatok.data.reading.batches import not_utf8
from megatok.data.reading.input_files import InputFile, bundle
from megatok.data.reading.listing import Inputs, find_inputs
from megatok.data.reading.options import Reading
from megatok.data.records.motion_records import CODES_KEY, timed_caption
from megatok.errors import ConfigError, FileError, RecordError, first_line

logger = logging.getLogger("megatok")

Entry = dict[str, Any] | RecordError | None
"""What a line of a file gives: a record, a bad record, or nothing."""

_GIVE_A_LIST = "With --motion-codes, give as input a list of clips, such as HumanML3D/train.txt."


def clip_inputs(
    given: Inputs, reading: Reading, *, codes: str, texts: str | None
) -> list[InputFile]:
    """An input for each clip in the lists. The texts are by default in `texts` beside each list."""
    arrays, lists = _Folder(codes, ".npy"), _files(given)
    found: list[InputFile] = []
    for clip_list in lists:
        if clip_list.size is None:
            raise ConfigError(f"{clip_list} is a pipe. {_GIVE_A_LIST}")
        beside = posixpath.join(posixpath.dirname(clip_list.location), "texts")
        found += _inputs_of(clip_list, _Folder(texts or beside, ".txt"), arrays, reading)
    if repeats := [name for name, count in Counter(map(str, found)).items() if count > 1]:
        raise FileError(
            f"{len(repeats):,} file(s), such as {repeats[0]!r}, belong to several of the lists. "
            "Give lists that do not overlap, such as train.txt and val.txt without train_val.txt."
        )
    return found


def _files(given: Inputs) -> list[InputFile]:
    try:
        return find_inputs(given)
    except FileError as error:
        raise FileError(f"{error} {_GIVE_A_LIST}") from error


class _Folder:
    """The files of one kind below a folder, listed once."""

    def __init__(self, location: str, suffix: str) -> None:
        self._location, self._suffix = location.rstrip("/"), suffix
        self._by_name: defaultdict[str, list[InputFile]] = defaultdict(list)
        for file in _files(f"{self._location}/**/*{suffix}"):
            self._by_name[posixpath.basename(file.location)].append(file)

    def file(self, clip: str) -> InputFile | None:
        """A clip's name may have folders in it. The file that lies highest is the one meant."""
        ending = f"/{clip}{self._suffix}"
        named = self._by_name.get(posixpath.basename(ending), [])
        fitting = (file for file in named if file.location.endswith(ending))
        return min(fitting, key=lambda file: file.location.count("/"), default=None)

    def __str__(self) -> str:
        return f"{self._suffix} file in {InputFile(self._location, None)}"


def _inputs_of(
    clip_list: InputFile, texts: _Folder, arrays: _Folder, reading: Reading
) -> list[InputFile]:
    lines = _lines(clip_list.read(reading.max_document_bytes), reading.encoding, str(clip_list))
    clips: dict[str, InputFile] = {}
    lacks: dict[int, str] = {}  # by line
    for number, line in enumerate(lines):
        if not (clip := line.decode(errors="replace").strip()):
            continue
        text, array = texts.file(clip), arrays.file(clip)
        if text is None or array is None:
            lacks[number] = f"The clip {clip!r:.60} has no {arrays if text else texts}."
        elif clip in clips:
            logger.warning("%s lists the clip %r twice. It is read once.", clip_list, clip)
        else:
            parse = partial(_clip_entries, clip, str(text), str(array), reading.encoding)
            clips[clip] = bundle([text, array], parse)
    if not clips:
        cause = next(iter(lacks.values()), "It is empty.")
        raise FileError(f"{clip_list} names no clip that is there. {cause} {_GIVE_A_LIST}")
    # The list is an input too, so that a clip without files is a bad record like any other.
    return [bundle([clip_list], partial(_list_entries, lacks)), *clips.values()]


def _list_entries(lacks: Mapping[int, str], _: bytes) -> list[Entry]:
    entries: list[Entry] = [None] * (max(lacks, default=-1) + 1)
    for number, cause in lacks.items():
        entries[number] = RecordError(f"{cause} In all, {len(lacks):,} of the list lack a file.")
    return entries


def _clip_entries(
    clip: str, text_name: str, array_name: str, encoding: str | None, text: bytes, array: bytes
) -> list[Entry]:
    """The clip's record stands for its first good line, and holds the captions of all."""
    try:
        codes = _codes_in(array, array_name)
    except RecordError as error:
        return [error]
    captions: list[str] = []
    entries: list[Entry] = []
    for line in _lines(text, encoding, text_name):
        try:
            caption = _caption_in(line)
        except RecordError as error:
            entries.append(error)
            continue
        is_first = bool(caption) and not captions
        entries.append({"clip": clip, CODES_KEY: codes, "captions": captions} if is_first else None)
        if caption:
            captions.append(caption)
    return entries if any(entries) else [RecordError("The clip has no caption. Add one.")]


def _caption_in(line: bytes) -> str:
    try:
        caption = line.decode().strip()
    except UnicodeDecodeError as error:
        raise RecordError(not_utf8(error)) from None
    if "#" in caption and not ((timed := timed_caption(caption)) and timed.text):
        raise RecordError(
            f"The line is {caption!r:.80}. Give a caption without #, or caption#words#start#end, "
            "with words such as walk/VERB, and times in seconds such as 1.5."
        )
    return caption


def _codes_in(content: bytes, name: str) -> Any:
    read_array: Any = np.lib.format.read_array  # np.load would also open archives
    try:
        array = read_array(io.BytesIO(content), allow_pickle=False)
    except Exception as error:  # the header is parsed as Python, and may claim any size
        raise RecordError(
            f"{name} is no array of numbers: {first_line(error)} Save it with np.save, without "
            "Python objects."
        ) from None
    if array.dtype.kind not in "iu":
        raise RecordError(
            f"{name} holds {array.dtype} of shape {array.shape}, which are no codes. Give "
            "--motion-codes the folder of integers that the VQ-VAE wrote."
        )
    return array.tolist() if array.size else []


def _lines(content: bytes, encoding: str | None, name: str) -> list[bytes]:
    encoding = streams.encoding_of(content, encoding, name)
    return b"".join(streams.as_utf8(iter([content]), encoding, name)).splitlines()
