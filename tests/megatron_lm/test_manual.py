"""The pages of the manual that train run as written, with a tiny model for $MODEL."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

import numpy as np
import pytest
from torch.distributed.checkpoint import FileSystemReader

from tests.manual import ROOT, examples, with_tiny_model
from tests.megatron_lm.jobs import MEGATRON, PLAIN_TORCH, SCRIPT, TINY_GPT, run_script

DOCS = ROOT / "docs"
MODEL = f"{TINY_GPT} {PLAIN_TORCH} --seq-length 256 --max-position-embeddings 256 --train-iters 2"
TORCHRUN = re.compile(r"torchrun --nproc-per-node (\d) (-m megatok launch )?pretrain_gpt.py (.*)")

pytestmark = pytest.mark.skipif(MEGATRON < (0, 20), reason="older versions cannot do all of it")


@pytest.fixture(autouse=True)
def in_a_clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def commands(page):
    script = "".join(block for block in examples(page, "sh") if "megatok " in block)
    return script.replace("\\\n", "").splitlines()


def follow(page):
    """The page's jobs, and what its other commands printed, by their first two words."""
    variables, jobs, printed = {"MODEL": " ".join([*MODEL.split(), "--split 1,0,0"])}, [], {}
    for line in commands(page):
        command = Template(line).substitute(variables)
        words = shlex.split(command)
        if job := TORCHRUN.fullmatch(command):
            flags = shlex.split(job[3])
            jobs.append(run_script(SCRIPT, *flags, ranks=int(job[1]), launch=bool(job[2])))
        elif "=" in words[0]:
            name, value = words[0].split("=", 1)
            variables[name] = value
        else:
            printed[" ".join(words[:2])] = subprocess.check_output(command, shell=True, text=True)
    return jobs, printed


def test_the_jobs_of_the_training_page_run_in_order():
    jobs, _ = follow(DOCS / "training.md")
    assert [list(job.losses) for job in jobs] == [[1, 2], [1, 2], [3], [1, 2], [1, 2]]


def test_the_walk_through_goes_from_raw_text_to_a_fine_tuned_model():
    jobs, printed = follow(DOCS / "walkthrough.md")
    assert [list(job.losses) for job in jobs] == [[1, 2], [3, 4], [1, 2]]
    traced = printed["megatok trace"]
    assert re.findall(r"^sample (\d+)", traced, re.MULTILINE) == ["8", "9", "10", "11"]
    assert '"url": "https://example.org/' in traced


def test_a_grown_vocabulary_trains_on_its_blend(tmp_path):
    (job,), _ = follow(with_tiny_model(DOCS / "new-language.md", tmp_path))
    assert list(job.losses) == [1, 2]
    assert np.max([batch["tokens"] for batch in job.batches]) >= 49_152
    saved = FileSystemReader("out/megatron/iter_0000002").read_metadata().state_dict_metadata
    assert saved["embedding.word_embeddings.weight"].size[0] == 49_408  # as the page says
