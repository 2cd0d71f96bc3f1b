"""Texts that Arrow hands over as bytes are those that the careful readers give, one by one."""

import json
import random

import pyarrow
import pytest
import xxhash

from megatok.data.reading import json_records
from megatok.data.reading.fields import kept_fields
from megatok.data.reading.listing import find_inputs
from megatok.data.reading.options import Reading
from megatok.data.reading.reader import read_batches, shares_of
from megatok.data.reading.selection import hold_out_texts
from megatok.data.reading.text_columns import texts_of
from tests.corpora import write
from tests.inputs import arrow, parquet

TEXTS = ["", "plain", "“curly” é", "строка\n", "猫🦊", 'a "}\n{" b\\', "\0\u2028"]
ODD_LINES = [
    b"",
    b"  ",
    b"{}",
    b"[]",
    b"null",
    b'{"text": null}',
    b'{"text": 7}',
    b'{"text": ["a", "b"], "n": 1}',
    b'{"text": "a", "text": "b", "n": 1}',
    b'{"text": "a", "n": 1}{"text": "b", "n": 1}',
    b'{"text": "a", "n": 1} {"text": "b", "n": 1}\n',
    b'{"n": 1,\n"text": "a"}',
    b'{"text": "a", "n": 1}{"text": "b", "m": {}\n}',
    b'{"text": "a"}\r{"text": "b"}',
    b'{"text": "cut}',
    b'{"text": "\xff", "n": 1}',
    b'{"text": "\xed\xa0\x80", "n": 1}',
    b'{"text": "\\ud800", "n": 1}',
    b'{"text": "\\udc00", "n": 1}',
    b'{"text": "a", "n": NaN}',
    b'{"text": "a", "n": 1, "other": Inf}',
    b'{"text": "a", "n": 1, "other": tru}',
    b'{"text": "a", "n": 1, "other": "\xff"}',
    b'{"text": "a", "n": 1, "other": ' + b"[" * 5000 + b"]" * 5000 + b"}",
    b'{"text": "a", "n": ' + b"9" * 5000 + b"}",
    b'{"text": "a", "n": "many"}',
    b'{"body": "a", "n": 2.0}',
    b'{"body": "a", "text": "b", "n": 2}',
    b'\xef\xbb\xbf{"text": "a", "n": 1}',
]


def read(inputs, **options):
    reading = Reading.of(**options)
    return list(read_batches(shares_of(find_inputs(inputs)), reading))


def outcome(batches, options):
    """All that a run takes from them."""
    found, keys = [], options.get("json_keys", ["text"])
    for batch in batches:
        for side in (hold_out_texts(batch, 0.3, keys[0]), batch):
            found += [column.values() for column in texts_of(side, keys)]
            found += [side.origins()[1].tolist(), list(map(str, side.bad_records()))]
            found += [repr(kept_fields(side, options.get("keep_fields", ()))), side.notes]
            found += [side.filtered]
    return found


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"where": "n>0", "keep_fields": ["n", "id"]},
        {"rename": {"body": "text", "n": "m"}, "where": "m>0"},
        {"json_keys": ["text", "id"]},
        {"max_document_bytes": 4000},
    ],
)
def test_arrows_parser_changes_no_text_error_count_or_source(
    options, ending, tmp_path, monkeypatch
):
    draw, corpus = random.Random(0), []

    def good_line():
        record = {"text": draw.choice(TEXTS), "n": draw.choice([0, 1, 2, 2.0]), "id": "007"}
        return json.dumps(record, ensure_ascii=draw.random() < 0.5).encode()

    for number, odd in enumerate([good_line(), *ODD_LINES]):
        lines = [good_line() for _ in range(12)]
        lines.insert(draw.randint(1, 12), odd)
        content = ending.join(lines) + draw.choice([ending, b""])
        corpus.append(write(tmp_path / f"{number}.jsonl", content))

    for batch_bytes in (200, 1 << 20):
        monkeypatch.setattr(json_records, "_FEWEST_BYTES_FOR_ARROW", 1 << 30)
        careful = read(corpus, batch_bytes=batch_bytes, **options)
        monkeypatch.setattr(json_records, "_FEWEST_BYTES_FOR_ARROW", 0)
        monkeypatch.setattr(json_records, "_MOST_BYTES_TO_JOIN", 900)  # two files, at times
        fast = read(corpus, batch_bytes=batch_bytes, **options)
        assert not any(batch.texts_apart for batch in careful)
        if int(pyarrow.__version__.partition(".")[0]) >= 27:
            assert any(batch.texts_apart for batch in fast)
        assert outcome(fast, options) == outcome(careful, options)


@pytest.mark.parametrize("kind", ["string", "large_string", "string_view"])
@pytest.mark.parametrize("container", [parquet, arrow])
def test_a_tables_texts_go_through_selection_as_bytes(container, kind, tmp_path):
    values = [f"{text}{number % 7 or ''}" for number in range(40) for text in TEXTS]
    columns = {"body": pyarrow.array(values, kind), "n": [n % 3 for n in range(len(values))]}
    corpus = write(tmp_path / "in", container(columns))
    (batch,) = read(corpus, rename={"body": "text"}, where="n>0")
    assert batch.texts_apart

    held = hold_out_texts(batch, 0.25, "text")
    kept = [value for n, value in enumerate(values) if n % 3]
    is_held = {value: xxhash.xxh3_64_intdigest(value.encode()) < 2**62 for value in kept}
    assert texts_of(held, ["text"])[0].values() == [each for each in kept if is_held[each]]
    assert texts_of(batch, ["text"])[0].values() == [each for each in kept if not is_held[each]]


def test_a_character_that_two_rows_share_reaches_no_engine(tmp_path):
    halves = pyarrow.array([b"good", b"\xc3", b"\xa9"]).view(pyarrow.string())
    (batch,) = read(write(tmp_path / "in", parquet({"text": halves})))
    assert texts_of(batch, ["text"])[0].values() == ["good"]
    assert [bad.number for bad in batch.bad_records()] == [2, 3]


def test_a_list_of_one_text_is_held_out_as_a_list(tmp_path):
    values = [[f"text {n}"] if n % 2 else f"text {n}" for n in range(100)]
    lines = "".join(json.dumps({"text": value}) + "\n" for value in values)
    (batch,) = read(write(tmp_path / "in", lines))
    spelled = [value if isinstance(value, str) else json.dumps(value) for value in values]
    assert texts_of(hold_out_texts(batch, 0.5, "text"), ["text"])[0].values() == [
        value
        for value, content in zip(values, spelled, strict=True)
        if xxhash.xxh3_64_intdigest(content.encode()) < 2**63
    ]
