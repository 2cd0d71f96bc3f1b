"""`megatok trace`, against the tokens that megatron-core's own datasets give."""

import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest

from megatok.data import IndexedReader
from tests.corpora import jsonl, sentences, write
from tests.launched_data import (  # noqa: F401 - a fixture
    LENGTH,
    Launched,
    by_stock,
    gpt_config,
    one_rank,
)
from tests.stored_data import BYTES, EOD, encode, encode_chats, write_records

SIZES = (90, 8, 0)

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A pair whose documents are lists of texts, and the parts of a folder."""
    root = tmp_path_factory.mktemp("data")
    texts = sentences(60, words=5)
    lists = [texts[n : n + n % 3] for n in range(30)]
    single = encode(write(root / "lists.jsonl", jsonl(lists)), root / "lists", keep_fields=["text"])
    records = [{"text": text, "id": number} for number, text in enumerate(texts)]
    corpus = write_records(root / "web.jsonl", records)
    encode(corpus, output_dir=root / "web", part_bytes=1200, keep_fields=["id"])
    return single, [pair.prefix for pair in IndexedReader(root / "web").dataset.pairs]


def config(cache, prefixes, weights=None, *, seed=7, **options):
    blend = (list(map(str, prefixes)), weights)
    return gpt_config(blend=blend, split="70,30,0", cache=cache, random_seed=seed, **options)


def build(*arguments, sft=False, sizes=SIZES, **options):
    return Launched(config(*arguments, **options), sizes, sft=sft).with_loaders().splits


def trace(run, *arguments):
    return list(map(json.loads, run("trace", *arguments, "--json").splitlines()))


def ids_of(sample):
    return [token for document in sample["documents"] for token in document["ids"]]


def given(dataset, index):
    """A sample's tokens, and the label of the last."""
    return [*dataset[index]["tokens"].tolist(), int(dataset[index]["labels"][-1])]


@pytest.mark.parametrize("split", [0, 1])
@pytest.mark.parametrize("blend", ["none", "by size", "by weight"])
@pytest.mark.parametrize("launched", [True, False])
def test_it_names_the_very_tokens_of_every_sample(launched, blend, split, data, run, tmp_path):
    prefixes = [data[0]] if blend == "none" else [data[0], *data[1]]
    weights = [float(n + 1) for n in range(len(prefixes))] if blend == "by weight" else None
    if launched:
        dataset, flags = build(tmp_path, prefixes, weights)[split], []
        count = min(len(dataset), SIZES[split])
    else:
        dataset = by_stock(config(tmp_path, prefixes, weights), SIZES)[split]
        count, flags = len(dataset), ["--unrecorded"]
        assert "add --unrecorded" in run("trace", tmp_path, "--samples", 0, fails=True)
    flags += ["--split", ("train", "valid")[split]]
    samples = trace(run, tmp_path, "--samples", f"0:{count}", *flags)
    assert list(map(ids_of, samples)) == [given(dataset, n) for n in range(count)]
    assert len({sample["dataset"] for sample in samples}) >= min(len(prefixes), 2)
    # Each excerpt must be found again in the line of the corpus that it is said to come from.
    for document in (document for sample in samples for document in sample["documents"]):
        source = document["source"]
        record = json.loads(Path(source["file"]).read_text().splitlines()[source["number"] - 1])
        ids = [*"".join(record["text"]).encode(), EOD]
        assert ids[document["start"] :][: len(document["ids"])] == document["ids"]
        assert source["fields"].items() <= record.items()


def test_an_iteration_counts_from_one(data, run, tmp_path):
    train = build(tmp_path, data[1])[0]
    samples = trace(run, tmp_path, "--iteration", 3, "--global-batch-size", 4)
    assert [sample["sample"] for sample in samples] == [8, 9, 10, 11]
    assert list(map(ids_of, samples)) == [given(train, n) for n in range(8, 12)]
    shown = run("trace", tmp_path, "--samples", 8, *BYTES)
    assert shown.startswith(f"sample 8: {samples[0]['dataset']}\n")
    assert f"web.jsonl, line {samples[0]['documents'][0]['source']['number']} {{" in shown
    assert trace(run, tmp_path, "--iteration", 3) == samples
    assert "had 90" in run("trace", tmp_path, "--samples", 90, fails=True)
    other_size = ["--iteration", 1, "--global-batch-size", 5]
    assert "the job's was 4" in run("trace", tmp_path, *other_size, fails=True)
    null = ["--tokenizer-type", "NullTokenizer", "--vocab-size", 300]
    assert "another tokenizer" in run("trace", tmp_path, "--samples", 0, *null, fails=True)


def test_megatrons_other_ways_of_cutting_samples(data, run, tmp_path):
    whole = {"sizes": (None, None, 0)}
    train = build(tmp_path / "a", [data[0]], add_extra_token_to_sequence=False, **whole)[0]
    samples = trace(run, tmp_path / "a", "--samples", f"0:{len(train)}")
    assert [ids_of(each)[:LENGTH] for each in samples] == [
        train[n]["tokens"].tolist() for n in range(len(train))
    ]
    valid = build(tmp_path / "b", [data[0]], drop_last_partial_validation_sequence=False, **whole)[
        1
    ]
    samples = trace(run, tmp_path / "b", "--samples", f"0:{len(valid)}", "--split", "valid")
    assert min(len(ids_of(each)) for each in samples) <= LENGTH
    padded = [(ids_of(each) + [0] * LENGTH)[: LENGTH + 1] for each in samples]
    assert padded == [given(valid, n) for n in range(len(valid))]


@pytest.mark.parametrize("weights", [None, [1.0, 2.0]])
def test_packed_rows_are_traced_with_their_masks(weights, run, tmp_path):
    exchanges = [(chr(97 + n) * (1 + n % 5), chr(65 + n) * (1 + n % 3)) for n in range(24)]
    prefixes = [
        encode_chats(tmp_path / "in.jsonl", exchanges, tmp_path / "sft", shard=(index, 2))
        for index in range(2)
    ]
    train = build(tmp_path / "cache", prefixes, weights, sft=True)[0]
    samples = trace(run, tmp_path / "cache", "--samples", "0:90", *BYTES)
    for number, sample in enumerate(samples):
        ids, row = ids_of(sample), train[number]
        assert row["tokens"].tolist() == ids + [row["tokens"][-1]] * (LENGTH - len(ids))
        masks = [document["mask"] for document in sample["documents"]]
        assert row["loss_mask"].tolist()[: len(ids)] == [n for m in masks for n in [*m[1:], 0]]
        for document in sample["documents"]:
            assert document["text"] == "".join(exchanges[document["source"]["number"] - 1])
    assert "    a[[A]]\n" in run("trace", tmp_path / "cache", "--samples", "0:40", *BYTES)


def test_in_a_shared_cache_the_job_must_be_chosen(data, run, tmp_path):
    build(tmp_path, data[1], seed=1)
    second = build(tmp_path, data[1], seed=2)[0]
    refusal = run("trace", tmp_path, "--samples", 0, fails=True)
    [file] = [line.split()[0] for line in refusal.splitlines() if "seed 2" in line]
    assert ids_of(trace(run, file, "--samples", 0)[0]) == given(second, 0)


@pytest.mark.parametrize("form", ["prefix", "output_dir"])
def test_the_cache_beside_the_data_is_found(form, run, tmp_path):
    corpus = write(tmp_path / "in.jsonl", jsonl(sentences(9)))
    name = encode(corpus, part_bytes=300, **{form: tmp_path / "web"})
    train = build(None, [name])[0]
    home = name if form == "prefix" else tmp_path / "web"
    assert ids_of(trace(run, home, "--samples", 5)[0]) == given(train, 5)


def test_a_loader_that_shuffles_again_is_refused(data, run, tmp_path):
    Launched(config(tmp_path, data[1]), SIZES, dataloader_type="cyclic").with_loaders()
    assert "--dataloader-type cyclic" in run("trace", tmp_path, "--iteration", 1, fails=True)


def test_a_batch_size_that_varies_gives_no_iterations(data, run, tmp_path):
    job = Launched(config(tmp_path, data[1]), SIZES, rampup_batch_size=[2, 2, 8]).with_loaders()
    assert "Give --samples" in run("trace", tmp_path, "--iteration", 2, fails=True)
    assert ids_of(trace(run, tmp_path, "--samples", 2)[0]) == given(job.train, 2)


def test_each_phase_is_followed_from_its_own_first_sample(data, run, tmp_path):
    phases = {"phase_transition_iterations": [3]}
    first = Launched(config(tmp_path, [data[0]]), (12, 8, 0), **phases).with_loaders()
    second = Launched(config(tmp_path, data[1]), SIZES, resumes=first.args, iteration=3, **phases)
    second.with_loaders()
    for iteration, job, start in [(3, first, 8), (4, second, 0), (5, second, 4)]:
        traced = trace(run, tmp_path, "--iteration", iteration)
        assert list(map(ids_of, traced)) == [given(job.train, start + n) for n in range(4)]


def test_a_job_on_a_folder_that_has_grown_or_that_changed_its_data(run, tmp_path):
    files = [write(tmp_path / f"{n}.jsonl", jsonl(sentences(20, seed=n))) for n in range(2)]
    folder, cache = tmp_path / "web", tmp_path / "cache"
    encode(files[:1], output_dir=folder, part_bytes=900)
    first = Launched(config(cache, [folder]), SIZES).with_loaders()
    encode(files, output_dir=folder, part_bytes=900)
    again = {"resumes": first.args, "iteration": 2}
    Launched(config(cache, [folder]), SIZES, **again).with_loaders(consumed=8)
    assert ids_of(trace(run, cache, "--iteration", 3)[0]) == given(first.train, 8)

    second = Launched(config(cache, [folder]), SIZES, allow_data_change=True, **again)
    second.with_loaders(consumed=8)
    assert ids_of(trace(run, cache, "--iteration", 2)[0]) == given(first.train, 4)
    file = run("trace", cache, "--iteration", 3, fails=True).splitlines()[-1].split()[0]
    assert ids_of(trace(run, file, "--iteration", 3)[0]) == given(second.train, 8)
    assert "No recorded run" in run("trace", file, "--iteration", 2, fails=True)

    encode(files[1:], output_dir=folder, part_bytes=900, follow_changes=True)
    assert "holds other data" in run("trace", cache, "--iteration", 1, fails=True)


def test_data_that_has_moved_is_found_where_a_later_start_read_it(run, tmp_path):
    cache = tmp_path / "cache"
    corpus = write(tmp_path / "in.jsonl", jsonl(sentences(20)))
    encode(corpus, output_dir=tmp_path / "web", part_bytes=900)
    first = Launched(config(cache, [tmp_path / "web"]), SIZES).with_loaders()
    expected, moved = given(first.train, 0), (tmp_path / "web").rename(tmp_path / "moved")
    Launched(config(cache, [moved]), SIZES, resumes=first.args, iteration=2).with_loaders(8)
    assert ids_of(trace(run, cache, "--iteration", 1)[0]) == expected


def test_steps_from_before_the_record_began_are_traced_on_the_users_word(data, run, tmp_path):
    train = by_stock(config(tmp_path, [data[0]]), SIZES)[0]
    Launched(config(tmp_path, [data[0]]), SIZES, resumes=Namespace(), iteration=2).with_loaders(8)
    assert "add --unrecorded" in run("trace", tmp_path, "--iteration", 1, fails=True)
    flags = ["--iteration", 1, "--global-batch-size", 4, "--unrecorded"]
    assert ids_of(trace(run, tmp_path, *flags)[0]) == given(train, 0)


def test_documents_of_some_listed_parts_have_their_folders_numbers(data, run, tmp_path):
    train = build(tmp_path, data[1][1:])[0]
    [sample] = trace(run, tmp_path, "--samples", 0)
    assert ids_of(sample) == given(train, 0)
    for document in sample["documents"]:
        shown = run("inspect", sample["dataset"], "--document", document["document"], "--json")
        assert json.loads(shown)["source"] == document["source"]


@pytest.mark.parametrize("now", [sentences(9, seed=1), ["one"], [s[::-1] for s in sentences(9)]])
def test_data_that_has_changed_since_is_refused(now, run, tmp_path):
    prefix = encode(write(tmp_path / "in.jsonl", jsonl(sentences(9))), tmp_path / "web")
    build(tmp_path / "cache", [prefix])
    encode(write(tmp_path / "in.jsonl", jsonl(now)), tmp_path / "web")
    assert "has changed" in run("trace", tmp_path / "cache", "--samples", "0:1", fails=True)


def test_a_cache_that_is_not_one_is_refused(data, run, tmp_path):
    assert "holds no index" in run("trace", tmp_path, "--samples", 0, fails=True)
    assert "Cannot read" in run("trace", tmp_path / "absent", "--samples", 0, fails=True)
    build(tmp_path, [data[0]])
    [shuffle] = tmp_path.glob("*train-shuffle_index.npy")
    np.save(shuffle, np.array([print], object))
    assert shuffle.name in run("trace", tmp_path, "--samples", 0, fails=True)


def test_it_needs_no_torch(data, tmp_path):
    build(tmp_path, data[1])
    code = "import sys; sys.modules['torch'] = None; import megatok.tools.cli as c; exit(c.main())"
    command = [sys.executable, "-c", code, "trace", tmp_path, "--samples", "0", *BYTES]
    assert "web.jsonl, line" in subprocess.check_output(command, text=True, timeout=120)
