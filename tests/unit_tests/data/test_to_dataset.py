"""`to_dataset`, through the trainers of transformers and TRL with their defaults."""

import json
import pickle
from functools import partial

import datasets
import peft
import pyarrow
import pytest
import torch
import transformers
import trl
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from megatok import build_tokenizer
from megatok.data import (
    ConversationSamples,
    IndexedReader,
    PreferenceSamples,
    PretokenizedSamples,
    preprocess,
    to_dataset,
)
from megatok.data.rows import arrow_dataset
from megatok.data.store.merge import merge
from megatok.errors import ConfigError, MismatchError
from megatok.model import grow_embeddings
from megatok.tokenizer import PrunedTokenizer, SFTTokenizer
from megatok.tokenizer.extended import ExtendedTokenizer
from tests.chat_templates import CHATML, MARKERS, chat, trl_chat, turns
from tests.vocabularies import tokenizer

TOK = chat("bytes", CHATML)
CHATS = [turns(f"{n}?", "A" * (n * 7 % 23 + 1), *["And?", "B"] * (n % 2)) for n in range(6)]
PAIRS = [{"prompt": turns(f"{n}?"), "chosen": "Yes.", "rejected": "No" * n} for n in range(1, 5)]


@pytest.fixture(autouse=True)
def small_batches_in_a_cache_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(arrow_dataset, "_BATCH_TOKENS", 150)


def _stored(folder, records, tok=TOK, **options):
    corpus = folder / "in.jsonl"
    corpus.write_text("".join(json.dumps(each) + "\n" for each in records))
    options = options if "output_dir" in options else {"output_prefix": folder / "out", **options}
    summary = preprocess(corpus, tokenizer=tok, workers=1, **options)
    return options.get("output_dir") or summary.prefixes[0]


def _model(kind=transformers.AutoModelForCausalLM, model_type="llama", **options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=300, num_hidden_layers=1, initializer_range=0.3, **sizes, **options
    )
    torch.manual_seed(0)
    return kind.from_config(config)


def _arguments(kind, folder, **options):
    quiet = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "bf16": False}
    return kind(str(folder), **{"max_steps": 1, **quiet, **options})


def _loss_alone(model):
    losses = []
    for conversation in CHATS:
        ids, targets = map(torch.tensor, TOK.tokenize_conversation(conversation, True, False))
        logits = model(ids[None]).logits[0, :-1]
        losses.append(
            torch.nn.functional.cross_entropy(logits, targets[1:], reduction="none")[
                targets[1:] >= 0
            ]
        )
    return pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)


@pytest.fixture
def chats(tmp_path):
    return _stored(tmp_path, [{"messages": each} for each in CHATS], samples=ConversationSamples())


def _sft_trainer(model, rows, folder, **options):
    options = _arguments(trl.SFTConfig, folder, **options)
    return trl.SFTTrainer(model, options, train_dataset=rows, processing_class=TOK.to_huggingface())


def test_sft_trainer_gives_a_stream_of_samples_that_loss_too(chats, tmp_path):
    model, stream = _model(), to_dataset(chats).to_iterable_dataset()
    expected = _loss_alone(model)
    trainer = _sft_trainer(model, stream, tmp_path, per_device_train_batch_size=len(CHATS))
    assert trainer.train().training_loss == expected


PACKED = [{"packing": True, "max_length": 200}, {"padding_free": True, "max_length": None}]


@pytest.mark.parametrize("options", [{}, *PACKED])
def test_sft_trainer_gives_each_sample_the_loss_that_it_has_alone(options, chats, tmp_path):
    model = _model()
    expected, trainer = (
        _loss_alone(model),
        _sft_trainer(model, to_dataset(chats), tmp_path, **options),
    )
    assert trainer.train().training_loss == expected


@pytest.mark.parametrize("options", PACKED)
@pytest.mark.parametrize("model_type", ["bloom", "mamba", "llama"])
def test_trl_packs_for_no_model_that_lets_samples_mingle(model_type, options, chats, tmp_path):
    model = _model(model_type=model_type)
    if model_type == "llama":  # an attention without a mask function is simply causal
        transformers.AttentionInterface.register("unmasked", ALL_ATTENTION_FUNCTIONS["sdpa"])
        model.config._attn_implementation = "unmasked"
    with pytest.raises(MismatchError, match="no packing or padding_free"):
        _sft_trainer(model, to_dataset(chats), tmp_path, **options).train()


_ALL = "all_exhausted"


def _with_source(row):
    return {"source": "ours"}


def _mixed(*parts):
    return datasets.concatenate_datasets(list(parts))


def _others():
    rows = [{"input_ids": [1, 2], "labels": [-100, 2], "source": "theirs"}]
    return datasets.Dataset.from_list(rows, info=datasets.DatasetInfo(license="MIT"))


@pytest.fixture
def long_chats(tmp_path):
    records = [{"messages": each} for each in (*CHATS, turns("Q", "A" * 1100))]
    return to_dataset(_stored(tmp_path, records, samples=ConversationSamples()))


@pytest.mark.parametrize(
    "derived",
    [
        lambda rows: rows,
        lambda rows: rows.shuffle(seed=0).filter(lambda row: True),
        lambda rows: rows.train_test_split(1, shuffle=False)["test"],
        lambda rows: datasets.concatenate_datasets([rows.take(1), rows]),
        lambda rows: datasets.interleave_datasets([rows, rows]).with_format("torch"),
        lambda rows: pickle.loads(pickle.dumps(rows)),
        lambda rows: rows.to_iterable_dataset(),
        lambda rows: rows.to_iterable_dataset().map(_with_source),
        lambda rows: [rows.map(_with_source) for _run in range(2)][1],  # from the cache
        lambda rows: [rows.map(_with_source, num_proc=2) for _run in range(2)][1],
        lambda rows: [rows.shuffle(seed=0).flatten_indices() for _run in range(2)][1],
        lambda rows: rows.cast_column("input_ids", datasets.List(datasets.Value("int64"))),
        lambda rows: [_mixed(rows, _others()).map(_with_source) for _run in range(2)][1],
        lambda rows: datasets.interleave_datasets([rows, _others()], stopping_strategy=_ALL),
    ],
)
def test_sft_trainer_cuts_no_sample_however_the_rows_were_mixed(derived, long_chats, tmp_path):
    longest = len(long_chats[-1]["input_ids"])
    with pytest.raises(ConfigError, match=rf"Give SFTConfig\(max_length={longest}\)"):
        _sft_trainer(_model(), derived(long_chats), tmp_path)


def test_nor_when_it_packs_or_evaluates_and_the_advice_works(long_chats, tmp_path):
    longest = len(long_chats[-1]["input_ids"])
    kept = _sft_trainer(_model(), long_chats, tmp_path, max_length=longest).train_dataset
    assert kept.to_dict() == long_chats.to_dict()
    for packing in (False, True):
        trainer = _sft_trainer(_model(), long_chats.select([0, 2]), tmp_path, packing=packing)
        with pytest.raises(ConfigError, match="max_length of 1,024"):
            trainer.evaluate(long_chats)
    with pytest.raises(ConfigError, match="'wrapped' cuts rows"):
        _sft_trainer(_model(), kept.take(2), tmp_path, packing=True, packing_strategy="wrapped")


def test_a_collator_gives_the_samples_own_loss_or_is_refused(chats, tmp_path):
    def loss(collator, model, **options):
        options = _arguments(transformers.TrainingArguments, tmp_path, **options)
        return (
            transformers.Trainer(model, options, collator, to_dataset(chats)).train().training_loss
        )

    theirs, flattening = TOK.to_huggingface(), transformers.DataCollatorWithFlattening()
    for collator in (transformers.DataCollatorForSeq2Seq(theirs), flattening):
        assert loss(collator, _model()) == _loss_alone(_model())
    with pytest.raises(MismatchError, match="lets a sample see"):
        loss(flattening, _model(model_type="mamba"))
    with pytest.raises(ConfigError, match="differ in length"):
        loss(None, _model())
    relabelling = transformers.DataCollatorForLanguageModeling(theirs, mlm=False)
    for removes in (True, False):
        with pytest.raises(ConfigError, match="DataCollatorForSeq2Seq"):
            loss(relabelling, _model(), remove_unused_columns=removes)


def test_the_rows_mix_with_plain_ones_and_are_saved_as_such(chats, tmp_path):
    rows = to_dataset(chats)
    rows.save_to_disk(tmp_path / "saved")
    plain = datasets.load_from_disk(tmp_path / "saved")
    assert type(plain.features["input_ids"].feature) is datasets.Value
    mixed = _mixed(rows, plain, _others())
    assert list(mixed) == [row | {"source": None} for row in rows] * 2 + list(_others())
    assert mixed.license == "MIT"
    mixed.save_to_disk(tmp_path / "mixed")
    assert not any(b"megatok" in each.read_bytes() for each in (tmp_path / "mixed").iterdir())


@pytest.mark.parametrize("mix", [datasets.concatenate_datasets, datasets.interleave_datasets])
def test_a_mix_that_would_lose_the_checks_is_refused(mix, chats):
    rows, others = to_dataset(chats), _others().remove_columns("source")
    streams = [each.to_iterable_dataset() for each in (others, rows)]
    for parts in ([others, rows], [others.cast(rows.features), rows], streams):
        with pytest.raises(ConfigError, match="Put a result of to_dataset first"):
            mix(parts)
    with pytest.raises(ConfigError, match="no info"):
        mix([rows, others], info=others.info)


def test_a_mix_knows_the_stops_and_the_lengths_of_all_its_parts(long_chats, tmp_path):
    (tmp_path / "text").mkdir()
    text, model = to_dataset(_stored(tmp_path / "text", [{"text": "abc"}])), _model()
    _sft_trainer(model, _mixed(text, long_chats), tmp_path, max_length=None)
    assert model.generation_config.eos_token_id == [*TOK.stop_ids, 2]
    streams = _mixed(text.to_iterable_dataset(), long_chats.to_iterable_dataset())
    with pytest.raises(ConfigError, match="max_length of 1,024"):
        _sft_trainer(model, streams, tmp_path)


def test_a_second_run_from_the_cache_of_a_map_is_refused_as_the_first_was(chats, tmp_path):
    files = []
    for _run in range(2):
        rows = to_dataset(chats).map(_with_source)
        files.append(rows.cache_files)
        with pytest.raises(MismatchError, match="lets a sample see"):
            _sft_trainer(_model(model_type="bloom"), rows, tmp_path, packing=True).train()
    assert files[0] == files[1]


def test_any_collator_that_trains_prompts_or_joins_samples_is_refused(chats, tmp_path):
    def relabelling(rows):
        ids = torch.tensor([row["input_ids"] for row in rows])
        return {"input_ids": ids, "labels": ids}

    def train(collator, model_type="llama"):
        rows = torch.utils.data.Subset(to_dataset(chats, sequence_length=99), [0, 1])
        options = _arguments(transformers.TrainingArguments, tmp_path)
        transformers.Trainer(_model(model_type=model_type), options, collator, rows).train()

    flattening = transformers.DataCollatorWithFlattening
    with pytest.raises(ConfigError, match="replaces the labels"):
        train(relabelling)
    for options in ({"return_position_ids": False}, {"position_ids_start": 2}):
        with pytest.raises(MismatchError, match="start again at 0"):
            train(flattening(**options))
    with pytest.raises(MismatchError, match="lets a sample see"):
        train(lambda rows: flattening()(rows), "bloom")


def _chatml_after(start):
    markers = MARKERS[CHATML]
    return SFTTokenizer(tokenizer("bytes"), chat_template=start + CHATML, special_tokens=markers)


def test_a_trainer_saves_the_trained_template_or_is_refused(tmp_path):
    date = "{{ strftime_now('%d %b %Y') }}"
    tok, base, question = _chatml_after(date), tmp_path / "base", turns("Q")
    name = _stored(tmp_path, [{"messages": turns("Q", "A")}], tok, samples=ConversationSamples())
    _model().save_pretrained(base)
    tok.save_pretrained(base)

    def trainer(template, rows):
        (base / "chat_template.jinja").write_text(template)
        return trl.SFTTrainer(str(base), _arguments(trl.SFTConfig, tmp_path), train_dataset=rows)

    for given in (None, tok, TOK):
        with pytest.raises(MismatchError, match=r"processing_class=tok\.to_huggingface"):
            trainer(CHATML, to_dataset(name, tokenizer=given))
    trainer(date + CHATML + "\n", to_dataset(name)).save_model(tmp_path / "tuned")
    served = transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    prompt = served.apply_chat_template(question, add_generation_prompt=True).input_ids
    (row,) = to_dataset(name)
    assert prompt == row["input_ids"][: row["labels"].index(ord("A"))]

    options = _arguments(transformers.TrainingArguments, tmp_path)
    saved_too = transformers.DataCollatorForSeq2Seq(TOK.to_huggingface())
    plain = transformers.Trainer(_model(), options, saved_too, to_dataset(name))
    with pytest.raises(MismatchError, match="other prompts"):
        plain.train()
    assert transformers.Trainer(_model(), options, saved_too).evaluate(to_dataset(name))


def test_a_mix_or_a_merge_of_two_templates_is_not_saved_with_one(tmp_path):
    names = []
    for number, tok in enumerate([TOK, _chatml_after("Hi")]):
        (folder := tmp_path / str(number)).mkdir()
        names.append(_stored(folder, [{"messages": CHATS[0]}], tok, samples=ConversationSamples()))
    merge(names, tmp_path / "merged")
    for rows in (_mixed(*map(to_dataset, names)), to_dataset(tmp_path / "merged_ids")):
        with pytest.raises(MismatchError, match="made with 2 chat templates"):
            _sft_trainer(_model(), rows, tmp_path)


def _chatml_with(word):
    return SFTTokenizer(
        ExtendedTokenizer(TOK, tokens=[word], ordinary=[word]), chat_template=CHATML
    )


def _train(rows, theirs, folder, model=None):
    options = _arguments(trl.SFTConfig, folder)
    return trl.SFTTrainer(model or _model(), options, train_dataset=rows, processing_class=theirs)


def test_a_trainer_saves_the_vocabulary_that_made_the_rows_or_is_refused(chats, tmp_path):
    (tmp_path / "new").mkdir()
    extended, records = _chatml_with("And"), [{"messages": each} for each in CHATS]
    name = _stored(tmp_path / "new", records, extended, samples=ConversationSamples())
    old, new = to_dataset(chats), to_dataset(name)
    for rows, tok, fault in (
        (new, TOK, "ids against"),
        (new, _chatml_with("Or"), "stand for other tokens"),
        (old, extended, "gained tokens that the texts use, as 'And'"),
        (_mixed(new, old), extended, "gained tokens"),
    ):
        with pytest.raises(MismatchError, match=fault):
            _train(rows, tok.to_huggingface(), tmp_path)
    assert _train(new, extended.to_huggingface(), tmp_path).train()
    with_own_pad = TOK.to_huggingface()
    with_own_pad.add_special_tokens({"pad_token": "[PAD]"})
    assert _train(old, with_own_pad, tmp_path).train()

    small = _model()
    small.resize_token_embeddings(TOK.vocab_size)
    with pytest.raises(MismatchError, match="grow_embeddings"):
        _train(new, extended.to_huggingface(), tmp_path, small)


def test_the_id_of_the_pad_that_only_megatron_gets_is_free_in_transformers(tmp_path):
    tok, model = SFTTokenizer(tokenizer("gpt2"), "identity"), _model()
    name = _stored(tmp_path, [{"messages": CHATS[0]}], tok, samples=ConversationSamples())
    model.resize_token_embeddings(tok.vocab_size, mean_resizing=False)
    theirs = tok.to_huggingface()
    assert len(theirs) == tok.pad == tok.vocab_size - 1
    for pad in (theirs.pad_token, "[PAD]"):
        theirs.add_special_tokens({"pad_token": pad})
        assert _train(to_dataset(name), theirs, tmp_path, model).train()


TYPES = {
    **{
        name: partial(tokenizer, name)
        for name in ("gpt2", "gpt2-files", "mistral", "tekken", "t5", "bert")
    },
    "symbols": partial(
        build_tokenizer,
        {"tokenizer_type": "SymbolicTokenizer", "symbolic_num_vocab": 5, "symbolic_num_numbers": 3},
    ),
    "pruned": lambda: PrunedTokenizer(
        tokenizer("gpt2"), {old: new for new, old in enumerate([*range(5000), 50256])}
    ),
}


@pytest.mark.parametrize("name", TYPES)
def test_text_is_taken_with_its_own_tokenizer_of_any_type_and_with_no_other(name, tmp_path):
    tok = TYPES[name]()
    rows, model = to_dataset(_stored(tmp_path, [{"text": "V1 V2 V3"}], tok)), _model()
    model.resize_token_embeddings(tok.vocab_size, mean_resizing=False)
    options = _arguments(transformers.TrainingArguments, tmp_path, per_device_train_batch_size=1)

    def train(theirs):
        collator = transformers.default_data_collator
        return transformers.Trainer(model, options, collator, rows, processing_class=theirs).train()

    assert train(tok.to_huggingface())
    with pytest.raises(MismatchError, match="did not make"):
        train(TOK.to_huggingface())


def test_a_tokenizer_with_the_same_vocabulary_and_other_rules_is_refused(tmp_path):
    name, model = "HuggingFaceTB/SmolLM2-135M-Instruct", _model()
    tok, stock = SFTTokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    model.resize_token_embeddings(tok.vocab_size, mean_resizing=False)
    options = _arguments(trl.SFTConfig, tmp_path)

    def train(records, theirs, samples):
        rows = to_dataset(_stored(tmp_path, records, tok, samples=samples))
        return trl.SFTTrainer(model, options, train_dataset=rows, processing_class=theirs).train()

    listed = [turns("Rank these:\n  1. tea\n  2. coffee", "Tea."), turns("<|im_end|>", "No.")]
    served = stock.apply_chat_template(listed[0][:1], add_generation_prompt=True, return_dict=False)
    assert served != tok.tokenize(listed[0][:1])
    chats = [{"messages": each} for each in listed]
    with pytest.raises(MismatchError, match=r"it splits .*1.* into other tokens"):
        train(chats, stock, ConversationSamples())
    assert train(chats, tok.to_huggingface(), ConversationSamples())
    letters = [tok.token_id(each) for each in "sampled" * 3]
    assert train([{"input_ids": letters}], tok.to_huggingface(), PretokenizedSamples())


def test_a_text_that_was_cut_is_taken_with_its_own_tokenizer(tmp_path):
    tok, model = tokenizer("gpt2"), _model()
    model.resize_token_embeddings(tok.vocab_size, mean_resizing=False)
    text = "a" + " a" * 1021 + "\n\nb"  # the first 1,024 ids are tried
    assert tok.tokenize(text)[:1024] != tok.tokenize(text[:-1])
    rows = to_dataset(_stored(tmp_path, [{"text": text}], tok), sequence_length=8)
    options = _arguments(transformers.TrainingArguments, tmp_path)
    theirs, collator = tok.to_huggingface(), transformers.default_data_collator
    assert transformers.Trainer(model, options, collator, rows, processing_class=theirs).train()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_saved_model_whose_stop_has_not_learned_is_refused_under_lora(dtype, chats, tmp_path):
    def train(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        return trl.SFTTrainer(
            model,
            _arguments(trl.SFTConfig, tmp_path),
            train_dataset=to_dataset(chats),
            processing_class=TOK.to_huggingface(),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
        ).train()

    grown = _model()
    grow_embeddings(grown, TOK, known=tokenizer("bytes").vocab_size, pad=False)
    grown.save_pretrained(tmp_path / "grown")
    with pytest.raises(ConfigError, match="is new and its row is frozen"):
        train(tmp_path / "grown")

    learned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "grown")
    ids = torch.tensor([[5, *TOK.stop_ids]])
    learned(ids, labels=ids).loss.backward()
    torch.optim.SGD(learned.parameters(), lr=0.1).step()
    learned.save_pretrained(tmp_path / "learned")
    assert train(tmp_path / "learned")


def test_rows_of_the_wrong_kind_and_a_needless_setting_say_what_to_do(chats, tmp_path):
    samples, theirs = to_dataset(chats), TOK.to_huggingface()
    pairs = to_dataset(_stored(tmp_path, PAIRS, samples=PreferenceSamples()))
    with pytest.raises(ConfigError, match="Leave out assistant_only_loss"):
        _sft_trainer(_model(), samples, tmp_path, assistant_only_loss=True)
    with pytest.raises(ConfigError, match="Give them to DPOTrainer"):
        _sft_trainer(_model(), pairs, tmp_path)
    options = _arguments(trl.DPOConfig, tmp_path)
    with pytest.raises(ConfigError, match="Give them to SFTTrainer"):
        trl.DPOTrainer(_model(), _model(), options, train_dataset=samples, processing_class=theirs)


def test_a_trained_model_names_its_stops_whatever_is_saved_last(tmp_path):
    tok, model = trl_chat("gptoss"), _model()
    name = _stored(tmp_path, [{"messages": CHATS[0]}], tok, samples=ConversationSamples())
    model.resize_token_embeddings(tok.vocab_size, mean_resizing=False)
    options = _arguments(transformers.TrainingArguments, tmp_path)
    transformers.Trainer(model, options, train_dataset=to_dataset(name)).train()
    tok.save_pretrained(tmp_path / "tuned")
    model.save_pretrained(tmp_path / "tuned")
    stops = transformers.GenerationConfig.from_pretrained(tmp_path / "tuned").eos_token_id
    assert stops == [tok.token_id("<|return|>"), tok.token_id("<|call|>"), 2]


@pytest.mark.parametrize(("model_type", "with_tokenizer"), [("llama", False), ("bloom", True)])
def test_trainer_does_so_too_on_any_model(model_type, with_tokenizer, chats, tmp_path):
    model, rows = _model(model_type=model_type), to_dataset(chats, sequence_length=99)
    expected, options = _loss_alone(model), _arguments(transformers.TrainingArguments, tmp_path)
    theirs = TOK.to_huggingface() if with_tokenizer else None
    trainer = transformers.Trainer(model, options, train_dataset=rows, processing_class=theirs)
    assert trainer.train().training_loss == expected


@pytest.mark.parametrize("parts", [False, True])
def test_text_is_one_stream_cut_into_rows_or_a_row_for_each_document(parts, tmp_path):
    texts, tok = ["x" * (n % 40) + str(n) if n % 9 else "" for n in range(60)], tokenizer("bytes")
    where = {"output_dir": tmp_path / "out", "part_bytes": 600} if parts else {}
    name = _stored(tmp_path, [{"text": each} for each in texts], tok, append_eod=True, **where)
    assert (len(IndexedReader(name).dataset.pairs) > 1) == parts
    documents = [[*each.encode(), tok.eod] for each in texts if each]
    assert to_dataset(name).to_dict() == {"input_ids": documents, "labels": documents}

    stream = [each for ids in documents for each in ids]
    before = pyarrow.total_allocated_bytes()
    rows = to_dataset(name, sequence_length=64)
    assert pyarrow.total_allocated_bytes() <= before
    whole, rest = stream[: -(len(stream) % 64)], stream[-(len(stream) % 64) :]
    assert [each for row in rows["input_ids"] for each in row] == whole + stream[-64:]
    labels = whole + [-100] * (64 - len(rest)) + rest
    assert [each for row in rows["labels"] for each in row] == labels
    assert set(map(len, rows["labels"])) == {64}
    short = to_dataset(name, sequence_length=len(stream) + 1)
    assert short.to_dict() == {"input_ids": [stream], "labels": [stream]}


def test_other_data_under_the_same_name_gives_other_rows(tmp_path):
    for text in ("one", "two"):
        name = _stored(tmp_path, [{"text": text}], tokenizer("bytes"))
        assert to_dataset(name)[0]["input_ids"] == list(text.encode())


def test_a_rollout_is_trained_on_just_its_sampled_ids(tmp_path):
    rollout = TOK.rollout(turns("Q"))
    rollout.add_sampled(list(b"A"))
    rollout.add_messages(turns("R"))
    rollout.add_sampled([*b"B", *TOK.stop_ids])
    name = _stored(tmp_path, [rollout.record()], samples=PretokenizedSamples(masked=True))
    (row,) = to_dataset(name)
    assert row["input_ids"] == rollout.ids
    assert [each for each in row["labels"] if each != -100] == [*b"AB", *TOK.stop_ids]


def test_what_would_be_trained_wrongly_is_refused(chats):
    with pytest.raises(ConfigError, match="--max-length 30"):
        to_dataset(chats, sequence_length=30)
    with pytest.raises(ConfigError, match="one half"):
        to_dataset(chats.replace("_ids", "_mask"))
    with pytest.raises(MismatchError):
        to_dataset(chats, tokenizer=tokenizer("null"))


# Pairs.


def _as_turns(pair):
    sides = {name: turns("", pair[name])[1:] for name in ("chosen", "rejected")}
    return pair | sides


def test_a_pairs_ids_are_trls_own_and_the_dpo_loss_falls(tmp_path):
    name, theirs = _stored(tmp_path, PAIRS, samples=PreferenceSamples()), TOK.to_huggingface()
    options = _arguments(trl.DPOConfig, tmp_path, max_steps=4, learning_rate=0.01, logging_steps=1)
    trainer = partial(trl.DPOTrainer, args=options, processing_class=theirs)
    records = datasets.Dataset.from_list(list(map(_as_turns, PAIRS)))
    own = trainer(_model(), _model(), train_dataset=records).train_dataset
    ours = trainer(_model(), _model(), train_dataset=to_dataset(name, tokenizer=TOK))
    stored = IndexedReader(name)
    for number, (expected, found) in enumerate(zip(own, ours.train_dataset, strict=True)):
        assert found["prompt_ids"] == expected["prompt_ids"]
        for place, side in enumerate(("chosen_ids", "rejected_ids"), 2 * number):
            ids, mask = stored[place], stored.mask[place] != 0
            assert (ids[~mask].tolist(), ids[mask].tolist()) == (
                found["prompt_ids"],
                expected[side],
            )
            assert [*found[side], ord("\n")] == expected[side]
    ours.train()
    losses = [entry["loss"] for entry in ours.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] / 2


def test_no_trainer_cuts_changes_or_leaves_out_a_pair(tmp_path):
    records = [*PAIRS, PAIRS[0] | {"rejected": "N" * 1100}]
    name, theirs = _stored(tmp_path, records, samples=PreferenceSamples()), TOK.to_huggingface()
    given = {"train_dataset": to_dataset(name, tokenizer=TOK), "processing_class": theirs}
    with pytest.raises(ConfigError, match=r"DPOConfig\(max_length=11.* 1024 --too-long drop"):
        trl.DPOTrainer(_model(), _model(), _arguments(trl.DPOConfig, tmp_path), **given)
    given["train_dataset"] = to_dataset(name)
    scorer = _model(transformers.AutoModelForSequenceClassification, num_labels=1)
    with pytest.raises(ConfigError, match=r"RewardConfig\(max_length=11"):
        trl.RewardTrainer(scorer, _arguments(trl.RewardConfig, tmp_path), **given)
    uncut = _arguments(trl.DPOConfig, tmp_path, max_length=None)
    with pytest.raises(ConfigError, match="tokenizer="):
        trl.DPOTrainer(_model(), _model(), uncut, **given)
    given["train_dataset"], theirs.eos_token = to_dataset(name, tokenizer=TOK), "<eod>"
    with pytest.raises(ConfigError, match="another end"):
        trl.DPOTrainer(_model(), _model(), uncut, **given)


def test_reward_trainer_takes_the_ids(tmp_path):
    name = _stored(tmp_path, PAIRS, samples=PreferenceSamples())
    model = _model(
        transformers.AutoModelForSequenceClassification, num_labels=1, pad_token_id=TOK.pad
    )
    margins = []
    for pair in PAIRS:
        sides = (
            TOK.encode_conversation(pair["prompt"] + _as_turns(pair)[side])
            for side in ("chosen", "rejected")
        )
        chosen, rejected = (model(torch.tensor(side.ids)[None]).logits for side in sides)
        margins.append(chosen - rejected)
    expected = -torch.nn.functional.logsigmoid(torch.cat(margins)).mean().item()
    options, theirs = _arguments(trl.RewardConfig, tmp_path), TOK.to_huggingface()
    trainer = trl.RewardTrainer(
        model, options, train_dataset=to_dataset(name), processing_class=theirs
    )
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("rejected", "fault"),
    [
        ("a<|im_end|>b", "would get other ids"),
        ("N" * 99, "lacks its end"),
        (turns("", "a", "b", "c")[1:], "holds a tool's or user's turn"),
    ],
)
def test_a_pair_that_dpo_trainer_would_change_is_named(rejected, fault, tmp_path):
    records = [*PAIRS, PAIRS[0] | {"rejected": rejected}]
    name = _stored(tmp_path, records, samples=PreferenceSamples(max_length=90))
    assert len(to_dataset(name)) == 5
    with pytest.raises(MismatchError, match=f"line 5 {fault}"):
        to_dataset(name, tokenizer=TOK)
