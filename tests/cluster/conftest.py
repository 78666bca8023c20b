"""One Ray, one pair of ranks and one engine serve all the tests here, since each takes many seconds to start."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from rlkit.cluster.local_ray import local_ray
from rlkit.cluster.process import environment
from tests.support import build


@pytest.fixture(scope="package")
def private_ray():
    # Nothing listens at this address. If Ray went by it, it would not start.
    with environment({"RAY_ADDRESS": "127.0.0.1:9"}), local_ray():
        yield


@pytest.fixture(scope="package")
def two_ranks(private_ray, llama):
    from rlkit.cluster.ray_cluster import RayCluster

    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        yield runner.run(stack.enter_async_context(RayCluster.start(build.spec(llama), 2, 3, [])))
        runner.run(stack.aclose())


@pytest.fixture(scope="package")
def one_rank(private_ray, qwen, tmp_path_factory):
    """Its engine holds the untied model. It reserves no core, because the two ranks may have them all."""
    import ray

    from rlkit.cluster.learner_actor import LearnerActor
    from rlkit.cluster.ray_cluster import RayCluster
    from rlkit.cluster.vllm_actor import VllmActor

    learner, engine = (ray.remote(num_cpus=0)(actor).remote() for actor in (LearnerActor, VllmActor))
    cluster, loading = (
        RayCluster([learner], engine, tmp_path_factory.mktemp("scratch")),
        engine.load.remote(build.spec(qwen).for_sampler(), 1),
    )
    build.wait(cluster.join([]))
    ray.get(loading)
    yield cluster
    ray.get(engine.shutdown.remote())
