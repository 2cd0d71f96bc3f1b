"""Files that earlier releases wrote. They are never regenerated, and must always open."""

import json
import pickle
import shutil
from pathlib import Path

import fsspec
import pytest

from megatok import MegatokError, build_tokenizer
from megatok.data import IndexedReader, preprocess
from megatok.data.store.checks.verify import verify
from megatok.data.store.datasets import open_dataset
from tests.stored_data import rows

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
RELEASE_1 = FORMAT_1.with_name("release-1")
FOLDERS_1 = FORMAT_1.with_name("folders-1")
ADDED_1 = FORMAT_1.with_name("added-1")

# A text, its ids and eod, worked out from each vocabulary by the rules of its type.
TOKENIZERS = {
    "bert": ("AB a", [5, 6, 5], 8),
    "bytes": ("é", [195, 169], 256),
    "character": ("cab?", [7, 5, 6, 0], 3),
    "gpt2": ("ab a", [256, 32, 97], 257),
    "motion": ("a<motion_3>", [97, 259 + 2 + 3], 256),
    "multimodal": ("a<image>", [97, 259], 256),
    "null": ("1 23", [1, 23], 99),
    "null-multimodal": ("1 23", [1, 23], 99),
    "pruned": ("abc", [0, 0, 2], 1),
    "sentencepiece": ("ab<EOD>", [5, 3, 4, 8], 8),
    "sft": ("ab", [97, 98], 256),
    "symbolic": ("V1 #0", [1, 26], 32),
    "tiktoken": ("ab a", [3 + 256, 3 + 32, 3 + 97], 2),
}


def stored(name):
    return build_tokenizer({"tokenizer_model": FORMAT_1 / name})


def test_every_stored_tokenizer_is_checked():
    assert sorted(path.parent.name for path in FORMAT_1.glob("*/megatok.json")) == list(TOKENIZERS)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_stored_tokenizer_opens_with_its_ids_and_fingerprint(name):
    text, ids, eod = TOKENIZERS[name]
    tok, index = stored(name), json.loads((FORMAT_1 / name / "megatok.json").read_text())
    assert (tok.tokenize(text), tok.eod, tok.fingerprint) == (ids, eod, index["fingerprint"])


# Both are over the 259 ids of bytes. The codebook has two markers, and levels of 4 and 2 codes.
@pytest.mark.parametrize(
    ("name", "text", "ids"),
    [("tokens", "café!<a>", [259, 33, 260]), ("codebook", "<on><audio_5><off>", [259, 266, 260])],
)
def test_a_stored_tokenizer_opens_with_what_was_added_to_it(name, text, ids):
    tok = build_tokenizer({"tokenizer_model": ADDED_1 / name})
    index = json.loads((ADDED_1 / name / "megatok.json").read_text())
    assert (tok.tokenize(text), tok.fingerprint) == (ids, index["fingerprint"])


def test_a_stored_tokenizer_opens_with_the_roles_that_were_chosen():
    folder = FORMAT_1.with_name("roles-1")  # bytes, with <end> added as eod and <bos> as pad
    tok = build_tokenizer({"tokenizer_model": folder})
    assert (tok.eod, tok.bos, tok.eos, tok.pad) == (259, 257, 256, 257)
    assert tok.fingerprint == json.loads((folder / "megatok.json").read_text())["fingerprint"]


def unpickled(name):
    return pickle.loads((RELEASE_1 / "pickles" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_pickled_tokenizer_opens_with_its_ids_type_and_padding(name):
    text, ids, eod = TOKENIZERS[name]
    tok, index = unpickled(name), json.loads((FORMAT_1 / name / "megatok.json").read_text())
    assert (tok.tokenize(text), tok.eod, tok.fingerprint) == (ids, eod, index["fingerprint"])
    assert tok.context.tokenizer_type == index["tokenizer"]["tokenizer_type"]
    assert tok.layout.padded_size == 3 * 128  # it was built for three ranks


# The first is ByT5's, which counts bytes from 3 and appends 1. The second is tests.letters'.
@pytest.mark.parametrize(("name", "ids"), [("foreign", [102, 100, 1]), ("opaque", [2, 0])])
def test_a_pickled_wrapper_of_another_librarys_object_opens(name, ids):
    if name == "foreign":  # it holds files that transformers 5 wrote, and version 4 cannot read
        pytest.importorskip("transformers", minversion="5")
    assert unpickled(name).tokenize("ca") == ids


def test_stored_shards_merge(run, tmp_path):
    run("merge", "--input", RELEASE_1 / "shards/web_*", "--output-prefix", tmp_path / "web")
    merged = IndexedReader(tmp_path / "web")
    assert rows(merged) == [[97, 98, 256], [99, 256], [100, 101, 102, 256]]
    assert merged.source(0) is None
    run("merge", "--input", RELEASE_1 / "shards/chat", "--output-prefix", tmp_path / "chat")
    assert rows(IndexedReader(tmp_path / "chat_ids").mask) == [[0, 1], [0, 0, 1], [0, 1, 1]]


@pytest.mark.parametrize(
    ("content", "sequences"),
    [
        ("ids", [[97, 98], [99, 100, 101], [102, 103, 104]]),
        ("mask", [[0, 1], [0, 0, 1], [0, 1, 1]]),
    ],
)
def test_stored_shards_with_masks_open(content, sequences):
    prefixes = [RELEASE_1 / f"shards/chat_conversations_{content}-0000{n}-of-00002" for n in (0, 1)]
    assert [row.tolist() for each in prefixes for row in IndexedReader(each)] == sequences


def test_a_stored_adapter_restores_its_model():
    import safetensors.torch
    import torch

    from megatok.model import load_adapter
    from tests.motion_models import BYTES, tiny_llama

    base = tiny_llama(tied=False)
    base.load_state_dict(safetensors.torch.load_file(RELEASE_1 / "adapter-base.safetensors"))
    model = load_adapter(base, RELEASE_1 / "adapter").eval()
    trained = safetensors.torch.load_file(RELEASE_1 / "adapter-logits.safetensors")["logits"]
    logits = model(torch.tensor([[2, BYTES, BYTES + 3, BYTES + 5, 7]])).logits
    torch.testing.assert_close(logits, trained)


@pytest.mark.parametrize(
    ("name", "tokenizer", "sequences"),
    [
        ("small_text_document", "bytes", [[97, 98, 256], [99], [100, 256]]),
        ("small_conversations_ids", "sft", [[97, 98]]),
        ("small_conversations_mask", "sft", [[0, 1]]),
    ],
)
def test_a_stored_dataset_opens_and_verifies(name, tokenizer, sequences):
    prefix = str(FORMAT_1 / "data" / name)
    assert [row.tolist() for row in IndexedReader(prefix)] == sequences
    assert {"checksums", "tokenizer"} <= set(verify(open_dataset(prefix), stored(tokenizer)))


def test_a_manifest_of_a_later_format_is_refused(tmp_path):
    shutil.copytree(FORMAT_1 / "data", tmp_path, dirs_exist_ok=True)
    (tmp_path / "small_text_document.json").write_text('{"format": 2, "counts": "anew"}')
    with pytest.raises(MegatokError, match=r"format version 2.*Upgrade megatok"):
        verify(open_dataset(tmp_path / "small_text_document"), None)


# Its six lines held "ab", a filtered record, "", ["c", "d"], a bad record, and "e".
@pytest.mark.parametrize("name", ["web", "shards/web"])
def test_stored_parts_open_with_their_sources(name, run, tmp_path):
    run("merge", "--input", FOLDERS_1 / name, "--output-prefix", tmp_path / "merged")
    for reader in (IndexedReader(FOLDERS_1 / name), IndexedReader(tmp_path / "merged")):
        assert rows(reader) == [[97, 98, 256], [99], [100, 256], [101, 256]]
        sources = list(map(reader.source, range(4)))
        assert [(str(source), source.fields) for source in sources] == [
            (f"memory://corpus/web.jsonl, line {line}", {"id": f"x{line}"}) for line in (1, 3, 4, 6)
        ]
        assert {"checksums", "tokenizer", "sources"} <= set(verify(reader.dataset, stored("bytes")))
    counts = reader.manifest.counts
    assert (counts.records, counts.empty, counts.skipped, counts.filtered) == (6, 1, 1, 1)
    assert json.loads((tmp_path / "merged.skipped").read_text())["line"] == 5


def test_a_stored_folder_opens_with_its_masks():
    reader = IndexedReader(FOLDERS_1 / "chat")
    assert (rows(reader), rows(reader.mask)) == ([[97, 98], [99, 100, 101]], [[0, 1], [0, 0, 1]])
    assert "loss mask" in verify(reader.dataset, stored("sft"))


def test_a_stored_folder_can_still_grow(tmp_path):
    folder = shutil.copytree(FOLDERS_1 / "web", tmp_path / "web")
    texts = ["ab", "no", "", ["c", "d"], 5, "e", "f"]
    lines = [
        json.dumps({"text": text, "id": f"x{line}", "ok": int(text != "no")}).encode() + b"\n"
        for line, text in enumerate(texts, 1)
    ]
    inputs = {"memory://corpus/web.jsonl": lines[:6], "memory://corpus/new.jsonl": lines[6:]}
    for url, content in inputs.items():
        fsspec.filesystem("memory").pipe(url, b"".join(content))
    options = {"where": ["ok=1"], "keep_fields": ["id"], "on_bad_record": "skip", "workers": 1}
    summary = preprocess(
        list(inputs), tokenizer=stored("bytes"), output_dir=folder, append_eod=True, **options
    )
    assert (summary.parts, summary.made_parts) == (3, 1)
    assert rows(IndexedReader(folder))[-2:] == [[101, 256], [102, 256]]
