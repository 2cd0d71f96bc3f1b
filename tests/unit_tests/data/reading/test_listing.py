"""Which files the inputs stand for. None that may be data is passed over in silence."""

import argparse
import glob
import os

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from megatok.data.reading.listing import find_inputs
from megatok.errors import ConfigError, FileError
from megatok.io import remote
from megatok.tools.flags.corpus import add_corpus_args, corpus_inputs, corpus_options
from tests.corpora import jsonl, write
from tests.inputs import texts

TREE = ["a.jsonl", "b.json", ".h.jsonl", "x/c.jsonl", "x/y/d.jsonl", "x-z/e.jsonl", ".git/f.jsonl"]


def names(folder, files, pattern="", **options):
    for name in files:
        write(folder / name, jsonl([name]))
    found = find_inputs(folder / pattern, **options)
    return [file.location.removeprefix(f"{folder}/") for file in found]


@pytest.mark.parametrize(
    "pattern",
    [
        "*.jsonl",
        "*/*.jsonl",
        "**/*.jsonl",
        "x/**/?.jsonl",
        "[ab].*",
        "*/y/d.jsonl",
        ".h*",
        "**/y/*",
    ],
)
def test_a_glob_matches_what_pythons_does_on_a_disk_and_in_a_store(pattern, tmp_path):
    found = names(tmp_path, TREE, pattern)
    assert found == sorted(glob.glob(pattern, root_dir=tmp_path, recursive=True))  # noqa: PTH207
    assert texts(f"file://{tmp_path}/{pattern}") == found
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"/{tmp_path.name}", recursive=True)
    assert texts(f"memory://{tmp_path.name}/{pattern}") == found


@pytest.mark.parametrize(
    "name", ["{}", "{}/*/*.jsonl", "{}/**/*.jsonl", "file://{}", "{}/*/c.jsonl"]
)
def test_a_folder_that_cannot_be_listed_is_an_error(name, tmp_path, monkeypatch):
    def refusing(call):  # permissions would not stop a test that runs as root
        def refuse(path, **options):
            if str(path).startswith(f"{tmp_path}/x-z/") or (call, str(path)) == locked:
                raise PermissionError(13, "Permission denied", str(path))
            return call(path, **options)

        return refuse

    names(tmp_path, TREE)
    locked = (os.scandir, f"{tmp_path}/x-z")
    with monkeypatch.context() as patch, pytest.raises(FileError, match=r"Permission denied.*x-z"):
        patch.setattr(os, "scandir", refusing(os.scandir))
        patch.setattr(os, "lstat", refusing(os.lstat))
        find_inputs(name.format(tmp_path))


def test_a_store_that_hides_which_keys_are_absent_is_listed(monkeypatch):
    def info(system, path, **options):
        if path not in system.store:
            raise PermissionError("Forbidden")
        return usual_info(system, path, **options)

    files = {
        "/partial/a/1.jsonl": jsonl(["a"]).encode(),
        "/partial/b/2.jsonl": jsonl(["b"]).encode(),
    }
    fsspec.filesystem("memory").pipe(files)
    usual_info = MemoryFileSystem.info
    monkeypatch.setattr(MemoryFileSystem, "info", info)
    assert texts("memory://partial") == ["a", "b"]
    assert texts("memory://partial/*/2.jsonl") == ["b"]


def test_an_empty_name_is_not_the_current_folder():
    with pytest.raises(ConfigError, match="No input"):
        find_inputs("")


def test_a_link_that_leads_nowhere_is_an_error(tmp_path):
    (tmp_path / "unmounted").symlink_to(tmp_path / "gone")
    with pytest.raises(FileError, match="unmounted"):
        names(tmp_path, TREE, "*/*.jsonl")


class Flaky(MemoryFileSystem):
    protocol, store, pseudo_dirs, cachable = "flaky", {}, [""], False
    find, resets = fsspec.AbstractFileSystem.find, 0

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def ls(self, path, **options):
        if path == "/data/b" and Flaky.resets:
            Flaky.resets -= 1
            raise ConnectionResetError(f"reset while listing {path}")
        return super().ls(path, **options)


@pytest.mark.parametrize("pattern", ["", "/*/*.jsonl", "/**/*.jsonl"])
def test_a_listing_that_is_reset_is_retried_and_then_an_error(pattern, monkeypatch):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    Flaky.resets = 2
    Flaky().pipe({f"/data/{name}/1.jsonl": jsonl([name]).encode() for name in "ab"})
    assert texts(f"flaky://data{pattern}") == ["a", "b"]
    Flaky.resets = remote.ATTEMPTS
    with pytest.raises(FileError, match="reset while listing /data/b"):
        find_inputs(f"flaky://data{pattern}")


@pytest.mark.parametrize(
    ("taken", "left_out"),
    [
        (["data/1.jsonl"], ["README_zh.md", "README.de.md", "sha256sums.txt", "1.jsonl.md5"]),
        (["1.jsonl"], ["_temporary/0/2.jsonl", "dataset_infos.json", "LICENSE-APACHE", "NOTICE"]),
        (["_metadata_2024.jsonl", "license.jsonl", "readme_corpus.json", "x.partial/1.jsonl"], []),
        (["books/1.parquet", "web/1.jsonl.gz", "web/2.tar"], ["LICENSE.txt"]),
        (["1.txt", "2.md", "notice.txt"], ["README.md", "SHA256SUMS.txt"]),
        (["1.csv"], ["logo.png"]),
        (["part-0", "part-1"], ["README"]),
        (["latest.jsonl", "train-0.jsonl", "train-1.jsonl"], []),
        (["a test of time.txt", "the girl on the train.txt"], []),
    ],
)
def test_what_lies_beside_the_data_is_named(taken, left_out, tmp_path, caplog):
    assert names(tmp_path, [*taken, *left_out, "_SUCCESS", "_metadata", ".1.crc"]) == taken
    assert [name for name in left_out if repr(name) not in caplog.text] == []
    assert bool(caplog.text) == bool(left_out)


def test_a_format_that_is_named_is_taken_beside_others(tmp_path):
    assert names(tmp_path, ["a.json", "b.txt"], input_format="text") == ["a.json", "b.txt"]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (["1.txt", "2.txt"], ["meta.json"], "different kinds"),
        (["1.jsonl"], ["metadata.csv"], "different kinds"),
        (["books/1.txt"], ["web/1.jsonl"], "different kinds"),
        (["1.jsonl"], ["part-0", "part-1"], "different kinds"),
        (["a.py", "b/c.py"], ["notes.md"], "different kinds"),
        (["test.jsonl"], ["train.jsonl"], "several splits"),
        (["de/c4-Train.0.json", "en/c4-Train.0.json"], ["en/c4-Val.0.json"], "several splits"),
        (["train/0.jsonl", "train/1.jsonl"], ["validation/0.jsonl"], "several splits"),
        (["a.jsonl"], ["a.jsonl.gz"], "the same data twice"),
        (["a.jsonl"], ["a.parquet"], "the same data twice"),
        (["a/1.jsonl"], ["a.tar.gz"], "the same data twice"),
    ],
)
def test_a_mixture_is_refused_with_the_globs_of_its_parts(first, second, cause, tmp_path):
    with pytest.raises(FileError, match=f"seems to hold {cause}") as caught:
        names(tmp_path, first + second)
    globs = str(caught.value).split("'")[-4::2]
    assert [names(tmp_path, [], glob) for glob in globs] == [first, second]
    assert len(find_inputs(globs)) == len(first + second)


def test_a_glob_is_refused_if_it_takes_several_splits_or_a_file_and_its_archive(tmp_path):
    with pytest.raises(FileError, match="takes several splits"):
        names(tmp_path, ["test.jsonl", "train.jsonl"], "*")
    assert len(find_inputs([f"{tmp_path}/test*", f"{tmp_path}/train*"])) == 2
    assert names(tmp_path, ["eval.py", "train.py"], "*.py") == ["eval.py", "train.py"]
    with pytest.raises(FileError, match="and its archive"):
        names(tmp_path, ["train.jsonl.gz"], "train.j*")


def test_inputs_that_overlap_are_refused_unless_they_are_named_twice(tmp_path):
    a, b = (write(tmp_path / f"{name}.jsonl", jsonl([name])) for name in "ab")
    for inputs in ([f"{tmp_path}/b*", f"{tmp_path}/*"], [tmp_path, f"{tmp_path}/?.jsonl"]):
        with pytest.raises(FileError, match="The inputs overlap"):
            find_inputs(inputs)
    assert texts([tmp_path, tmp_path]) == ["a", "b", "a", "b"]
    assert texts([tmp_path, a]) == ["a", "b", "a"]
    (tmp_path / "link.jsonl").symlink_to(a)
    with pytest.raises(FileError, match=r"overlap: .*a\.jsonl.* is .*link\.jsonl"):
        find_inputs(tmp_path)
    assert texts(f"{tmp_path}/*") == texts([a, b, a]) == ["a", "b", "a"]


def flags(*arguments):
    parser = argparse.ArgumentParser()
    add_corpus_args(parser)
    return parser.parse_args(map(str, arguments))


def test_a_list_names_inputs_as_an_editor_saves_it(tmp_path):
    listing = write(tmp_path / "list", "# web\r\nb c.jsonl \r\n\r\ns3://x/*\r\n".encode("utf-16"))
    args = flags("--input-list", listing, "--input", "a.jsonl")
    assert corpus_inputs(args) == ["a.jsonl", "b c.jsonl", "s3://x/*"]
    with pytest.raises(FileError, match="names no input"):
        corpus_inputs(flags("--input-list", write(listing, "# none\n")))
    with pytest.raises(ConfigError, match="--input or --input-list"):
        corpus_inputs(flags())


def test_the_flags_of_selection_add_up():
    options = corpus_options(flags("--rename", "a=b", "--where", "c>1", "d<2", "--rename", "e=b"))
    assert (options["rename"], options["where"]) == ({"a": "b", "e": "b"}, ["c>1", "d<2"])
    for wrong in (["a"], ["a=b=c"], ["a=b", "a=c"]):
        with pytest.raises(ConfigError, match="--rename"):
            corpus_options(flags("--rename", *wrong))
