"""What the names in a folder or an archive say about its files."""

import re
from collections.abc import Callable
from pathlib import PurePath

from megatok.errors import FileError

COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2")
_FORMATS = {
    **dict.fromkeys(["json", "jsonl", "ndjson"], "jsonl"),
    **dict.fromkeys(["txt", "text", "md", "rst"], "text"),
    **dict.fromkeys(["arrow", "feather"], "arrow"),
    **dict.fromkeys(["tar", "tgz", "txz", "tbz2", "tzst"], "tar"),
    **{name: name for name in ("parquet", "csv", "tsv")},
}
_SPARK_MARKERS = ("_SUCCESS", "_metadata", "_common_metadata")
_ABOUT_THE_DATA = re.compile(
    r"""( (?i: (readme|licen[cs]e) ([-_][a-z-]{2,6} | \.[a-z]{2}(?=\.))? )
          | COPYING | NOTICE | CITATION | CHANGELOG ) (?i: \.(md|txt|rst|cff|html|pdf) )?
        | (?i: (md5|sha\d+|check)sums? (\.txt)? | dataset_(infos?|dict)\.json )""",
    re.VERBOSE,
)
# Checksums, pictures, sound, arrays, and the labels of WebDataset.
_NO_CORPUS = re.compile(
    r"\.(md5|sha\d+|crc|png|jpe?g|gif|webp|svg|wav|flac|mp[34]|np[yz]|cls)\Z", re.IGNORECASE
)
_SPLIT = re.compile(
    r"(?<![a-z])(train|training|test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE
)


def without_compression(path: str) -> str:
    return path.rpartition(".")[0] if path.lower().endswith(COMPRESSED_SUFFIXES) else path


def stem_and_format(path: str) -> tuple[str, str | None]:
    """What its suffix says that a file holds, under that of its compression, and the rest."""
    path = without_compression(path)
    stem, dot, suffix = path.rpartition(".")
    named = _FORMATS.get(suffix.lower()) if dot else None
    return (stem, named) if named else (path, None)


def is_marker(path: str) -> bool:
    """A hidden file, or one by which Spark says that a job has ended."""
    *folders, name = path.split("/")
    is_hidden = any(each.startswith(".") and each not in (".", "..") for each in (*folders, name))
    return is_hidden or name in _SPARK_MARKERS


def is_accessory(path: str) -> bool:
    """A README or the like, what cannot be a corpus, or what an unfinished Spark job left."""
    *folders, name = path.split("/")
    return bool(
        "_temporary" in folders or _ABOUT_THE_DATA.fullmatch(name) or _NO_CORPUS.search(name)
    )


class Splits:
    """Splits are named alike up to that word, unlike two books that have one in their titles."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, bool], tuple[str, str]] = {}

    def clash(self, path: str) -> list[tuple[str, str]]:
        """If an earlier path is of the other side, both, each with a glob that takes its split."""
        for found in _SPLIT.finditer(path):
            before, trains = path[: found.start()], found[0].lower().startswith("train")
            own = self._seen[before, trains] = (path, f"**/{before.rpartition('/')[2]}{found[0]}*")
            if other := self._seen.get((before, not trains)):
                return [other, own]
        return []


class OneCorpus:
    """Refuses files that are unlikely to be meant as one corpus, with the globs that take them."""

    def __init__(self, place: str, input_format: str, glob_in: Callable[[str], str]) -> None:
        self._place, self._glob_in = place, glob_in
        self._named_kind = None if input_format == "auto" else _kind(input_format)
        self._first: tuple[str, str] | None = None
        self._splits = Splits()

    def add(self, path: str) -> None:
        named = stem_and_format(path)[1]
        kind = _kind(named or ("jsonl" if path.lower().endswith(COMPRESSED_SUFFIXES) else None))
        if kind == self._named_kind:
            kind = "records"
        self._first = self._first or (kind, path)
        if kind != self._first[0]:
            raise self.refusal("different kinds of files", self._first[1], path)
        if clash := self._splits.clash(path):
            paths, globs = zip(*clash, strict=True)
            raise self.refusal("several splits", *paths, globs=globs)

    def refusal(self, what: str, *paths: str, globs: tuple[str, ...] = ()) -> FileError:
        first, second = map(self._glob_in, globs or map(_glob_of_its_like, paths))
        return FileError(
            f"{self._place} seems to hold {what}, such as {paths[0]!r} and {paths[1]!r}. Name "
            f"those that you mean with a glob: {first!r}, {second!r}, or both."
        )


def _kind(input_format: str | None) -> str:
    if input_format in ("csv", "tsv", "tsv-unquoted"):
        return "spreadsheet"
    return {"text": "text", None: "unknown"}.get(input_format, "records")


def _glob_of_its_like(path: str) -> str:
    name = path.rpartition("/")[2]
    stem, named = stem_and_format(name)
    suffixes = name.removeprefix(stem) if named else PurePath(name).suffix
    return f"**/*{suffixes}" if suffixes else f"**/{re.split('[0-9]', name)[0]}*"
