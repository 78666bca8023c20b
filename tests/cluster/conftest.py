"""One Ray, one pair of ranks and one engine serve all the tests here, since each takes many seconds to start."""

import asyncio
from contextlib import AsyncExitStack, contextmanager

import pytest

from rlkit.cluster.local_ray import local_ray
from rlkit.cluster.process import environment
from rlkit.cluster.restarts import Restarts
from tests.support import build


@pytest.fixture(scope="package")
def private_ray():
    # Nothing listens at this address. If Ray went by it, it would not start.
    with environment({"RAY_ADDRESS": "127.0.0.1:9"}), local_ray():
        yield


@contextmanager
def started(folder, learners, *, cores=0, deadline=120, restarts=3):
    """Unless it is told to, it reserves no core, because the two ranks may have them all."""
    from rlkit.cluster.ray_cluster import Layout, RayCluster

    layout = Layout(learners, 3, [], deadline, cores)
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        yield runner.run(
            stack.enter_async_context(RayCluster.start(build.spec(folder), layout, Restarts(restarts, print)))
        )
        runner.run(stack.aclose())


@pytest.fixture(scope="package")
def two_ranks(private_ray, llama):
    with started(llama, 2, cores=1) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def one_rank(private_ray, qwen):
    """Its engine holds the untied model."""
    with started(qwen, 1) as cluster:
        yield cluster
