"""An interrupted job sees the batches of an uninterrupted one, or stops."""

import json
import random
import shutil
from argparse import Namespace
from pathlib import Path

import pytest

from megatok.data import ConversationSamples
from megatok.errors import FileError, MismatchError
from tests.corpora import jsonl, sentences, write
from tests.launched_data import (  # noqa: F401 - a fixture
    LENGTH,
    Launched,
    blend,
    by_stock,
    gpt_config,
    one_rank,
    samples,
)
from tests.stored_data import by_megatron, encode, encode_chats, write_records

FIXTURES = Path(__file__).parents[2] / "fixtures"

pytestmark = pytest.mark.usefixtures("one_rank")


class Growing:
    """A dataset folder with the files that it is made of."""

    def __init__(self, place, seed=0, *, chats=False):
        self.folder, self._draw, self._chats, self.files = (
            place / "data",
            random.Random(seed),
            chats,
            [],
        )
        self.add()

    def add(self):
        draw, file = self._draw, self.folder.with_name(f"{len(self.files)}.jsonl")
        texts = sentences(draw.randint(12, 30), seed=draw.random(), words=5)
        if self._chats:
            turns = [[("user", f"{n}"), ("assistant", t[:3])] for n, t in enumerate(texts)]
            rows = [[{"role": role, "content": said} for role, said in each] for each in turns]
            write_records(file, [{"messages": each} for each in rows])
        else:
            write(file, jsonl(texts))
        self.files.append(file)
        self.update()

    def update(self, **options):
        options |= {"output_dir": self.folder, "part_bytes": 250}
        if self._chats:
            options["samples"] = ConversationSamples()
        encode(self.files, **options)


@pytest.mark.parametrize("seed", range(9))
def test_whatever_was_added_to_its_folders_and_wherever_they_moved(seed, run, tmp_path, caplog):
    draw, is_sft = random.Random(seed), seed % 3 == 2
    count = draw.randint(1, 3)
    sets = [Growing(tmp_path / f"set{n}", draw.random(), chats=is_sft) for n in range(count)]
    weights = [draw.choice([1, 3, 0.7, draw.random() + 0.1]) for _ in sets]
    split, sizes = draw.choice(["1,0,0", "7,3,0"]), (draw.randint(20, 120), 8, 0)

    def start(folders, resumes=None):
        words = [word for pair in zip(weights, folders, strict=True) for word in pair]
        if draw.random() < 0.5:
            specs = [f"n={weight}:{at}" for weight, at in zip(weights, folders, strict=True)]
            run("blend", *specs, "--output", tmp_path / "blend.txt")
            words = (tmp_path / "blend.txt").read_text().split()
        config = gpt_config(*words, split=split, cache=tmp_path / f"cache{draw.randrange(2)}")
        return Launched(config, sizes, resumes=resumes, sft=is_sft)

    job = start([each.folder for each in sets])
    expected = samples(job.splits)
    for restart in range(2):
        draw.choice(sets).add()
        folders = [each.folder for each in sets]
        if draw.random() < 0.5:
            folders[0] = shutil.copytree(folders[0], tmp_path / f"moved{restart}")
        caplog.clear()
        job = start(folders, job.args)
        assert samples(job.splits) == expected
        assert "To keep its order, this job reads only the" in caplog.text


@pytest.fixture
def web(tmp_path):
    return Growing(tmp_path / "web")


def refusal(config, resumes, **options):
    """The error, once it is shown that the flag goes on with the data as it is now."""
    with pytest.raises(MismatchError, match="--allow-data-change") as error:
        Launched(config, resumes=resumes, **options)
    allowed = Launched(config, resumes=resumes, allow_data_change=True, **options)
    assert samples(allowed.splits) == samples(Launched(config, **options).splits)
    Launched(config, resumes=allowed.args, **options)  # from then on, that is the job's data
    return str(error.value)


def test_the_flag_takes_in_what_was_added(web):
    saved = Launched(gpt_config(web.folder)).args
    web.add()
    config = gpt_config(web.folder)
    today = samples(Launched(config).splits)
    assert samples(Launched(config, resumes=saved).splits) != today
    assert samples(Launched(config, resumes=saved, allow_data_change=True).splits) == today


def test_the_flag_says_that_the_splits_move(web, caplog):
    config = gpt_config(web.folder, split="8,2,0")
    saved = Launched(config).args
    Launched(config, resumes=saved)
    assert caplog.text == ""
    web.add()
    Launched(config, resumes=saved, allow_data_change=True)
    assert "--split now divides the data at other places" in caplog.text


@pytest.mark.parametrize("is_recorded", [True, False])
def test_another_seed_or_length_is_refused(is_recorded, tmp_path):
    pair = by_megatron(tmp_path / "a", [[number] * 99 for number in range(9)])
    flags = {"seed": 7, "seq_length": LENGTH, "train_iters": 10}
    saved = Launched(gpt_config(pair), **flags).args
    if not is_recorded:  # as stock Megatron's
        saved = Namespace(**flags, global_batch_size=4, consumed_train_samples=4)
    Launched(gpt_config(pair), resumes=saved, **flags)
    seeded, longer = gpt_config(pair, random_seed=8), gpt_config(pair, sequence_length=8)
    assert "--seed has gone from 7 to 8" in refusal(seeded, saved, **flags | {"seed": 8})
    assert "length has gone from 16 to 8" in refusal(longer, saved, **flags | {"seq_length": 8})
    flags["train_iters"] = 20
    assert "from 40 to 80, so Megatron shuffles" in refusal(
        gpt_config(pair), saved, sizes=(80, 0, 0), **flags
    )


def test_a_converted_checkpoint_has_no_order_to_keep(tmp_path):
    config = gpt_config(by_megatron(tmp_path / "a", [[1] * 99] * 9))
    converted = Namespace(seed=1, consumed_train_samples=0)
    assert samples(Launched(config, resumes=converted, seed=7).splits) == samples(by_stock(config))


def test_a_longer_or_shorter_job_goes_on_in_silence_only_in_the_same_order(tmp_path, caplog):
    web, code = (Growing(tmp_path / str(seed), seed).folder for seed in range(2))
    draw, outcomes = random.Random(0), set()
    for _ in range(40):
        words = draw.choice([(web,), (2, web), (3, web, 1, code), (web, code)])
        config = gpt_config(*words, split=draw.choice(["1,0,0", "7,3,0"]))
        if draw.random() < 0.3:
            config = gpt_config(blend_per_split=[blend(*words), None, None])
        before = draw.randint(5, draw.choice([30, 120]))
        after = max(before + draw.randint(-10, 30), 1)
        first, fresh = (Launched(config, (size, 4, 0)) for size in (before, after))
        shared = min(before, after)
        is_same = samples(first.train)[:shared] == samples(fresh.train)[:shared]
        caplog.clear()
        try:
            Launched(config, (after, 4, 0), resumes=first.args)
            outcome = "warned" if "anew" in caplog.text else "silent"
        except MismatchError:
            outcome = "refused"
        assert (outcome == "silent") == is_same
        outcomes.add(outcome)
    assert outcomes == {"silent", "warned", "refused"}


def test_packed_rows_keep_their_order_at_any_length_but_not_under_a_cyclic_loader(tmp_path):
    config = gpt_config(Growing(tmp_path, chats=True).folder)
    first = Launched(config, (5, 0, 0), sft=True)
    longer = Launched(config, (90, 0, 0), resumes=first.args, sft=True)
    assert samples(longer.train)[:5] == samples(first.train)[:5]
    assert "from 5 to 40" in refusal(config, first.args, sft=True, dataloader_type="cyclic")


def test_data_that_is_missing_is_not_called_changed(web, run, tmp_path):
    run("blend", f"web=1:{web.folder}", "--output", tmp_path / "blend.txt")
    config = gpt_config(*(tmp_path / "blend.txt").read_text().split())
    resumed = {"resumes": Launched(config).args, "allow_data_change": True}
    web.folder.rename(tmp_path / "moved")
    with pytest.raises(FileError, match="run 'megatok blend' again"):
        Launched(config, **resumed)
    with pytest.raises(FileError, match="There is no dataset at"):
        Launched(gpt_config(web.folder), **resumed)


def test_other_weights_splits_and_datasets_are_named(web, tmp_path):
    code = Growing(tmp_path / "code", seed=1).folder
    saved = Launched(gpt_config(3, web.folder, 1, code)).args
    Launched(gpt_config(0.75, web.folder, 0.25, code), resumes=saved)
    for words, options, named in [
        ((1, web.folder, 1, code), {}, "were 0.75, 0.25, and are now 0.5, 0.5"),
        ((web.folder, code), {}, "and are now not given"),
        ((3, code, 1, web.folder), {}, f"{code}/text_document holds other data"),
        ((web.folder,), {}, "it had 2 dataset(s)"),
        ((3, web.folder, 1, code), {"split": "8,2,0"}, "was 1,0,0, and is now 0.8,0.2,0"),
        ((), {"blend_per_split": [([str(code)], None), None, None]}, "and now for training"),
    ]:
        assert named in refusal(gpt_config(*words, **options), saved)


@pytest.mark.parametrize("change", ["withdrawn", "rebuilt"])
def test_a_part_that_is_withdrawn_or_rebuilt_is_named(change, web):
    web.add()
    saved = Launched(gpt_config(web.folder)).args
    if change == "withdrawn":
        web.files.pop(0)
    else:
        web.files[0].write_text(web.files[0].read_text().replace("o", "0"))
    web.update(follow_changes=True)
    assert "withdrawn or rebuilt, the first of them part-00000-" in refusal(
        gpt_config(web.folder), saved
    )


def test_the_same_tokens_in_other_documents_or_under_another_mask_are_other_data(tmp_path):
    def text(texts):
        corpus = write(tmp_path / "in.jsonl", jsonl(texts * 20))
        encode(corpus, output_dir=tmp_path / "web", append_eod=False, follow_changes=True)
        return gpt_config(tmp_path / "web")

    saved = Launched(text(["ab", "c"])).args
    assert "holds other data" in refusal(text(["a", "bc"]), saved)

    def chats(name, exchange):
        return gpt_config(encode_chats(tmp_path / f"{name}.jsonl", [exchange], tmp_path / name))

    saved = Launched(chats("first", ("ab", "c")), sft=True).args
    assert "holds other data" in refusal(chats("second", ("a", "bc")), saved, sft=True)


def test_a_pair_without_a_manifest_is_known_by_its_content(tmp_path):
    saved = Launched(gpt_config(by_megatron(tmp_path / "a", [[1] * 99] * 9))).args
    Launched(gpt_config(by_megatron(tmp_path / "b", [[1] * 99] * 9)), resumes=saved)
    assert "other data" in refusal(gpt_config(by_megatron(tmp_path / "a", [[2] * 99] * 9)), saved)


def test_a_new_phase_and_an_evaluation_may_have_other_data(web, tmp_path):
    saved = Launched(gpt_config(web.folder)).args
    other = gpt_config(Growing(tmp_path / "code", seed=1).folder)
    Launched(other, resumes=saved, iteration=5, phase_transition_iterations=[5])
    Launched(other, resumes=saved, skip_train=True)
    assert "other data" in refusal(other, saved, iteration=6, phase_transition_iterations=[5])


def test_a_released_checkpoint_resumes_on_its_pair_and_needs_the_flag_on_a_folder(web, tmp_path):
    saved = Namespace(**json.loads((FIXTURES / "checkpoint-1" / "arguments.json").read_text()))

    def pair(count):
        return gpt_config(
            encode(write(tmp_path / "in.jsonl", jsonl(sentences(count))), tmp_path / "x")
        )

    config = pair(16)
    assert samples(Launched(config, resumes=saved).splits) == samples(by_stock(config))
    assert "had 16 texts in 1 pair(s), and now has 18 in 1" in refusal(pair(18), saved)
    for checkpoint in (saved, Namespace()):  # the second is stock Megatron's
        assert "does not record its parts" in refusal(gpt_config(web.folder), checkpoint)


def test_a_stored_record_of_the_data_is_still_read(web, tmp_path):
    saved = Namespace(**json.loads((FIXTURES / "checkpoint-2" / "arguments.json").read_text()))
    config = gpt_config(shutil.copytree(FIXTURES / "folders-1" / "web", tmp_path / "stored"))
    assert samples(Launched(config, resumes=saved).splits) == samples(Launched(config).splits)
    assert "holds other data" in refusal(gpt_config(web.folder), saved)


def test_a_released_folder_that_grows_still_holds_the_jobs_parts(web):
    index = json.loads((web.folder / "index.json").read_text())
    for part in index["parts"]:
        del part["datasets"]["text_document"]["idx_xxh3_128"]
    write(web.folder / "index.json", json.dumps(index))
    job = Launched(gpt_config(web.folder))
    web.add()
    assert samples(Launched(gpt_config(web.folder), resumes=job.args).splits) == samples(job.splits)
