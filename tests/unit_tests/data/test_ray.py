import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet
import pytest

from megatok import MegatokError
from megatok.data import preprocess
from tests.corpora import jsonl, megatron_pair, pair, sentences, write
from tests.vocabularies import tokenizer

# Ray probes other addresses, so it gets a network with nothing but loopback. With process ids of
# its own, all that it starts ends with it.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def can_isolate():
    try:
        return subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def test_a_cluster_that_loses_a_node_writes_the_same_bytes(tmp_path):
    if not os.environ.get("CI") and not can_isolate():
        pytest.skip("Ray is started only in a network namespace, and none can be made here")
    tok, texts = tokenizer("gpt2"), sentences(12_000)
    tok.save_pretrained(tmp_path / "tokenizer")
    write(tmp_path / "in/a.jsonl", jsonl(texts[:8000]))
    table = pyarrow.table({"text": texts[8000:]})
    pyarrow.parquet.write_table(table, tmp_path / "in/b.parquet", row_group_size=200)
    write(tmp_path / "bad.jsonl", jsonl(["a", None]))
    with tempfile.TemporaryDirectory() as home:  # short, for the paths of Ray's sockets
        scratch = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        done = subprocess.run(
            [*ISOLATED, sys.executable, "-m", "tests.ray_cluster", str(tmp_path)],
            env=os.environ | scratch,
            cwd=Path(__file__).parents[3],
            capture_output=True,
            text=True,
            timeout=280,
        )
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["killed_at"] < 0.5
    assert report["engine"] == "gigatoken"
    assert "bad.jsonl, line 2" in report["error"]
    assert pair(tmp_path / "o_text_document") == megatron_pair(
        tmp_path, tok, texts, append_eod=True
    )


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
