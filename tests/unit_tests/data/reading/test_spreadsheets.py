"""CSV and TSV, as spreadsheets and scripts save them."""

import codecs
import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatok.errors import FileError
from tests.corpora import write
from tests.inputs import batches, records, texts

CELLS = ["a, b; c", 'two\nlines, "quoted"', "007", "1e5", "NA", "=1+1", " Мир\t", "", "text"]


def sheet(rows, **options):
    file = io.StringIO()
    csv.writer(file, **options).writerows(rows)
    return file.getvalue()


ROWS = [("id", "text"), *enumerate(CELLS)]
CLEAN = sheet(ROWS)
FORMS = {
    "clean.csv": CLEAN,
    "BOM.CSV": codecs.BOM_UTF8 + CLEAN.encode(),
    "semicolons.csv": sheet(ROWS, delimiter=";"),
    "typed.csv": "id, text\n"
    + "".join(f"{n}, {sheet([[cell]], quoting=csv.QUOTE_ALL)}" for n, cell in ROWS[1:]),
    "hint.csv": "sep=;\r\n" + sheet(ROWS, delimiter=";"),
    "all-quoted.csv": sheet(ROWS, quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "tabs.tsv": sheet(ROWS, delimiter="\t"),
    "utf-16-tabs.csv": sheet(ROWS, delimiter="\t").encode("utf-16"),
    "title.csv": sheet([("Export of 2024; final", ""), ("", ""), *ROWS]),
    "title-like-a-header.csv": sheet([("Text",), *ROWS]),
    "empty-rows.csv": sheet([row for each in ROWS for row in (each, ("", ""), (), ["  "])]),
    "empty-columns.csv": sheet([("", *row, "", "") for row in ROWS]),
    "header-case.csv": sheet([("ID", " Text "), *ROWS[1:]]),
    "joined.csv": sheet(ROWS[:4]) + "\ufeff" + sheet([ROWS[0], *ROWS[4:]]),
    "joined-in-capitals.csv": sheet([*ROWS[:4], ("ID", "Text"), *ROWS[4:]]),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_cells_as_text(name, tmp_path, caplog):
    corpus = write(tmp_path / name, FORMS[name])
    assert texts(corpus, batch_bytes=20) == CELLS
    assert records(corpus, json_keys=()) == [{"id": str(n), "text": text} for n, text in ROWS[1:]]
    assert ("above the header" in caplog.text) == name.startswith("title")


def test_a_typed_file_may_leave_out_the_space_before_a_quote(tmp_path):
    corpus = write(tmp_path / "typed.csv", 'id, text, score\n1,"a, b", 0.5\n2, c, 1\n')
    assert texts(corpus) == ["a, b", "c"]


@given(
    cells=st.lists(st.text("a,;|\t\"'\r\n é\\", min_size=1), max_size=8),
    separator=st.sampled_from(",;\t|"),
    header=st.sampled_from([["text"], ["text", "b;c"], ["a", "b", "text"]]),
)
def test_what_a_csv_writer_wrote_is_read_back(cells, separator, header, tmp_path):
    rows = [header, *([cell] * len(header) for cell in cells)]
    assert texts(write(tmp_path / "in.csv", sheet(rows, delimiter=separator))) == cells


def test_rows_are_numbered_as_a_spreadsheet_shows_them(tmp_path):
    content = b'id,text\n1,"a\nb"\n\n2,not, quoted\n3\n4,caf\xe9\n5,' + b"x" * 99 + b"\n6,c\n"
    (batch,) = batches(write(tmp_path / "in.csv", content), max_document_bytes=50)
    assert (batch.origins()[1].tolist(), batch.extents[0].unit) == ([2, 8], "row")
    causes = {4: "it has 3 cell(s)", 5: "it has 1 cell(s)", 6: "--encoding cp1252", 7: "over 50"}
    assert [causes[bad.number] in bad.cause for bad in batch.bad_records()] == [True] * 4


@pytest.mark.parametrize("rows", ['1\t"Yes," she said\n', '1\t"open\n2\tb\n'])
def test_quotes_that_do_not_quote_stop_the_run_or_are_text(rows, tmp_path):
    corpus = write(tmp_path / "in.tsv", "id\ttext\n" + rows)
    with pytest.raises(FileError, match=r"row 2: .*--input-format tsv-unquoted"):
        texts(corpus, on_bad_record="skip")
    expected = [row.split("\t")[1] for row in rows.splitlines()]
    assert texts(corpus, input_format="tsv-unquoted") == expected


def test_a_long_cell_is_read_whole(tmp_path):
    assert texts(write(tmp_path / "in.csv", sheet([["text"], ["é\n" * 99_999]]))) == [
        "é\n" * 99_999
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1,one\n2,two\n", r"no header .* \['1', 'one'\]"),
        ("id,body\n1,a\n3,text\n4,b\n", r"no header .* \['id', 'body'\]"),
        ("id;body\n1;a\n2;b,text\n3;c,d\n", r"no header .* \['id', 'body'\]"),
        ("body\na\ntext\nb\n", r"no header .* \['body'\]"),
        ("body\na\nplain; text\n", r"no header .* \['body'\]"),
        ("text\nplain; text\nmore; words\n", r"may be \['text'\] or"),
        ("text,text\na,b\n", "2 columns named"),
        pytest.param("\n" * 70_000 + "text\na\n", "no header", id="too-far-down"),
    ],
)
def test_a_header_that_does_not_tell_the_column_is_an_error(content, cause, tmp_path):
    with pytest.raises(FileError, match=cause):
        texts(write(tmp_path / "in.csv", content))


@pytest.mark.parametrize(
    "rows",
    [
        ["first", "plain; text", "more; words", "last"],
        ["first", "a,text", "b,c"],
        ["plain; text", "more; words", "last"],
        ["plain; text"],
    ],
)
def test_no_row_of_a_single_column_becomes_its_header(rows, tmp_path):
    assert texts(write(tmp_path / "in.csv", "\n".join(["text", *rows]))) == rows


def test_the_header_that_pandas_writes_may_repeat(tmp_path):
    assert texts(write(tmp_path / "in.csv", ",text\n0,a\n" * 2)) == ["a", "a"]


@pytest.mark.parametrize("second", ["text,id", "\ufeffText,ID", "url,id,text"])
def test_joined_files_with_other_columns_are_an_error(second, tmp_path):
    corpus = write(tmp_path / "in.csv", f"id,text\n1,a\ntext,b\n{second}\nc,2\n")
    with pytest.raises(FileError, match="row 4 is a second header"):
        texts(corpus, on_bad_record="skip")


@pytest.mark.parametrize("row", ["{}", "1\t{}", "1\t{}\t2"])
def test_rows_that_a_quote_would_swallow_are_an_error(row, tmp_path):
    cells = ['"Open quote', "plain", 'a pipe of 5"']
    corpus = write(tmp_path / "in.tsv", "\n".join(map(row.format, ["text", *cells])))
    with pytest.raises(FileError, match="row 2 has a quote that runs over 3 lines"):
        texts(corpus, on_bad_record="skip")
    assert texts(corpus, input_format="tsv-unquoted") == cells
    assert texts(corpus, input_format="csv") == ["\n".join(map(row.format, cells)).split('"')[1]]
