"""Text files that hold many documents."""

import gzip
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatok.data import IndexedReader, preprocess
from megatok.data.reading import streams
from megatok.data.run.counting import count_ids
from megatok.errors import ConfigError, RecordError
from megatok.tools.cli import main
from tests.corpora import byte_texts, jsonl, sentences, write
from tests.inputs import batches, texts
from tests.vocabularies import tokenizer

END = "<|endoftext|>"
TEXTS = [*sentences(40), "  indented,\n\nwith paragraphs "]
AS_TINYSTORIES = "".join(f"\n{text}\n{END}\n" for text in TEXTS)
FORMS = {
    "stories.txt": AS_TINYSTORIES,
    "spaces-round.txt": AS_TINYSTORIES.replace(END, f" {END}\t"),
    "between.txt": END.join(TEXTS),
    "before.txt": "".join(END + text for text in TEXTS),
    "doubled.txt": f"{END} \n{END}".join(TEXTS),
    "windows.txt": AS_TINYSTORIES.replace("\n", "\r\n").encode("utf-16"),
    "old-mac.txt": AS_TINYSTORIES.replace("\n", "\r"),
    "wiki.raw": AS_TINYSTORIES,
    "packed.gz": gzip.compress(AS_TINYSTORIES.encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_documents(name, tmp_path):
    corpus = write(tmp_path / name, FORMS[name])
    assert texts(corpus, separator=END, part_bytes=999, batch_bytes=300) == TEXTS


@settings(max_examples=150)
@given(
    text=st.text("ab\n", max_size=40),
    separator=st.text("ab\n", min_size=1, max_size=3),
    line_end=st.sampled_from(["\n", "\r\n"]),
    chunk_bytes=st.integers(1, 9),
    limit=st.integers(1, 12),
)
def test_it_cuts_as_split_does(text, separator, line_end, chunk_bytes, limit, tmp_path):
    corpus = write(tmp_path / "in.txt", f"ab\n{text}".replace("\n", line_end))
    pieces = [each for each in f"ab\n{text}".split(separator) if each.strip() or len(each) > limit]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "CHUNK_BYTES", chunk_bytes)
        patch.setattr(streams, "HEAD_BYTES", 4)
        options = {"separator": separator, "max_document_bytes": limit, "on_bad_record": "skip"}
        found, bad = texts_and_bad(corpus, **options)
    assert found == [each.strip("\n") for each in pieces if len(each) <= limit]
    assert bad == [number for number, each in enumerate(pieces, 1) if len(each) > limit]


def texts_and_bad(corpus, **options):
    read = list(batches(corpus, json_keys=(), **options))
    found = [record["text"] for batch in read for record in batch.records]
    return found, [bad.number for batch in read for bad in batch.bad_records()]


def test_the_command_reads_escapes_and_numbers_the_documents(tmp_path):
    corpus = write(tmp_path / "in.txt", "one\r\nstill one\r\n\r\n\r\ntwo\r\n")
    flags = ["--output-dir", f"{tmp_path}/out", "--tokenizer-type", "ByteLevelTokenizer"]
    assert main(["preprocess", "--input", str(corpus), "--separator", r"\n\n", *flags]) == 0
    assert byte_texts(tmp_path / "out") == ["one\nstill one", "two"]
    assert str(IndexedReader(tmp_path / "out").source(1)) == f"{corpus}, record 2"
    assert main(["preprocess", "--input", str(corpus), "--separator", r"\n", *flags]) == 1


def test_a_separator_that_no_file_holds_is_an_error(tmp_path):
    inputs = [write(tmp_path / "a.txt", "a"), write(tmp_path / "b.jsonl", jsonl([f"b{END}"]))]
    options = {"tokenizer": tokenizer("bytes"), "separator": END, "workers": 1}
    with pytest.raises(ConfigError, match="no text file holds it"):
        preprocess(inputs, tmp_path / "out", **options)
    with pytest.raises(ConfigError, match="no text file holds it"):
        count_ids(inputs, **options)
    inputs.append(write(tmp_path / "c.txt", f"c{END}"))
    (prefix,) = preprocess(inputs, tmp_path / "out", **options).prefixes
    assert byte_texts(prefix) == ["a", f"b{END}", "c"]


def test_a_document_that_is_too_long_is_never_held(tmp_path):
    long = "x" * (40 * streams.CHUNK_BYTES)
    corpus = write(tmp_path / "in.txt", END.join(["a", long, "b"]))
    options = {"separator": END, "max_document_bytes": 1000}
    with pytest.raises(RecordError, match="record 2: the record is over"):
        texts(corpus, **options)
    tracemalloc.start()
    try:
        assert texts_and_bad(corpus, on_bad_record="skip", **options) == (["a", "b"], [2])
        assert tracemalloc.get_traced_memory()[1] < len(long) / 2
    finally:
        tracemalloc.stop()
