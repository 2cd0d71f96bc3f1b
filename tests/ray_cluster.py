"""Ray on this machine alone. As a script, it preprocesses on two nodes and kills one of them.

Ray probes other addresses, so whatever starts it goes through `run_isolated`.
"""

import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

# A network with nothing but loopback. With process ids of its own, all that it starts ends with it.
_UNSHARE = "unshare --map-root-user --net --pid --fork --kill-child --mount-proc"
_ISOLATED = [*_UNSHARE.split(), "sh", "-c", 'ip link set lo up && "$@"', "sh"]


def can_isolate():
    try:
        return subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def run_isolated(command, **options):
    with tempfile.TemporaryDirectory() as home:  # short, for the paths of Ray's sockets
        scratch = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        return subprocess.run(
            [*_ISOLATED, *command],
            env=os.environ | scratch,
            cwd=Path(__file__).parents[1],
            capture_output=True,
            text=True,
            **options,
        )


@contextmanager
def cluster_of(cpus):
    """Connects to a new cluster of one node, and gives the cluster and a function to add more."""
    import ray
    from ray.cluster_utils import Cluster

    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this needs run_isolated"
    cluster = Cluster()
    add_node = partial(
        cluster.add_node, num_cpus=cpus, node_ip_address="127.0.0.1", object_store_memory=100 << 20
    )
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    try:
        add_node(include_dashboard=False, _system_config=quick)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        yield cluster, add_node
    finally:
        ray.shutdown()
        cluster.shutdown()


def make_vocabularies(corpus, **running):
    from megatok.vocabulary import compare, extend, train_bpe

    trained = train_bpe(corpus, vocab_size=270, **running).tokenizer
    extended = extend(trained, corpus, new_tokens=10, **running).tokenizer
    [measures] = compare({"extended": extended}, {"corpus": corpus}, **running)
    return [extended.fingerprint, repr(measures)]


def main(folder):
    from megatok import MegatokError, build_tokenizer
    from megatok.data import preprocess
    from megatok.data.run.executors.ray import RayExecutor

    def weighed(executor, assignment, report):
        future = submit(executor, assignment, report)
        traffic.append((assignment, future))
        return future

    def kill_a_node(progress):
        if not report and progress.done_bytes > progress.total_bytes / 3:
            report["killed_at"] = progress.done_bytes / progress.total_bytes
            cluster.remove_node(doomed, allow_graceful=False)

    def failure(*arguments, **options):
        try:
            run(*arguments, **options)
        except MegatokError as error:
            return str(error)

    report, traffic = {}, []
    submit, RayExecutor.submit = RayExecutor.submit, weighed
    tok = build_tokenizer({"tokenizer_model": folder / "tokenizer"})
    run = partial(preprocess, tokenizer=tok, executor="ray", append_eod=True, part_bytes=30_000)
    with cluster_of(cpus=1) as (cluster, add_node):
        doomed = add_node()  # only now, or the driver might attach itself to this one
        cluster.wait_for_nodes()
        report["engine"] = run(folder / "in", output_dir=folder / "d", progress=kill_a_node).engine
        messages = [pickle.dumps((assignment, future.result())) for assignment, future in traffic]
        report["largest_exchange"] = max(map(len, messages))
        report["bad_record"] = failure(folder / "bad.jsonl", output_dir=folder / "bad")

        # Through this descriptor the driver sees the folder, and the nodes do not.
        private = f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}"
        run(folder / "in", f"{private}/o", part_bytes=300_000)
        report["unshared"] = failure(folder / "in", output_dir=f"{private}/unshared")
        report["vocabularies"] = make_vocabularies(folder / "in", executor="ray")
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
