"""Joining a Ray cluster that is already running, and finding out what its nodes have."""

import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlkit.cluster.hardware import Node, this_machine
from rlkit.cluster.ray.local import init_ray
from rlkit.core.errors import ConfigError
from rlkit.core.hub import Unavailable
from rlkit.core.memory import first_sentences

T = TypeVar("T")
CONNECT_SECONDS = 5
ANSWER_SECONDS = 120
SHARED_SECONDS = 10  # that a network file system is given to show a new file


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """A Ray that this process has already joined is used as it is."""
    if ray.is_initialized():
        yield
        return
    try:
        if address != "auto":  # Ray itself would go on trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host, int(port)), CONNECT_SECONDS).close()
        init_ray(address)
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise Unavailable(
            f"cluster.address: cannot join a Ray at {address} ({first_sentences(error)}). Run this on one of its "
            "nodes, with its RAY_AUTH_TOKEN if it has one."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def survey(address: str) -> list[Node]:
    with joined_ray(address):
        nodes = _nodes()
        with_gpus = {key: node for key, node in nodes.items() if node.gpus}
        # Otherwise Ray may hide the GPUs from a task that has reserved none.
        seeing = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        found = _on_each(with_gpus, this_machine, runtime_env=seeing)
        for key, own in found.items():
            nodes[key] = replace(nodes[key], gpu_bytes=own.gpu_bytes, host_bytes=own.host_bytes)
        return list(nodes.values())


def check_shared(address: str, output_dir: Path, models: dict[str, Path], *, on_gpus: bool) -> None:
    """Every rank writes its part of a checkpoint, and every worker reads the models from their folders."""
    mark, token = output_dir.absolute() / ".shared", secrets.token_hex(8)
    mark.write_text(token)
    try:
        with joined_ray(address):
            nodes = {key: node for key, node in _nodes().items() if (node.gpus if on_gpus else node.cores)}
            unseen = _on_each(nodes, partial(_unseen, mark, token, models))
    finally:
        mark.unlink()
    for key, folder in {"output_dir": mark.parent, **models}.items():
        if blind := [nodes[node].name for node, keys in unseen.items() if key in keys]:
            raise ConfigError(
                f"{key}: {len(blind)} of {len(nodes)} nodes do not see {folder} ({', '.join(blind[:8])}). It must be "
                "on a file system that all share, at the same path"
                + ("." if key == "output_dir" else "; for a model from the hub, HF_HOME says where.")
            )


def _unseen(mark: Path, token: str, models: dict[str, Path]) -> list[str]:
    def is_marked() -> bool:
        with suppress(OSError):
            return mark in mark.parent.iterdir() and mark.read_text() == token  # a listing renews NFS's cache
        return False

    deadline = time.monotonic() + SHARED_SECONDS
    while not is_marked() and time.monotonic() < deadline:
        time.sleep(0.5)
    unseen = [key for key, folder in models.items() if not (folder / "config.json").exists()]
    return unseen if is_marked() else ["output_dir", *unseen]


def _nodes() -> dict[str, Node]:
    def described(node: dict[str, Any]) -> Node:
        cores, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        return Node(node["NodeManagerAddress"], cores, gpus)

    return {node["NodeID"]: described(node) for node in ray.nodes() if node["Alive"]}


def _on_each(nodes: dict[str, Node], function: Callable[[], T], **options: Any) -> dict[str, T]:
    task, found = ray.remote(num_cpus=0, **options)(lambda: function()), {}
    places = {key: NodeAffinitySchedulingStrategy(key, False) for key in nodes}
    calls = {key: task.options(scheduling_strategy=place).remote() for key, place in places.items()}
    for key, call in calls.items():
        try:
            found[key] = ray.get(call, timeout=ANSWER_SECONDS)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise Unavailable(
                f"cluster.address: the node {nodes[key].name} cannot run rlkit ({cause}). Each needs rlkit[cluster]."
            ) from None
    return found
