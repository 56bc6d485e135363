"""One more node for a Ray on loopback, until its input ends. `ray start` would look outward."""

import os
import sys

from kernelgauge.evaluating.cluster.head import NO_TPU, QUIET

if __name__ == "__main__":
    os.environ.update(QUIET)
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    parameters = RayParams(
        gcs_address=sys.argv[1],
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=int(sys.argv[2]),
        resources=NO_TPU,
        object_store_memory=1 << 27,
        include_log_monitor=False,
    )
    Node(parameters, head=False)
    print("joined", flush=True)
    sys.stdin.read()
