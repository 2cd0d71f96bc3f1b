"""Preprocess on two local Ray nodes, one of which is killed. Run it without a network.

python -m tests.ray_cluster FOLDER
"""

import json
import socket
import sys
from functools import partial
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

from megatok import build_tokenizer
from megatok.data.run import pipeline
from megatok.errors import RecordError


def main(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this needs a network namespace"
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    cluster = Cluster()
    try:
        cluster.add_node(**node, include_dashboard=False, _system_config=quick)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        doomed = cluster.add_node(**node)  # only now, or the driver might attach itself to this one
        cluster.wait_for_nodes()
        report = {}

        def kill_half_way(progress):
            if not report and progress.done_bytes > progress.total_bytes / 3:
                report["killed_at"] = progress.done_bytes / progress.total_bytes
                cluster.remove_node(doomed, allow_graceful=False)

        pipeline.Reading = partial(pipeline.Reading, piece_bytes=20_000)
        tok = build_tokenizer({"tokenizer_model": folder / "tokenizer"})
        run = partial(pipeline.preprocess, tokenizer=tok, executor="ray", append_eod=True)
        report["engine"] = run(folder / "in", folder / "o", progress=kill_half_way).engine
        try:
            run(folder / "bad.jsonl", folder / "bad")
        except RecordError as error:
            report["error"] = str(error)
        (folder / "report.json").write_text(json.dumps(report))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
