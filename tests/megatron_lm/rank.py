"""One rank of a test's job. Importing this takes seconds, so ranks are forked after it."""

import os
import pickle
import runpy
import sys
from contextlib import suppress
from multiprocessing import get_context, set_start_method
from pathlib import Path
from types import SimpleNamespace

os.environ.update(TORCHDYNAMO_DISABLE="1", CUDA_DEVICE_MAX_CONNECTIONS="1", OMP_NUM_THREADS="1")
if checkout := os.environ.get("MEGATRON_LM"):
    sys.path.insert(0, checkout)

import torch

if torch.cuda.device_count():  # what --deterministic-mode asks for, so that losses can be compared
    os.environ.update(
        NCCL_ALGO="Ring", CUBLAS_WORKSPACE_CONFIG=":4096:8", NVTE_ALLOW_NONDETERMINISTIC_ALGO="0"
    )
else:
    import tests.megatron_lm.simulated_cuda

import tests.megatron_lm.plain_torch  # noqa: F401

# isort: split
from megatron.core.models.gpt import GPTModel
from megatron.training import training

import megatok.tools.megatron.hooks  # noqa: F401
from megatok.tools import cli

with suppress(ImportError):  # up to 0.20, saving spawns a process that imports everything again
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async.mp = SimpleNamespace(get_context=lambda _: get_context("fork"))


def run(command, environment, report):
    """Runs `python COMMAND`, or `megatok COMMAND` if that starts with "launch"."""
    os.environ.update(environment)
    set_start_method("fork", force=True)  # for a data loader's workers, as under torchrun
    with Path(f"{report}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    batches = record_batches()
    log_each_steps_own_loss()
    try:
        if command[0] == "launch":
            sys.exit(cli.main(command))
        sys.argv = command
        sys.path.insert(0, str(Path(command[0]).parent))
        runpy.run_path(command[0], run_name="__main__")
    finally:  # Megatron too may end the process, as with --exit-interval
        Path(f"{report}.batches").write_bytes(pickle.dumps(batches))


def log_each_steps_own_loss():
    """Some versions print the mean of a run's first two losses in place of the second."""
    log = training.training_log

    def logging_afresh(losses, totals, *arguments, **options):
        totals.clear()
        return log(losses, totals, *arguments, **options)

    training.training_log = logging_afresh


def record_batches():
    """A list that gains the tokens and labels of each micro-batch that the model trains on."""
    batches, forward = [], GPTModel.forward

    def recording(model, tokens, *arguments, labels, **options):
        if model.training:
            given = {"tokens": tokens, "labels": labels}
            batches.append({k: v.tolist() for k, v in given.items() if torch.is_tensor(v)})
        return forward(model, tokens, *arguments, labels=labels, **options)

    GPTModel.forward = recording
    return batches


if __name__ == "__main__":  # `torchrun -m megatok`, but with what this module installs
    log_each_steps_own_loss()
    sys.exit(cli.main())
