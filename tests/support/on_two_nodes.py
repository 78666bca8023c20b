"""What needs no model, tried in one process that joins the two nodes. It prints what happened, as JSON."""

import asyncio
import json
import os
import sys

import ray

import rlkit
from rlkit.cluster.placement import Placement
from rlkit.cluster.ray import joined
from rlkit.cluster.ray.placement_group import reserved


def refusal(*overrides):
    try:
        rlkit.train([*job, *overrides])
    except rlkit.ConfigError as error:
        return str(error)


async def seated(**layout):
    """The node and the GPUs that Ray gives each worker."""

    class Sitter:
        def where(self):
            return ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()

    async with reserved(Placement("ray", "cuda", "bf16", **layout), 0, cores=0.5) as seats:
        actors = [[ray.remote(**seat)(Sitter).remote() for seat in own] for own in (seats.learners, seats.engines)]
        return [ray.get([actor.where.remote() for actor in own]) for own in actors]


if __name__ == "__main__":
    address, *job = sys.argv[1:]
    found = {"cores": refusal(f"cluster.address={address}", "cluster.learners=3")}
    os.environ.update(RAY_ADDRESS=address, RAY_JOB_CONFIG_JSON_ENV_VAR="{}")  # as `ray job submit` does
    with joined.joined_ray(address):
        found["gpus"] = refusal("cluster=ray_split", "cluster.device=cuda", "cluster.engines=4")
        found["unshared"] = refusal("output_dir=/proc/self/cwd/own")  # which is another folder in each process
        found["colocated"] = asyncio.run(seated(learners=4, engines=2, tensor_parallel=2, colocated=True))
        found["split"] = asyncio.run(seated(learners=2, engines=1, tensor_parallel=2))
    print(json.dumps(found))
