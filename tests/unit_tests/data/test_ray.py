import gzip
import json
import os
import socket
import sys

import pyarrow.parquet
import pytest

from megatok import MegatokError
from megatok.data import preprocess
from megatok.data.store.merge import merge
from tests.corpora import jsonl, megatron_pair, pair, sentences, write
from tests.ray_cluster import can_isolate, make_vocabularies, run_isolated
from tests.vocabularies import tokenizer


def test_a_cluster_that_loses_a_node_writes_the_same_bytes(tmp_path):
    if not os.environ.get("CI") and not can_isolate():
        pytest.skip("Ray is started only in a network namespace, and none can be made here")
    tok, texts = tokenizer("gpt2"), sentences(12_000)
    tok.save_pretrained(tmp_path / "tokenizer")
    write(tmp_path / "in/a.jsonl", jsonl(texts[:7000]))
    write(tmp_path / "in/b.jsonl.gz", gzip.compress(jsonl(texts[7000:8000]).encode()))
    table = pyarrow.table({"text": texts[8000:]})
    pyarrow.parquet.write_table(table, tmp_path / "in/c.parquet", row_group_size=200)
    write(tmp_path / "bad.jsonl", jsonl(["a", None]))
    done = run_isolated([sys.executable, "-m", "tests.ray_cluster", str(tmp_path)], timeout=280)
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["killed_at"] < 0.5
    assert report["engine"] == "gigatoken"
    assert report["largest_exchange"] < 1500  # of parts that hold some 30,000 bytes
    assert "bad.jsonl, line 2" in report["bad_record"]
    assert "must share the output folder" in report["unshared"]
    assert report["vocabularies"] == make_vocabularies(tmp_path / "in", workers=1)
    merge([str(tmp_path / "d")], str(tmp_path / "merged"))
    expected = megatron_pair(tmp_path, tok, texts, append_eod=True)
    assert pair(tmp_path / "merged") == expected
    assert pair(tmp_path / "o_text_document") == expected


@pytest.mark.parametrize("scheme", ["", "ray://"])
def test_an_address_where_nothing_listens_is_refused_before_ray_starts(
    scheme, tmp_path, monkeypatch
):
    monkeypatch.setattr("megatok.data.run.executors.ray.CONNECT_SECONDS", 0.2)
    monkeypatch.setattr("ray.init", lambda **options: pytest.fail("Ray was started"))
    corpus = write(tmp_path / "in.jsonl", jsonl(["a"]))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(MegatokError, match=r"refused.* Check --ray-address"):
            preprocess(
                corpus, tmp_path / "o", tokenizer("bytes"), executor="ray", ray_address=address
            )
