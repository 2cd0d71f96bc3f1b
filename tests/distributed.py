"""Running a function on real processes that are joined in a gloo group."""

import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path


def run_ranks(function, world_size, *arguments, timeout=120):
    """What `function(rank, *arguments)` returns on each rank, in the order of the ranks.

    `function` must be at the top level of its module, and its arguments and result must pickle.
    If a rank raises, dies or outlasts `timeout` seconds, all are killed and the test fails.
    The ranks do not see a test's monkeypatching: change their environment inside `function`.
    """
    context = multiprocessing.get_context("forkserver")
    # Imported once for all ranks of all tests, which saves each of them some ten seconds.
    context.set_forkserver_preload(["torch", "megatron.core", "megatron.core.tokenizers.text"])
    job = pickle.dumps((function, arguments))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            context.Process(target=_run_rank, args=(job, rank, world_size, folder, timeout))
            for rank in range(world_size)
        ]
        try:
            for process in ranks:
                process.start()
            _wait_for(ranks, folder, timeout)
        finally:
            for process in ranks:
                if process.pid is not None:
                    process.kill()
                    process.join()
        return [
            pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world_size)
        ]


def _wait_for(ranks, folder, timeout):
    deadline = time.monotonic() + timeout
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    while running:
        ended = wait(list(running), max(0, deadline - time.monotonic()))
        assert ended, f"Ranks {sorted(running.values())} were still running after {timeout} s."
        for rank in map(running.pop, ended):
            ranks[rank].join()
            errors = [f"Rank {path.stem}: {path.read_text()}" for path in folder.glob("*.error")]
            status = ranks[rank].exitcode
            assert status == 0, "\n".join([f"Rank {rank} exited with {status}.", *sorted(errors)])


def _run_rank(job, rank, world_size, folder, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        import torch

        torch.set_num_threads(1)
        function, arguments = pickle.loads(job)
        torch.distributed.init_process_group(
            "gloo",
            init_method=(folder / "store").as_uri(),
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=timeout),
        )
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(rank, *arguments)))
        torch.distributed.barrier()  # a rank that left early would break the others' connections
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)


def torchrun(world_size, *arguments, timeout=240, **options):
    """The finished torchrun. `arguments` are a script, or `-m` and a module, and its flags."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            output = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # it then stops its ranks, which killing it would leave running
    return subprocess.CompletedProcess(command, process.returncode, *output)
