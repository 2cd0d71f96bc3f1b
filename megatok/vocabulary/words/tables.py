"""A table of word counts as a Parquet file, and mixing several."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from megatok.errors import ConfigError, FileError, library_failure
from megatok.io.files import existing_path, output_path, parse_json, write_atomically
from megatok.vocabulary.words.counts import Sum, WordCounts, split_further
from megatok.vocabulary.words.splitting import Splitting

FORMAT = 1
_KEY = b"megatok"
_MOST_TEXT_BYTES = 1 << 62  # so that no sum of counts overflows
_FINEST_WEIGHT = 10**6
_REMEDY = "Give a Parquet file with the columns 'word' and 'count', as count-words writes it."


class Origin(msgspec.Struct, frozen=True):
    """How a table was counted. It is kept in the file's metadata."""

    format: int
    pattern: str | None
    """None for a tokenizer's rules that no pattern's name stands for."""
    special_tokens: list[str]
    """Those that were cut out of the text."""
    shard: tuple[int, int] | None
    dropped_bytes: int


@dataclass(frozen=True)
class WordTable:
    """Counted words, and how they were counted."""

    counted: WordCounts
    splitting: Splitting
    shard: tuple[int, int] | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """As Parquet, with the columns `word` and `count`, the commonest word first."""
        path = output_path(path)
        check_replaceable(path, self.shard)
        pattern, specials = self.splitting.pattern, list(self.splitting.markers)
        origin = Origin(FORMAT, pattern, specials, self.shard, self.counted.dropped_bytes)
        columns = {"word": self.counted.words, "count": self.counted.counts}
        table = pa.table(columns, metadata={_KEY: msgspec.json.encode(origin)})
        table = table.sort_by([("count", "descending"), ("word", "ascending")])
        with write_atomically(path) as file:
            pq.write_table(table, file, compression="zstd", use_dictionary=False)


def check_replaceable(path: Path, shard: tuple[int, int] | None) -> None:
    """Only a table of the same shard may be written over: not a corpus, nor another's work."""
    if not path.exists():
        return
    try:
        origin = _origin(path)
    except FileError:
        origin = None
    if origin is None:
        raise FileError(f"{path} exists, and is no table of word counts. Name another output.")
    if origin.shard != shard:
        held = "shard {}/{}".format(*origin.shard) if origin.shard else "a whole corpus"
        raise FileError(f"{path} holds the counts of {held}. Give each shard a file of its own.")


Tables = Sequence[str | os.PathLike[str] | tuple[Any, float]] | Mapping[Any, float]
"""Files of counts, or each with the weight that multiplies its counts."""


def weighted_files(tables: Tables) -> dict[Path, Fraction]:
    tables = [tables] if isinstance(tables, str | os.PathLike | WordTable) else tables
    weights: dict[Path, Fraction] = {}
    seen = set()
    for given in tables.items() if isinstance(tables, Mapping) else tables:
        name, weight = given if isinstance(given, tuple) else (given, 1)
        if not isinstance(name, str | os.PathLike):
            raise ConfigError(f"counts holds a {type(name).__name__}. Save it, and give its file.")
        if (path := existing_path(name)) is None or not path.is_file():
            raise FileError(f"{name} is no file. Give one that 'megatok count-words' wrote.")
        if not 1 / _FINEST_WEIGHT <= weight < math.inf:
            raise ConfigError(f"The weight of {name} is {weight}. Give at least 0.000001.")
        if path.resolve() in seen:
            raise ConfigError(f"--counts names {name} twice. Name it once, with a weight.")
        seen.add(path.resolve())
        weights[path] = Fraction(weight).limit_denominator(_FINEST_WEIGHT)
    return weights


def check_shards(paths: Sequence[Path]) -> None:
    """Several corpora may be cut into as many shards. Each number must then come equally often."""
    shards = {path: origin.shard for path in paths if (origin := _origin(path)) and origin.shard}
    times = Counter(shards.values())
    for path, (index, count) in shards.items():
        following = (index + 1) % count
        if times[following, count] < times[index, count]:
            raise ConfigError(
                f"{path} holds shard {index}/{count}, but a table of shard {following}/{count} is "
                "missing. Add it. To train on a sample, count that sample without --shard."
            )


def check_special_tokens(paths: Sequence[Path], tokens: Sequence[str]) -> None:
    """Merges would be spent on the parts of one that was counted as text."""
    for path in paths:
        origin = _origin(path)
        if origin and (missed := [each for each in tokens if each not in origin.special_tokens]):
            raise ConfigError(
                f"{path} was counted with {missed[0]!r:.60} as text. Count again, and give "
                "--add-special-tokens to count-words too."
            )


def common_pattern(paths: Sequence[Path], given: str | None) -> str | None:
    """The pattern by which all were counted. None if neither they nor the caller say."""
    pattern, source = given and Splitting.named(given).pattern, "--pattern is"
    for path in paths:
        if (origin := _origin(path)) is None:
            continue
        if origin.pattern is None:
            raise ConfigError(
                f"{path} was counted by a tokenizer's own rules, which no pattern follows. "
                "Count again with --pattern."
            )
        if pattern not in (None, origin.pattern):
            raise ConfigError(
                f"{path} was counted with the pattern {origin.pattern}, but {source} {pattern}. "
                "Use one pattern throughout."
            )
        pattern, source = origin.pattern, f"{path} with"
    return pattern


def mixed(weights: Mapping[Path, Fraction], splitting: Splitting, table_bytes: int) -> WordCounts:
    """The weighted sum of these tables, scaled so that every count stays a whole number."""
    scale = math.lcm(*(weight.denominator for weight in weights.values()))
    total, text_bytes = Sum(table_bytes), 0
    for path, weight in weights.items():
        table, factor = _read(path, splitting), int(weight * scale)
        text_bytes += max(table.text_bytes, 1) * factor
        if text_bytes >= _MOST_TEXT_BYTES:
            raise ConfigError(
                f"With its weight, {path} takes the counts past 64 bits. Give smaller weights, "
                "with fewer decimals."
            )
        total.add(WordCounts(table.words, table.counts * factor, table.dropped_bytes * factor))
    return total.total().within(table_bytes)


def _read(path: Path, splitting: Splitting) -> WordCounts:
    origin = _origin(path)
    with library_failure(FileError, f"{path} is no table of word counts", _REMEDY):
        table = pq.ParquetFile(path).read(["word", "count"])
        words = table["word"].cast(pa.large_string()).combine_chunks()
        counts = table["count"].cast(pa.int64()).fill_null(-1).to_numpy()
    if words.null_count or np.any(counts < 0):
        raise FileError(f"{path} has an empty cell or a negative count. Remove such rows.")
    if origin is None:  # another tool's words may not be this pattern's
        return split_further(_between_markers(WordCounts(words, counts), splitting), splitting)
    return WordCounts(words, counts, origin.dropped_bytes)


def _between_markers(counted: WordCounts, splitting: Splitting) -> WordCounts:
    runs = splitting.runs_of_marked(counted.texts())
    is_marked = np.zeros(len(counted), bool)
    is_marked[list(runs)] = True
    words = pa.array([run for each in runs.values() for run in each], pa.large_string())
    counts = counted.counts[is_marked].repeat([len(each) for each in runs.values()])
    return WordCounts.added([counted.selected(~is_marked), WordCounts(words, counts)])


def _origin(path: Path) -> Origin | None:
    with library_failure(FileError, f"{path} is no table of word counts", _REMEDY):
        stored = (pq.read_schema(path).metadata or {}).get(_KEY)
    return parse_json(stored, Origin, source=str(path), newest=FORMAT) if stored else None
