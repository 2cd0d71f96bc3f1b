"""Samples packed into rows, for Megatron and for transformers."""

import json
import pickle
import re
import runpy
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from megatron.core import utils as megatron_utils
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from trl.trainer import sft_trainer

from megatok.data import ConversationSamples, IndexedReader, PackedSFTDataset, preprocess
from megatok.errors import ConfigError, FileError, MismatchError
from megatok.tokenizer import MultimodalTokenizer, SFTTokenizer
from megatok.tokenizer.extended import ExtendedTokenizer
from megatok.tools.megatron.data_hooks import DataHooks
from tests.chat_templates import CHATML, chat, turns
from tests.corpora import jsonl, write
from tests.vocabularies import tokenizer

EXAMPLES = Path(__file__).parents[3] / "examples"
PLAIN = SFTTokenizer(tokenizer("bytes"), "identity")  # one id for each character


def _preprocess(folder, conversations, **options):
    corpus = write(folder / "chats.jsonl", jsonl(conversations, key="messages"))
    options = options or {"output_prefix": folder / "out"}
    samples = ConversationSamples()
    return preprocess(corpus, tokenizer=PLAIN, samples=samples, workers=1, **options).prefixes[0]


def test_rows_are_shifted_and_packed(tmp_path):
    prefix = _preprocess(tmp_path, [turns("a", "BC"), turns("de", "FG")])
    (row,) = PackedSFTDataset(prefix, PLAIN, sequence_length=9)
    pad = PLAIN.pad
    assert {key: (value.tolist(), value.dtype) for key, value in row.items()} in [
        {
            "tokens": ([*tokens, pad, pad], torch.int64),
            "labels": ([*labels, pad, pad], torch.int64),
            "loss_mask": ([*mask, 0, 0], torch.float32),
            "position_ids": ([*range(first), *range(9 - first)], torch.int64),
            "cu_seqlens": ([0, first, *[9] * 8], torch.int32),
            "max_seqlen": (9 - first, torch.int32),
        }
        for first, tokens, labels, mask in [  # in either order
            (3, b"aBCdeFG", [*b"BC", pad, -100, *b"FG", pad], [1, 1, 0, 0, 1, 1, 0]),
            (4, b"deFGaBC", [-100, *b"FG", pad, *b"BC", pad], [0, 1, 1, 0, 1, 1, 0]),
        ]
    ]


def test_the_loss_mask_goes_by_position_where_pad_is_also_eos(tmp_path):
    prefix = _preprocess(tmp_path, [turns("q", "7<eod>8<eod>")])
    same_pad = ExtendedTokenizer(PLAIN, tokens=[], roles={"pad": "<eod>"})
    (row,) = PackedSFTDataset(prefix, same_pad, sequence_length=6, check_tokenizer=False)
    assert row["labels"].tolist() == [ord("7"), 256, ord("8"), 256, 256, 256]
    assert row["loss_mask"].tolist() == [1, 1, 1, 1, 0, 0]


CONVERSATIONS = [turns(f"{number}?", "A" * (number * 7 % 23 + 1)) for number in range(60)]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return _preprocess(tmp_path_factory.mktemp("chats"), CONVERSATIONS)


def _texts_in(rows):
    texts = []
    for row in rows:
        sizes = row["cu_seqlens"].unique_consecutive().diff().tolist()
        assert row["max_seqlen"] == max(sizes)
        texts += [PLAIN.detokenize(each, True) for each in row["tokens"].split(sizes)]
    return texts


@given(rooms=st.integers(7, 30), multiple=st.sampled_from([1, 2, 4]), seed=st.integers(0, 9))
def test_each_epoch_holds_every_sample_once_and_whole(prefix, rooms, multiple, seed):
    options = {"sequence_length": 4 * rooms, "multiple": multiple, "seed": seed}
    epoch = len(PackedSFTDataset(prefix, PLAIN, **options))
    rows = list(PackedSFTDataset(prefix, PLAIN, num_samples=2 * epoch, **options))
    expected = sorted(asked["content"] + said["content"] for asked, said in CONVERSATIONS)
    assert sorted(_texts_in(rows[:epoch])) == sorted(_texts_in(rows[epoch:])) == expected
    assert _texts_in(rows[:epoch]) != _texts_in(rows[epoch:])
    assert sum(row["loss_mask"].sum() for row in rows) == 2 * "".join(expected).count("A")
    assert all((row["cu_seqlens"] % multiple == 0).all() for row in rows)
    # Best-fit decreasing is known to need at most 11/9 of the fewest rows, and one more.
    needed = sum(-(-len(text) // multiple) * multiple for text in expected) / (4 * rooms)
    assert epoch <= needed * 11 / 9 + 1


def test_rows_stack_into_batches_and_the_dataset_pickles(prefix):
    dataset = PackedSFTDataset(prefix, PLAIN, sequence_length=64)
    batch = next(iter(torch.utils.data.DataLoader(pickle.loads(pickle.dumps(dataset)), 3)))
    assert (batch["cu_seqlens"].shape, batch["max_seqlen"].shape) == ((3, 65), (3,))
    assert torch.equal(batch["tokens"][2], dataset[2]["tokens"])


def _built_by_megatron(prefixes, rows, **options):
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=64,
        blend=(list(map(str, prefixes)), [1.0] * len(prefixes) if len(prefixes) > 1 else None),
        split="3,1,0",
        tokenizer=PLAIN,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        **options,
    )
    kind, config = DataHooks(Namespace(sft=True), None).configure(GPTDataset, [rows, 1, 0], config)
    return BlendedMegatronDatasetBuilder(kind, [rows, 1, 0], lambda: True, config).build()


def test_megatrons_builder_splits_and_aligns_it(prefix):
    train, valid, _ = _built_by_megatron([prefix], 100, context_parallel_size=2)
    assert len(train) % train.rows_per_epoch == 0
    assert 100 <= len(train) < 100 + train.rows_per_epoch
    assert {int(text.split("?")[0]) for text in _texts_in(train)} == set(range(45))
    assert sorted(int(text.split("?")[0]) for text in _texts_in(valid)) == list(range(45, 60))
    assert all((row["cu_seqlens"] % 4 == 0).all() for row in valid)


def test_cu_seqlens_is_padded_only_for_a_megatron_that_strips_it(prefix, monkeypatch):
    stripper = "flatten_batch_for_packed_sequences"
    monkeypatch.delattr(megatron_utils, stripper, raising=False)
    row = _built_by_megatron([prefix], 1)[0][0]
    boundaries = [*torch.where(row["position_ids"] == 0)[0].tolist(), 64]
    assert row["cu_seqlens"].tolist() == boundaries
    monkeypatch.setattr(megatron_utils, stripper, object(), raising=False)
    padded = _built_by_megatron([prefix], 1)[0][0]["cu_seqlens"]
    assert padded.tolist() == [*boundaries, *[64] * 64][:65]


def test_the_index_cache_names_the_sequences_of_each_row(prefix, tmp_path):
    train, reader = (
        _built_by_megatron([prefix], 30, path_to_cache=str(tmp_path))[0],
        IndexedReader(prefix),
    )
    sequences, starts, order = (
        np.load(*tmp_path.glob(f"*-train-{name}_index.npy"))
        for name in ("sequence", "row", "shuffle")
    )
    cached = [reader[each] for row in order for each in sequences[starts[row] : starts[row + 1]]]
    assert [PLAIN.detokenize(ids) for ids in cached] == _texts_in(train)


@pytest.mark.parametrize("form", ["folder", "shards", "url"])
def test_a_folder_shards_and_a_url_give_the_rows_of_one_file(form, prefix, tmp_path, bucket):
    if form == "shards":
        for shard in range(3):
            _preprocess(tmp_path, CONVERSATIONS, output_prefix=tmp_path / "out", shard=(shard, 3))
        name = tmp_path / "out_conversations_ids"
    else:
        name = tmp_path / "out" if form == "folder" else f"{bucket}/out"
        _preprocess(tmp_path, CONVERSATIONS, output_dir=name, part_bytes=2000)
    assert len(IndexedReader(name).dataset.pairs) > 2
    options = {"sequence_length": 64, "num_samples": 2 if form == "url" else None}
    found, expected = (PackedSFTDataset(each, PLAIN, **options) for each in (name, prefix))
    torch.testing.assert_close(list(found), list(expected), rtol=0, atol=0)
    for number, row in enumerate(found):
        for document, source, start, stop in found.records(number):
            asked, said = CONVERSATIONS[document]
            assert PLAIN.detokenize(row["tokens"][start:stop]) == asked["content"] + said["content"]
            assert str(source) == f"{tmp_path}/chats.jsonl, line {document + 1}"


def test_a_sample_that_fits_no_row_and_another_tokenizer_are_refused(prefix):
    with pytest.raises(ConfigError, match="--max-length 16"):
        PackedSFTDataset(prefix, PLAIN, sequence_length=16)
    with pytest.raises(MismatchError):
        PackedSFTDataset(prefix, tokenizer("null"), sequence_length=64)


def test_ids_without_their_own_mask_are_refused(prefix, tmp_path):
    other = Path(_preprocess(tmp_path, CONVERSATIONS[:5]))
    assert len(IndexedReader(other)) == 5
    for path in Path(prefix).parent.glob("*_mask.*"):
        shutil.copy(path, tmp_path)
    with pytest.raises(FileError, match="is not the mask of"):
        PackedSFTDataset(other, PLAIN, sequence_length=64)
    for path in tmp_path.glob("*_mask.*"):
        path.unlink()
    with pytest.raises(FileError, match="no loss mask"):
        PackedSFTDataset(other, PLAIN, sequence_length=64)


def _tiny_model(model_type, attention="eager", **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=300, initializer_range=0.3, **sizes, **options
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def _losses_alone(model, records):
    """The loss on each token of the answers, with each conversation run by itself."""
    losses = []
    for record in records:
        asked, said = (turn["content"].encode() for turn in CONVERSATIONS[record.document])
        ids = torch.tensor([*asked, *said])
        logits = model(ids[None]).logits[0, len(asked) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[len(asked) :], reduction="none")
    return torch.stack(losses)


MODELS = {
    "llama": {"intermediate_size": 32},
    "mistral": {"intermediate_size": 32, "num_key_value_heads": 1, "sliding_window": 4},
}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("model_type", MODELS)
def test_a_packed_rows_loss_is_that_of_its_samples_alone(model_type, attention, prefix):
    model = _tiny_model(model_type, attention, **MODELS[model_type])
    rows = PackedSFTDataset(prefix, PLAIN, sequence_length=72, format="transformers", multiple=2)
    rows.check_model(model, batch_size=2)
    assert model.training
    assert min(len(rows.records(number)) for number in range(2)) > 1
    expected = _losses_alone(model, rows.records(0) + rows.records(1))
    for collate in (transformers.default_data_collator, torch.utils.data.default_collate):
        batch = pickle.loads(pickle.dumps(collate([rows[0], rows[1]])))
        output, labels = model(**batch), batch["labels"][:, 1:]
        logits = output.logits[:, :-1][labels >= 0]
        losses = torch.nn.functional.cross_entropy(logits, labels[labels >= 0], reduction="none")
        torch.testing.assert_close(
            (output.loss, losses), (expected.mean(), expected), rtol=1e-4, atol=0
        )


def _first_loss(model, rows, folder, batch_size=8, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=1, per_device_train_batch_size=batch_size, use_cpu=True, report_to="none"
    )
    arguments.save_strategy = "no"
    return (
        transformers.Trainer(model, arguments, train_dataset=rows, **options).train().training_loss
    )


def _rows(prefix, count):
    return PackedSFTDataset(
        prefix, PLAIN, sequence_length=64, format="transformers", num_samples=count
    )


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_trainer_takes_the_rows_as_they_are(prefix, count, with_tokenizer, tmp_path):
    model, rows = _tiny_model("llama", "sdpa", **MODELS["llama"]), _rows(prefix, count)
    expected = _losses_alone(model, [each for row in range(count) for each in rows.records(row)])
    theirs = PLAIN.to_huggingface() if with_tokenizer else None
    loss = _first_loss(model, rows, tmp_path, processing_class=theirs)
    assert loss == pytest.approx(expected.mean().item(), rel=1e-5)
    assert model.generation_config.eos_token_id == [*PLAIN.stop_ids, 2]


def test_trainer_evaluates_a_subset_and_reads_with_workers(prefix, tmp_path):
    rows, theirs = _rows(prefix, 2), PLAIN.to_huggingface()
    subset = torch.utils.data.Subset(rows, [0, 1])
    joined = torch.utils.data.ConcatDataset([subset])
    for workers, held_out in ((0, subset), (1, rows), (1, subset), (1, joined)):
        model = _tiny_model("llama", "sdpa", **MODELS["llama"])
        expected = _losses_alone(model, rows.records(0) + rows.records(1)).mean().item()
        arguments = transformers.TrainingArguments(
            tmp_path, use_cpu=True, report_to="none", dataloader_num_workers=workers
        )
        found = transformers.Trainer(model, arguments, processing_class=theirs).evaluate(held_out)
        assert found["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_model_takes_rows_under_lora_and_generates_as_before(prefix, tmp_path):
    import peft

    model, rows = _tiny_model("llama", "sdpa", **MODELS["llama"]), _rows(prefix, 2)
    expected = _losses_alone(model, rows.records(0) + rows.records(1)).mean().item()
    prompts = {"input_ids": torch.tensor([[0, 0, 7], [7, 8, 9]]), "max_new_tokens": 4}
    prompts["attention_mask"] = prompts["input_ids"].sign()
    generated = model.generate(**prompts)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    loss = _first_loss(adapted, rows, tmp_path, processing_class=PLAIN.to_huggingface())
    assert loss == pytest.approx(expected, rel=1e-5)
    with adapted.disable_adapter():
        assert torch.equal(adapted.generate(**prompts), generated)


@pytest.mark.parametrize("model_type", ["llama", "bloom", "mamba"])
def test_in_a_loop_of_ones_own_an_unchecked_model_says_what_to_do(model_type, prefix):
    model, rows = _tiny_model(model_type, **MODELS.get(model_type, {})), _rows(prefix, 1)
    rows.check_model(_tiny_model("llama", **MODELS["llama"]))  # which vouches for no other
    with pytest.raises(MismatchError, match="check_model"):
        model(**transformers.default_data_collator(list(rows)))
    with pytest.raises(ConfigError, match="default_data_collator"):
        transformers.DataCollatorWithPadding(PLAIN.to_huggingface())(list(rows))


def _vision_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    sizes["num_hidden_layers"] = 1
    text = transformers.LlamaConfig(vocab_size=300, initializer_range=0.3, **sizes)
    vision = transformers.CLIPVisionConfig(image_size=4, patch_size=4, **sizes)
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_id=299)
    return transformers.LlavaForConditionalGeneration(config)


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_a_model_that_names_no_use_cache_takes_rows_too(with_tokenizer, prefix, tmp_path):
    vision, rows = _vision_model(), _rows(prefix, 2)
    theirs = PLAIN.to_huggingface() if with_tokenizer else None
    for model in (vision, _tiny_model("openai-gpt")):  # the second has no cache at all
        with pytest.raises(MismatchError, match="check_model"):
            model(**transformers.default_data_collator(list(rows)))
    expected = _losses_alone(vision, rows.records(0) + rows.records(1)).mean().item()
    loss = _first_loss(vision, rows, tmp_path, processing_class=theirs)
    assert loss == pytest.approx(expected, rel=1e-5)


def test_a_collator_that_replaces_the_labels_or_adds_a_mask_is_refused(prefix, tmp_path):
    model, rows = _tiny_model("llama", **MODELS["llama"]), _rows(prefix, 2)
    collator = transformers.DataCollatorForLanguageModeling(PLAIN.to_huggingface(), mlm=False)
    with pytest.raises(MismatchError, match="no data_collator"):
        _first_loss(model, rows, tmp_path, data_collator=collator)
    batch = transformers.default_data_collator(list(rows))
    with pytest.raises(MismatchError, match="attention mask or other position_ids"):
        model(**batch, attention_mask=batch["position_ids"].sign())


def _without_positions(rows):
    return {name: torch.stack([row[name] for row in rows]) for name in ("input_ids", "labels")}


def _masking_the_filler(rows):
    batch = _without_positions(rows) | {"position_ids": rows[0]["position_ids"][None]}
    return batch | {"attention_mask": batch["labels"] >= 0}


@pytest.mark.parametrize(
    "collator",
    [
        transformers.DataCollatorWithFlattening(),
        sft_trainer.DataCollatorForLanguageModeling(0),
        _without_positions,
        _masking_the_filler,
    ],
)
def test_so_is_one_that_drops_the_seals_however_often_it_is_tried(collator, prefix, tmp_path):
    model, rows = _tiny_model("llama", **MODELS["llama"]), _rows(prefix, 2)
    with pytest.raises(MismatchError, match="no data_collator"):
        _first_loss(model, rows, tmp_path, data_collator=collator)
    batches = iter(torch.utils.data.DataLoader(rows, collate_fn=collator))
    for _ in rows:
        with pytest.raises(MismatchError, match="drops or replaces"):
            next(batches)


def test_a_collator_is_tried_with_what_a_dataset_around_the_rows_adds(prefix):
    class WithPixels(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return {**rows[index], "pixels": index}

    def first_batch(collate):
        def with_pixels(rows):
            return collate(rows) | {"pixel_values": [row["pixels"] for row in rows]}

        loader = torch.utils.data.DataLoader(WithPixels(), sampler=[1], collate_fn=with_pixels)
        return next(iter(loader))

    rows = _rows(prefix, 2)
    kept = first_batch(transformers.default_data_collator)
    assert torch.equal(kept["position_ids"][0], rows[1]["position_ids"])
    with pytest.raises(MismatchError, match="position_ids"):
        first_batch(_without_positions)


def test_trainer_takes_neither_megatrons_rows_nor_another_template(prefix, tmp_path):
    model = _tiny_model("llama", **MODELS["llama"])
    with pytest.raises(ConfigError, match='format="transformers"'):
        _first_loss(model, PackedSFTDataset(prefix, PLAIN, sequence_length=64), tmp_path)
    other, rows = chat("bytes", CHATML).to_huggingface(), _rows(prefix, 2)
    for trained in (rows, torch.utils.data.Subset(rows, [0])):
        with pytest.raises(MismatchError, match="other prompts"):
            _first_loss(model, trained, tmp_path, processing_class=other)


def test_nor_another_vocabulary(prefix, tmp_path):
    model, other = _tiny_model("llama", **MODELS["llama"]), tokenizer("gpt2").to_huggingface()
    other.chat_template = PLAIN.to_huggingface().chat_template
    with pytest.raises(MismatchError, match="did not make"):
        _first_loss(model, _rows(prefix, 2), tmp_path, processing_class=other)


@pytest.mark.parametrize("model_type", ["bloom", "mamba", "openai-gpt"])
def test_a_model_that_cannot_keep_samples_apart_is_refused(model_type, prefix, tmp_path):
    rows = _rows(prefix, 1)
    with pytest.raises(MismatchError, match="lets a sample see the one before it"):
        rows.check_model(_tiny_model(model_type))
    for theirs in (None, PLAIN.to_huggingface()):
        with pytest.raises(MismatchError, match="lets a sample see the one before it"):
            _first_loss(_tiny_model(model_type), rows, tmp_path, processing_class=theirs)


def test_attention_that_reads_positions_only_in_batches_of_one_gets_no_larger_batch(prefix):
    def as_flash_attention(module, query, key, value, mask, **options):
        mask = mask if len(query) == 1 else None
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, mask, **options)

    transformers.AttentionInterface.register("one_row", as_flash_attention)
    transformers.AttentionMaskInterface.register("one_row", transformers.masking_utils.sdpa_mask)
    model, rows = _tiny_model("llama", "one_row", **MODELS["llama"]), _rows(prefix, 2)
    rows.check_model(model)
    assert model(**transformers.default_data_collator([rows[0]])).loss > 0
    with pytest.raises(MismatchError, match="In batches of 2"):
        model(**transformers.default_data_collator(list(rows)))


def test_rows_do_not_go_into_a_table_that_would_lose_their_positions(prefix):
    rows = _rows(prefix, 2)
    with pytest.raises(ConfigError, match="to_dataset"):
        datasets.Dataset.from_list(list(rows))
    with pytest.raises(ConfigError, match="to_dataset"):
        datasets.Dataset.from_list([{key: each.tolist() for key, each in rows[0].items()}])


def test_rows_for_transformers_hold_no_pad_that_a_stock_model_lacks(tmp_path):
    base = tokenizer("gpt2")
    tok = SFTTokenizer(base, "identity")
    assert tok.pad == base.vocab_size
    corpus = write(tmp_path / "chats.jsonl", jsonl([turns("Say", " hello")], key="messages"))
    summary = preprocess(corpus, tmp_path / "out", tok, samples=ConversationSamples(), workers=1)
    (row,) = PackedSFTDataset(summary.prefixes[0], tok, sequence_length=8, format="transformers")
    assert row["input_ids"].max() < base.vocab_size


def test_a_row_names_its_images_in_order_with_their_positions(tmp_path):
    vision = MultimodalTokenizer(tokenizer("bytes"), "identity", ["<image>"], "")
    records = [{"messages": turns("no picture", "A")}]
    for name in "abc":  # each picture is followed by its own name
        messages = turns(f"<image>{name}", "A", f"x<image>{name.upper()}", "B")
        records.append({"messages": messages, "images": [name, name.upper()]})
    corpus = write(tmp_path / "in.json", json.dumps(records))
    samples = ConversationSamples(image_tokens=3, split_turns=True)
    prefix = preprocess(corpus, tmp_path / "o", vision, samples=samples, workers=1).prefixes[0]
    rows = PackedSFTDataset(prefix, vision, sequence_length=32, format="transformers", multiple=4)
    paths = []
    for number, row in enumerate(rows):
        ids, images = row["input_ids"], rows.images(number)
        placeholders = torch.where(ids == vision.token_id("<image>"))[0].tolist()
        assert [at for image in images for at in range(image.start, image.stop)] == placeholders
        assert [chr(ids[image.stop]) for image in images] == [image.path for image in images]
        paths += [image.path for image in images]
    assert sorted(paths) == list("ABCaabbcc")

    Path(f"{prefix}.json").unlink()
    Path(f"{prefix}.sources").unlink()
    Path(prefix.replace("_ids", "_mask.json")).unlink()
    with pytest.raises(FileError, match="no record of its sources"):
        PackedSFTDataset(prefix, vision, sequence_length=32).images(0)


def _run_example(name, monkeypatch, capsys, *arguments):
    """The numbers in what it prints last."""
    monkeypatch.setattr(sys, "argv", list(map(str, [EXAMPLES / name, *arguments])))
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    report = capsys.readouterr().out.rpartition("went from")[2]
    return list(map(float, re.findall(r"\d+(?:\.\d+)?", report)))


def test_the_chat_example_lowers_the_loss_of_a_tiny_model(tmp_path, monkeypatch, capsys):
    _tiny_model("llama", **MODELS["llama"]).save_pretrained(tmp_path / "base")
    chat("bytes", CHATML).save_pretrained(tmp_path / "base")
    arguments = ["--model", tmp_path / "base", "--output", tmp_path / "out", "--length", 400]
    arguments += ["--learning-rate", 0.03]
    before, after = _run_example("fine_tune_chat.py", monkeypatch, capsys, *arguments)
    assert after < before / 2


def test_the_image_example_learns_to_name_unseen_pictures(tmp_path, monkeypatch, capsys):
    before, after, right = _run_example(
        "fine_tune_images.py", monkeypatch, capsys, "--output", tmp_path
    )
    assert after < before / 50
    assert right == 100
