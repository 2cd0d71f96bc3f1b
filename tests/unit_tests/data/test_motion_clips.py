"""Motion data in HumanML3D's layout."""

import json
import pickle
import shutil

import fsspec
import numpy as np
import pytest

from megatok.data import IndexedReader, MotionSamples, preprocess
from megatok.errors import ConfigError, FileError, MegatokError
from megatok.tools.cli import main
from tests.motion_models import byte_motion

TOK = byte_motion(motion_codebook_size=16)
WALK = "a man walks.#a/DET man/NOUN walk/VERB#0.0#0.0\n"
TEXTS = {
    "000001": f"{WALK}he turns, café #2#he/PRON turn/VERB#0.5#1.7\nunsure#unsure/ADJ#nan#nan\n",
    "M000001": WALK,
    "000002": "kicks#kick/VERB#0.0#0.0\n",
}
CODES = {"000001": [*range(10)], "M000001": [9, 8], "000002": [15]}
TRAIN = [
    ("a man walks.", [*range(10)]),
    ("he turns, café #2", [2, 3, 4, 5, 6, 7]),  # 0.5 s and 1.7 s, at 5 a second, rounded down
    ("unsure", [*range(10)]),
    ("a man walks.", [9, 8]),
]


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "HumanML3D"
    (root / "texts").mkdir(parents=True)
    (root / "VQVAE").mkdir()
    for clip, text in TEXTS.items():
        (root / f"texts/{clip}.txt").write_text(text, encoding="utf-8")
        np.save(root / f"VQVAE/{clip}.npy", [CODES[clip]])
    (root / "train.txt").write_text("000001\nM000001\n")
    (root / "test.txt").write_text("000002")
    return root


def pairs_in(prefix):
    """The caption and the codes of each sample of text to motion."""
    reader = IndexedReader(prefix)
    rows = [(reader[index], reader.mask[index] == 1) for index in range(len(reader))]
    return [
        (TOK.detokenize(ids[~mask]).removeprefix("<T2M>\n\n"), TOK.decode_motion(ids[mask][:-1]))
        for ids, mask in rows
    ]


def run(root, inputs="train.txt", fields=None, **options):
    samples = MotionSamples(**{"tasks": ["t2m"], "codes_folder": root / "VQVAE"} | (fields or {}))
    return preprocess(
        root / inputs, root.parent / "out", TOK, samples=samples, workers=1, **options
    )


def written(root, **options):
    return pairs_in(run(root, **options).prefixes[0])


def test_the_command_reads_the_clips_of_one_split(root, tmp_path, capsys):
    TOK.save_pretrained(tmp_path / "tok")
    flags = ["--input", root / "train.txt", "--motion", "--motion-codes", root / "VQVAE"]
    flags += ["--motion-tasks", "t2m", "--tokenizer-model", tmp_path / "tok", "--workers", 2]
    flags += ["--output-prefix", tmp_path / "out", "--keep-fields", "clip"]
    assert main(["preprocess", *map(str, flags)]) == 0
    assert "cut at 5 frames of codes a second" in capsys.readouterr().out
    assert pairs_in(tmp_path / "out_motion_ids") == TRAIN

    source = IndexedReader(tmp_path / "out_motion_ids").source(1)
    assert (source.file, source.fields) == (str(root / "texts/M000001.txt"), {"clip": "M000001"})
    manifest = json.loads((tmp_path / "out_motion_ids.json").read_text())
    assert "VQVAE" not in json.dumps(manifest["policy"])
    assert written(root, inputs="test.txt") == [("kicks", [15])]


def test_a_clip_in_two_lists_is_refused(root):
    (root / "train_val.txt").write_text("M000001\n000002\n")
    with pytest.raises(FileError, match=r"texts/M000001\.txt', belong to several of the lists"):
        written(root, inputs="train*.txt")


def test_the_same_clips_as_records_give_the_same_samples(root):
    records = [{"caption": TEXTS[clip], "motion_tokens": [CODES[clip]]} for clip in TEXTS]
    (root / "train.json").write_text(json.dumps(records[:2]))
    assert written(root, inputs="train.json", fields={"codes_folder": None}) == TRAIN


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", " \n\n").encode("utf-16"),
    ],
    ids=["Windows", "old Mac", "UTF-16 with empty lines"],
)
def test_text_files_may_be_saved_in_any_usual_way(root, save):
    for path in root.rglob("*.txt"):
        path.write_bytes(save(path.read_text(encoding="utf-8")))
    assert written(root) == TRAIN


def test_another_encoding_is_refused_until_it_is_named(root):
    (root / "texts/000001.txt").write_text(TEXTS["000001"], encoding="cp1252")
    with pytest.raises(MegatokError, match=r"000001.txt.*2.*--encoding"):
        run(root)
    assert written(root, encoding="cp1252") == TRAIN


@pytest.mark.parametrize("codes", [[9, 8], [[9], [8]], [[[9], [8]]], np.array([9, 8], ">u2")])
def test_an_array_may_have_any_shape_that_means_one_motion(root, codes):
    np.save(root / "VQVAE/M000001.npy", codes)
    assert written(root) == TRAIN


def test_plain_captions_subfolders_and_another_frame_rate(root):
    for kind, suffix in [("texts", "txt"), ("VQVAE", "npy")]:
        (root / kind / "dance").mkdir()
        shutil.copy(root / kind / f"000002.{suffix}", root / kind / f"dance/000001.{suffix}")
    (root / "texts/dance/000001.txt").write_text("A plain caption.\nlate#late/ADJ#8.0#9.0")
    (root / "train.txt").write_text("dance/000001\n000001\n")
    (root / "texts").rename(root / "captions")
    summary = run(root, fields={"frame_rate": 2.5, "texts_folder": root / "captions"})
    pairs = [("A plain caption.", [15]), TRAIN[0], (TRAIN[1][0], [1, 2, 3]), TRAIN[2]]
    assert pairs_in(summary.prefixes[0]) == pairs
    assert summary.manifests[0].notes["captions left out, as their seconds hold no code"] == 1


def test_the_files_may_lie_at_a_url(root, tmp_path):
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(root), url, recursive=True)
    samples = MotionSamples(tasks=["t2m"], codes_folder=f"{url}/VQVAE/")
    summary = preprocess(f"{url}/train.txt", tmp_path / "out", TOK, samples=samples, workers=1)
    assert pairs_in(summary.prefixes[0]) == TRAIN


def test_a_clip_without_files_is_a_bad_record_of_the_list(root, caplog):
    (root / "train.txt").write_text("000001\n\n000009\nM000001\n000002\n000001\n")
    (root / "VQVAE/000002.npy").unlink()
    with pytest.raises(MegatokError, match=r"train.txt.*3.*'000009' has no .txt file.* 2 of the"):
        run(root)
    summary = run(root, on_bad_record="skip")
    assert pairs_in(summary.prefixes[0]) == TRAIN
    assert summary.manifests[0].counts.skipped == 2
    assert "'000002' has no .npy file" in (root.parent / "out_motion_ids.skipped").read_text()
    assert "lists the clip '000001' twice" in caplog.text


@pytest.mark.parametrize(
    "line", ["walks#walk/VERB", "walks#walk/VERB#0,5#1,5", "#x#0#0", "a#b#-1#2"]
)
def test_a_malformed_line_is_a_bad_record_and_spoils_no_other(root, line):
    (root / "texts/M000001.txt").write_text(f"{line}\n{WALK}")
    with pytest.raises(MegatokError, match=r"M000001.txt.*1.*caption#words#start#end"):
        run(root)
    assert written(root, on_bad_record="skip") == TRAIN


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A pickle was read.",)


@pytest.mark.parametrize(
    ("spoil", "hint"),
    [
        (lambda path: np.save(path, np.array([Trap()])), "without Python objects"),
        (lambda path: path.write_bytes(pickle.dumps(Trap())), "no array of numbers"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "no array of numbers"),
        (lambda path: np.save(path, np.zeros((40, 263))), r"float64 of shape \(40, 263\)"),
        (lambda path: np.save(path, [[1, 2], [3, 4]]), r"shape \(frames,\)"),
        (lambda path: np.save(path, np.zeros((1, 0), int)), "Give integer codes"),
        (lambda path: np.save(path, [[3, 16]]), "code 16 in frame 1"),
        (lambda path: (path.parents[1] / "texts/M000001.txt").write_text("\n"), "no caption"),
    ],
)
def test_a_spoilt_clip_is_a_bad_record(root, spoil, hint):
    spoil(root / "VQVAE/M000001.npy")
    with pytest.raises(MegatokError, match=f"M000001.txt.*{hint}"):
        run(root)
    assert written(root, on_bad_record="skip") == TRAIN[:3]


def test_a_wrong_input_is_told_what_to_give(root):
    for wrong in (".", "texts", "texts/000001.txt", "VQVAE/000001.npy"):
        with pytest.raises(FileError, match="a list of clips, such as HumanML3D/train"):
            run(root, inputs=wrong)
    with pytest.raises(MegatokError, match="give --motion-codes"):
        run(root, fields={"codes_folder": None})
    with pytest.raises(ConfigError, match="without --motion-codes"):
        MotionSamples(texts_folder="texts")


def test_new_codes_are_never_taken_for_the_old_ones(root, tmp_path):
    def into_folder(codes):
        samples = MotionSamples(tasks=["t2m"], codes_folder=root / codes)
        options = {"tokenizer": TOK, "samples": samples, "workers": 1, "follow_changes": True}
        return pairs_in(
            preprocess(root / "test.txt", output_dir=tmp_path / "d", **options).prefixes[0]
        )

    assert into_folder("VQVAE") == [("kicks", [15])]
    shutil.copytree(root / "VQVAE", root / "other")
    np.save(root / "other/000002.npy", [[14]])
    assert into_folder("other") == [("kicks", [14])]
