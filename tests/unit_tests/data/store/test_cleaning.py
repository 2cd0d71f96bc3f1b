"""`megatok clean` deletes what has left a folder, and nothing else."""

import shutil

import pytest

from megatok.data import IndexedReader
from megatok.data.store.folder import DatasetFolder
from megatok.data.store.workspace import workspace_for
from megatok.errors import RecordError
from megatok.io import storage
from tests.corpora import jsonl, write
from tests.stored_data import encode, overwrite, rows


def with_a_withdrawn_part(tmp_path, folder):
    """The files of the part that stays, and of the one that has left."""
    texts = {"gone": jsonl(["secret"] * 3) + "bad\n", "kept": jsonl(["public"] * 3) + "bad\n"}
    sources = [write(tmp_path / f"{name}.jsonl", text) for name, text in texts.items()]
    options = {"output_dir": folder, "part_bytes": len(texts["gone"]), "on_bad_record": "skip"}
    encode(sources, max_bad_fraction=0.5, **options)
    encode(sources[1:], follow_changes=True, **options)
    names = files_in(folder)
    gone = [name for name in names if name.startswith("part-00000")]
    assert len(gone) == 5
    return [name for name in names if name not in gone], gone


def files_in(folder):
    return list(storage.entries(f"{folder}/parts"))


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_withdrawn_part_goes_and_the_dataset_stays(is_remote, bucket, run, tmp_path):
    folder = f"{bucket}/web" if is_remote else tmp_path / "web"
    kept, gone = with_a_withdrawn_part(tmp_path, folder)
    size = sum(storage.size(f"{folder}/parts/{name}") for name in gone)
    assert f"would delete {size:,} bytes" in run("clean", folder, "--dry-run")
    assert files_in(folder) == gone + kept
    assert f"deleted {size:,} bytes" in run("clean", folder)
    assert files_in(folder) == kept
    assert rows(IndexedReader(folder)) == [[*b"public", 256]] * 3
    assert run("clean", folder) == "deleted 0 bytes in all\n"


@pytest.mark.parametrize("doubt", [".bin", ".skipped", "no manifest", "name"])
def test_what_it_cannot_prove_to_be_ours_stays(doubt, run, tmp_path):
    parts = tmp_path / "web" / "parts"
    _, gone = with_a_withdrawn_part(tmp_path, parts.parent)
    first = parts / gone[0]
    if doubt == "name":
        for name in gone:
            (parts / name).rename(parts / name.replace("part-00000", "backup"))
    elif doubt == "no manifest":
        first.with_suffix(".json").unlink()
    else:
        overwrite(first.with_suffix(doubt), 0, b"\n\n")
    write(parts / "notes.txt", "mine")
    write(parts / ".staging" / "mine" / "notes.txt", "mine")
    before = sorted(tmp_path.rglob("*"))
    assert run("clean", parts.parent).count("kept ") == 3
    assert sorted(tmp_path.rglob("*")) == before


def test_the_parts_of_an_unfinished_update_stay(run, tmp_path):
    sources = [write(tmp_path / f"{name}.jsonl", jsonl([name] * 20)) for name in "ab"]
    options = {"output_dir": tmp_path / "web", "part_bytes": 100}
    encode(sources[:1], **options)
    encode(sources[1:], shard=(0, 2), follow_changes=True, **options)
    before = files_in(tmp_path / "web")
    run("clean", tmp_path / "web")
    assert files_in(tmp_path / "web") == before


def test_a_staging_goes_once_its_worker_is_gone(run, tmp_path):
    encode(write(tmp_path / "in.jsonl", jsonl("a")), output_dir=tmp_path / "web")
    with DatasetFolder(str(tmp_path / "web")).staging("part-00007-0123456789ab") as live:
        live.spool("bin").append(b"ids")
        dead = shutil.copytree(live.folder, live.folder.with_suffix("." + "0" * 16))
        assert "a run may be writing it" in run("clean", tmp_path / "web")
        assert (live.folder.exists(), dead.exists()) == (True, False)


def test_the_work_of_a_one_file_run_goes_unless_it_is_running(run, tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(["a" * 50] * 9) + "bad\n")
    with pytest.raises(RecordError):
        encode(corpus, tmp_path / "out/web", part_bytes=100)
    own = write(tmp_path / "out/mine.partial/notes.txt", "mine")
    with workspace_for(str(tmp_path / "out/web")):
        assert "a run is writing it" in run("clean", tmp_path / "out")
    assert f"deleted {tmp_path}/out/web.partial" in run("clean", tmp_path / "out")
    assert sorted((tmp_path / "out").rglob("*")) == [own.parent, own]
    assert "no folder" in run("clean", tmp_path / "absent", fails=True)
