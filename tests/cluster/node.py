"""One node of a Ray cluster on loopback, until it is killed: node.py NUMBER. Node 0 is the head.

`ray start` would do, but it joins no cluster under the settings of scripts/offline.
"""

import os
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.utils import write_ray_address

# The head forks a server for each client, and gRPC's fork handlers crash a few in a hundred of them before they exec.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

head = sys.argv[1] == "0"
serving = {"gcs_server_port": 6379, "ray_client_server_port": 10001}
place = serving if head else {"gcs_address": "127.0.0.1:6379", "node_manager_port": 0}
machine = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
quiet = {"include_dashboard": False, "include_log_monitor": False, "dashboard_agent_listen_port": None}
ports = {"node_ip_address": "127.0.0.1", "min_worker_port": 0, "max_worker_port": 0}
node = Node(RayParams(**place, **machine, **quiet, **ports), head=head, shutdown_at_exit=False, spawn_reaper=False)
if head:
    write_ray_address(node.gcs_address)
print("the node is up", flush=True)
signal.pause()
