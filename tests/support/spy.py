"""A plugin that writes down, in `calls.jsonl`, what the driver asks of Ray's workers."""

import json
from pathlib import Path

import ray

from rlkit.cluster.ray.cluster import RayCluster
from rlkit.cluster.vllm.engine import VllmEngine

call, update = VllmEngine.call, RayCluster.update


def note(what, actors):
    nodes = ray.get([actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id()) for actor in actors])
    with Path("calls.jsonl").open("a") as file:
        file.write(json.dumps([what, nodes]) + "\n")


async def noted_call(engine, method, *arguments):
    result = await call(engine, method, *arguments)
    note(method, [engine.actor])
    return result


async def noted_update(cluster, *arguments):
    result = await update(cluster, *arguments)
    note("update", cluster.learners)
    return result


VllmEngine.call, RayCluster.update = noted_call, noted_update
