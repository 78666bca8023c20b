"""A Ray of two nodes on loopback, for as long as standard input stays open. Each claims a core and two GPUs."""

import http.server
import os
import sys
import threading
from pathlib import Path

if __name__ == "__main__":
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    # Such a cluster posts one report even with statistics off.
    sink = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = f"http://127.0.0.1:{sink.server_port}"

    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "num_gpus": 2, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    cluster.add_node(**node)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
