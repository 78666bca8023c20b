"""Starting a Ray that talks to nothing but this machine."""

import logging
import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from rlkit.cluster.process import environment, kill_all, usable_cores, with_descendants

PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps the node on 127.0.0.1
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # Daemons and workers have different homes, so the token cannot be a file in one. Ray reads it once in a process.
    "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
}


def init_ray(address: str, **options: Any) -> None:
    """Quietly, and without Ray's handler of SIGTERM, which would exit at once."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR, **options)
    if signal.getsignal(signal.SIGTERM) is not handler:
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def local_ray(gpus: int = 0) -> Iterator[None]:
    """A new Ray on loopback, whatever RAY_ADDRESS says. A Ray that this process has already joined is used as it is."""
    with environment(PRIVATE):
        import ray
        from ray._private import ray_constants

    if ray.is_initialized():
        yield
        return
    with tempfile.TemporaryDirectory(prefix="rlkit-ray-") as home:
        # Without this file in HOME, Ray's daemons query cloud metadata addresses, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        python_path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
        workers = {"env_vars": {"HOME": str(Path.home()), "PYTHONPATH": python_path}}
        # Ray read this from the environment when it was first imported, which may have been before now.
        clusters_were_enabled, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        others = set(psutil.Process().children())
        daemons: set[psutil.Process] = set()
        try:
            with environment({**PRIVATE, "HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
                init_ray("local", num_cpus=usable_cores(), num_gpus=gpus, include_dashboard=False, runtime_env=workers)
            daemons = set(psutil.Process().children()) - others
            yield
        finally:
            everything = with_descendants(daemons)
            ray.shutdown()
            kill_all(everything)  # Ray's agents outlive it
            ray_constants.ENABLE_RAY_CLUSTER = clusters_were_enabled
