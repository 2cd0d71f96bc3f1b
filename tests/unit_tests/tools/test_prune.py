import copy
import json
import logging

import pytest
import torch
import transformers as hf

from megatok import build_tokenizer
from megatok.data import IndexedReader, preprocess
from megatok.tokenizer import PrunedTokenizer
from megatok.tools.cli import main
from megatok.vocabulary.pruner import Pruner
from tests.command import megatok
from tests.pruning import CORPUS, TEXTS, specials_first
from tests.vocabularies import BERT, GPT2, SMOLLM2, tokenizer

DISTILGPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


@pytest.fixture
def prune(capsys, monkeypatch, tmp_path):
    """Runs the command in this process. It gives the report, or with `fails` the error."""
    # Finding a handler, the command leaves logging as it is for the tests that follow.
    monkeypatch.setattr(logging.getLogger("megatok"), "handlers", [logging.NullHandler()])

    def run(*flags, corpus=CORPUS, fails=False, engine="reference"):  # an engine is slow to load
        flags = ("--engine", engine, *flags)
        flags = ["--input", corpus, "--output", tmp_path / "out", "--workers", 1, "--json", *flags]
        status = main(["prune", *map(str, flags)])
        printed = capsys.readouterr()
        assert bool(status) == fails, printed.err
        return printed.err if fails else json.loads(printed.out)

    return run


def kept_ids(folder):
    old_to_new = json.loads((folder / "id_map.json").read_text())["old_to_new"]
    return [old for old, new in enumerate(old_to_new) if new >= 0]


def test_the_report_gives_size_coverage_and_growth(prune, tmp_path):
    report = prune("--tokenizer-model", GPT2, "--target-size", 400, engine="auto")
    old, new = map(hf.AutoTokenizer.from_pretrained, (GPT2, tmp_path / "out"))
    before = [token for text in TEXTS for token in old.tokenize(text)]
    after = [token for text in TEXTS for token in new.tokenize(text)]
    kept = new.get_vocab()
    assert report == {
        "vocab_size": {"before": 50257, "after": 400},
        "coverage": sum(token in kept for token in before) / len(before),
        "tokens": {"before": len(before), "after": len(after)},
    }
    assert len(kept) == 400
    assert len(after) > len(before)


def test_a_keep_list_and_a_corpus_on_standard_input(tmp_path):
    (tmp_path / "keep.txt").write_bytes("\ufeffoboe\r\n\r\nViolin concerto\r\n".encode())
    done = megatok(
        *("prune", "--tokenizer-model", BERT, "--input", "-", "--output", tmp_path / "out"),
        *("--min-count", 2, "--keep", "##ization", "--keep-file", tmp_path / "keep.txt"),
        input='{"text": "zebra zebra giraffe walrus violin tiger"}\n',
    )
    vocab = build_tokenizer({"tokenizer_model": tmp_path / "out"}).vocab
    assert {"zebra", "oboe", "violin", "concerto", "##ization"} <= vocab.keys()
    assert "tiger" not in vocab
    assert f"30,522 -> {len(vocab):,}" in done.stdout
    assert "a pipe cannot be read again" in done.stdout


@torch.no_grad()
def test_distilgpt2_gives_the_same_logits_at_the_kept_ids(prune, tmp_path):
    report = prune("--model", DISTILGPT2, "--min-count", 1)
    out, kept = tmp_path / "out", kept_ids(tmp_path / "out")
    old, new = map(hf.AutoModelForCausalLM.from_pretrained, (DISTILGPT2, out))
    encoders = list(map(hf.AutoTokenizer.from_pretrained, (DISTILGPT2, out)))
    for text in TEXTS[:3]:
        before, after = (encode(text, return_tensors="pt").input_ids for encode in encoders)
        torch.testing.assert_close(new(after).logits, old(before).logits[..., kept])
    assert new.config.eos_token_id == new.generation_config.eos_token_id == len(kept) - 1
    assert encoders[1].eos_token_id == len(kept) - 1
    saved = report["parameters"]["before"] - report["parameters"]["after"]
    assert saved == (50257 - len(kept)) * 768 == old.num_parameters() - new.num_parameters()


@torch.no_grad()
def test_multilingual_minilm_gives_the_same_hidden_states(prune, tmp_path):
    prune("--model", MINILM, "--min-count", 1)
    states = []
    for location in (MINILM, tmp_path / "out"):
        encode = hf.AutoTokenizer.from_pretrained(location)
        batch = encode(TEXTS[:4], padding=True, return_tensors="pt")
        states.append(hf.AutoModel.from_pretrained(location)(**batch).last_hidden_state)
    assert torch.equal(*states)
    assert len(encode) < 15_000
    assert (tmp_path / "out/1_Pooling/config.json").exists()


def test_a_chat_templates_own_words_are_kept(prune, tmp_path):
    (tmp_path / "plain.jsonl").write_text('{"text": "Zebras graze."}\n')
    report = prune("--tokenizer-model", SMOLLM2, "--min-count", 1, corpus=tmp_path / "plain.jsonl")
    assert report["vocab_size"]["after"] < 500
    turns = [{"role": role, "content": "Zebras graze."} for role in ("user", "assistant", "user")]
    old, new = tokenizer("smollm2"), build_tokenizer({"tokenizer_model": tmp_path / "out"})
    kept = kept_ids(tmp_path / "out")
    before, after = (
        tok.apply_chat_template(turns, add_generation_prompt=True) for tok in (old, new)
    )
    assert "named SmolLM" in old.detokenize(before)  # its default system turn
    assert [kept[each] for each in after] == before


def test_the_words_of_a_templates_rare_branch_are_kept():
    base = copy.copy(tokenizer("gpt2"))
    base.note(named_templates={"rag": "{% if documents %}Retrieved passages{% endif %}"})
    pruned, _ = Pruner(base, min_count=1).prune([0] * base.vocab_size)
    assert len(pruned.tokenize("Retrieved passages")) == len(base.tokenize("Retrieved passages"))


TEMPLATE = (
    "{% for m in messages %}{{ m.role }} speaks: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant speaks:{% endif %}"
)


@pytest.mark.parametrize(
    "flags",
    [[], ["--tokenizer-type", "SFTTokenizer"]],
    ids=["the model's tokenizer", "SFTTokenizer"],
)
def test_conversations_are_counted_as_the_model_sees_them(flags, prune, tmp_path):
    texts = [("Giraffes or walruses?", "Giraffes."), ("Giraffes?", "Violins.")]
    chats = [
        [{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in texts
    ]
    path = tmp_path / "chats.json"
    path.write_text(json.dumps([{"messages": chat, "source": " tiger tiger"} for chat in chats]))
    flags = [*flags, "--tokenizer-model", GPT2, "--chat-template", TEMPLATE, "--conversations"]
    report = prune(*flags, "--min-count", 2, corpus=path)

    old, new = map(hf.AutoTokenizer.from_pretrained, (GPT2, tmp_path / "out"))
    rendered = new.apply_chat_template(chats, tokenize=False)
    before, after = (
        [token for text in rendered for token in tok.tokenize(text)] for tok in (old, new)
    )
    kept = new.get_vocab()
    assert report["tokens"] == {"before": len(before), "after": len(after)}
    assert report["coverage"] == sum(token in kept for token in before) / len(before) < 1
    assert {"Ġspeaks", "aff"} <= kept.keys()
    assert "Ġtiger" not in kept


def test_a_models_own_ids_are_kept(prune, tmp_path):
    config = hf.GPT2Config(n_embd=8, n_layer=1, n_head=1, pad_token_id=40_000)
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    prune("--model", tmp_path / "model", "--tokenizer-model", GPT2, "--target-size", 300)
    new = hf.AutoConfig.from_pretrained(tmp_path / "out").pad_token_id
    assert kept_ids(tmp_path / "out")[new] == 40_000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--target-size, --min-count"),
        (["--min-count", 0], "at least 1"),
        (["--target-size", 100], "take 257 ids"),
        (["--min-count", 1, "--model", "/no/such/model"], "no file or folder /no/such/model"),
        (["--min-count", 1, "--keep-file", "missing.txt"], "missing.txt"),
    ],
)
def test_bad_flags_are_refused_before_any_output(flags, message, prune, tmp_path):
    assert message in prune("--tokenizer-model", GPT2, *flags, fails=True)
    assert not (tmp_path / "out").exists()


def test_a_model_of_another_vocabulary_is_refused(prune, tmp_path):
    config = hf.GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1)
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    flags = ["--model", tmp_path / "model", "--tokenizer-model", GPT2, "--min-count", 1]
    assert "only 99 rows" in prune(*flags, fails=True)


def test_a_corpus_without_text_is_refused(prune, tmp_path):
    (tmp_path / "empty.jsonl").write_text('{"text": ""}\n')
    flags = ["--tokenizer-model", BERT, "--min-count", 1]
    assert "no text" in prune(*flags, corpus=tmp_path / "empty.jsonl", fails=True)


def test_a_folder_in_use_is_left_alone(prune, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/tokenizer.json").write_text("mine")
    assert "not an empty folder" in prune("--tokenizer-model", GPT2, "--min-count", 1, fails=True)
    assert (tmp_path / "out/tokenizer.json").read_text() == "mine"


@pytest.mark.parametrize("kind", ["cut", "merged", "resplit"])
def test_preprocess_writes_the_new_ids(kind, prune, tmp_path):
    gpt2 = tokenizer("gpt2")
    if kind == "cut":
        prune("--tokenizer-model", GPT2, "--target-size", 1000)
        tok = build_tokenizer({"tokenizer_model": tmp_path / "out"})
    elif kind == "merged":
        tok = PrunedTokenizer(gpt2, specials_first(gpt2, together=2))
    else:
        kept = {old: new for new, old in enumerate([gpt2.eod, *range(20_000)])}
        tok = PrunedTokenizer(gpt2, kept, unmapped="resplit")
    summary = preprocess([CORPUS], tmp_path / "data", tok, append_eod=True, workers=1)
    written = IndexedReader(summary.prefixes[0])
    rows = [written[index].tolist() for index in range(len(written))]
    assert rows == [[*ids, tok.eod] for ids in map(tok.tokenize, TEXTS)]
