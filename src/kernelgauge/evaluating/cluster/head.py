"""A local Ray that keeps to this machine. It runs as a process of its own, until its input ends.

It prints its address. The arguments are its temporary folder, and JSON for `ray.init`.
"""

import json
import os
import shutil
import sys
from typing import Any

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds its address by a route to a public DNS server, and listens on all.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",
}
NO_TPU = {"TPU": 0.0}
"""Ray asks a cloud's metadata service about any TPU that it finds."""


def _serve(folder: str, options: dict[str, Any]) -> None:
    os.environ.update(QUIET)
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import ray
    from ray._private.node import Node

    # Even with the dashboard and the statistics off, this server asks clouds' metadata services
    # where it is. No setting stops that. Should Ray rename the method, the lookup fails here.
    server = Node.start_api_server.__name__
    # The autoscaler and the log monitor would have nothing to do, and take a second each to start.
    for start in (server, "start_monitor", "start_log_monitor"):
        setattr(Node, start, lambda *arguments, **keywords: None)
    ray.init(
        "local",
        include_dashboard=False,
        log_to_driver=False,
        resources=NO_TPU,
        object_store_memory=1 << 28,  # blobs pass through it a piece at a time
        _temp_dir=folder,
        **options,
    )
    try:
        with answer:
            answer.write(ray.get_runtime_context().gcs_address)
        sys.stdin.read()
    finally:
        ray.shutdown()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _serve(sys.argv[1], json.loads(sys.argv[2]))
