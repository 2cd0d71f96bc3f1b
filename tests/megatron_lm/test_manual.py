"""The jobs of docs/training.md run as written, with a tiny model for $MODEL."""

import re
import shlex
import shutil
from pathlib import Path
from string import Template

import pytest

from tests.megatron_lm.jobs import MEGATRON, ON_CPUS, SCRIPT, TINY_GPT, run_script

ROOT = Path(__file__).parents[2]
MODEL = f"{TINY_GPT} {ON_CPUS} --seq-length 256 --max-position-embeddings 256 --train-iters 2"
TORCHRUN = re.compile(r"torchrun --nproc-per-node (\d) (-m megatok launch )?pretrain_gpt.py (.*)")


def commands():
    page = (ROOT / "docs" / "training.md").read_text()
    blocks = re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    jobs = "".join(block for block in blocks if "pretrain_gpt.py" in block)
    return jobs.replace("\\\n", "").splitlines()


@pytest.mark.skipif(MEGATRON < (0, 20), reason="the page uses what only newer versions can do")
def test_the_jobs_of_the_manual_run_in_order(run, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    variables, steps = {"MODEL": " ".join([*MODEL.split(), "--split 1,0,0"])}, []
    for line in commands():
        command = Template(line).substitute(variables)
        first, *words = shlex.split(command)
        if job := TORCHRUN.fullmatch(command):
            flags = shlex.split(job[3])
            steps += run_script(SCRIPT, *flags, ranks=int(job[1]), launch=bool(job[2])).losses
        elif first == "megatok":
            run(*words)
        elif first == "echo":
            text, _, file = words
            Path(file).write_text(f"{text}\n")
        else:
            name, value = first.split("=", 1)
            variables[name] = value
    assert steps == [1, 2, 1, 2, 3, 1, 2, 1, 2]
