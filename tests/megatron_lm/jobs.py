"""Running whole Megatron jobs, on real processes.

Where there are GPUs, each rank gets one, and they talk over NCCL. Elsewhere, or with
CUDA_VISIBLE_DEVICES empty, simulated CUDA keeps the tensors on the CPU.

With MEGATRON_LM set to a checkout, its pretrain_gpt.py takes the place of our pretrain.py.
"""

import multiprocessing
import os
import pickle
import re
import runpy
import signal
import socket
import sysconfig
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from operator import itemgetter
from pathlib import Path

import pytest
import torch

CHECKOUT = os.environ.get("MEGATRON_LM")
SCRIPT = Path(CHECKOUT, "pretrain_gpt.py") if CHECKOUT else Path(__file__).with_name("pretrain.py")
_CORE = Path(CHECKOUT or sysconfig.get_path("purelib"), "megatron", "core")
MEGATRON = itemgetter("MAJOR", "MINOR")(runpy.run_path(str(_CORE / "package_info.py")))
"""The version that the jobs run on."""
GPUS = torch.cuda.device_count()
TIMEOUT = 300 if GPUS else 120
SEQUENCE_LENGTH = 64
GLOBAL_BATCH_SIZE = 4

TINY_GPT = f"""
    --num-layers 2 --hidden-size 16 --num-attention-heads 2
    --seq-length {SEQUENCE_LENGTH} --max-position-embeddings {SEQUENCE_LENGTH}
    --micro-batch-size 1 --global-batch-size {GLOBAL_BATCH_SIZE}
    --lr 1e-2 --lr-decay-style constant --lr-decay-iters 100 --override-opt-param-scheduler
    --attention-dropout 0 --hidden-dropout 0
    --log-interval 1 --eval-interval 1000 --eval-iters 0 --save-interval 1000
"""
PLAIN_TORCH = f"""
    --distributed-backend {"nccl --deterministic-mode" if GPUS else "gloo"}
    --transformer-impl local --use-cpu-initialization --num-workers 0
    --no-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-rope-fusion
    --no-persist-layer-norm --no-gradient-accumulation-fusion --no-one-logger
"""


@dataclass
class Job:
    log: str
    """What the ranks printed, one after the other."""
    batches: list[dict]
    """The `tokens` and `labels` of each micro-batch that the last rank trained on."""

    @property
    def losses(self):
        """The loss of each iteration, by its number, to the seven digits that Megatron prints."""
        found = re.findall(r" iteration +(\d+)/.*lm loss: (\S+)", self.log)
        return {int(iteration): float(loss) for iteration, loss in found}

    @property
    def error(self):
        """The line with which megatok stopped the job."""
        found = re.search(r"^megatok: error: (.*)", self.log, re.MULTILINE)
        assert found, self.log[-5000:]
        return found[1]


def train(*flags, steps=2, tp=1, pp=1, dp=1, launch=True, fails=False):
    """Trains a tiny GPT up to iteration `steps`. `flags` come last, and so override the others."""
    plan = ["--train-iters", steps]
    plan += ["--tensor-model-parallel-size", tp, "--pipeline-model-parallel-size", pp]
    if "--train-data-path" not in flags:
        plan += ["--split", "1,0,0"]
    flags = [*TINY_GPT.split(), *PLAIN_TORCH.split(), *plan, *flags]
    return run_script(SCRIPT, *flags, ranks=tp * pp * dp, launch=launch, fails=fails)


def run_script(script, *flags, ranks=1, launch=True, fails=False):
    """Runs a script as torchrun does: when one rank fails, the others are stopped."""
    command = [str(each) for each in (script, *flags)]
    if launch:
        command.insert(0, "launch")
    need_devices(ranks)
    context = multiprocessing.get_context("spawn" if GPUS else "forkserver")  # CUDA cannot fork
    context.set_forkserver_preload(["tests.megatron_lm.rank"])
    with tempfile.TemporaryDirectory() as folder:
        reports = [Path(folder, str(rank)) for rank in range(ranks)]
        processes = [
            context.Process(target=_run_rank, args=(command, environment, report))
            for environment, report in zip(_environments(ranks), reports, strict=True)
        ]
        outcome = _run_all(processes)
        log = "".join(path.read_text() for path in sorted(Path(folder).glob("*.log")))
        assert outcome == ("failed" if fails else "finished"), f"The job {outcome}:\n{log[-6000:]}"
        batches = [] if fails else pickle.loads(Path(f"{reports[-1]}.batches").read_bytes())
        return Job(log, batches)


def need_devices(ranks):
    if 0 < GPUS < ranks:  # NCCL puts no two ranks on one GPU
        pytest.skip(f"it needs {ranks} GPUs; with CUDA_VISIBLE_DEVICES empty it runs on CPUs")


def _environments(ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return [
        {**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank if GPUS else 0)}
        for rank in range(ranks)
    ]


def _run_rank(*arguments):
    from tests.megatron_lm import rank

    os.setsid()  # so that its children can be ended with it
    rank.run(*arguments)


def _run_all(processes):
    running = {}
    try:
        for process in processes:
            process.start()
            running[process.sentinel] = process
        deadline = time.monotonic() + TIMEOUT
        while running:
            ended = wait(list(running), max(0, deadline - time.monotonic()))
            if not ended:
                return f"hung for {TIMEOUT} s"
            for process in map(running.pop, ended):
                process.join()
                if process.exitcode:
                    return "failed"
        return "finished"
    finally:
        for process in running.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
