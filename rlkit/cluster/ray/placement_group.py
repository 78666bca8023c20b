"""Reserving a place for every worker at once, so that a run has all that it needs or holds nothing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlkit.cluster.placement import Placement
from rlkit.core.errors import ConfigError

WAIT_SECONDS = 20  # for what the workers before a restart are giving back
ActorOptions = dict[str, Any]  # the options of a Ray actor


@dataclass(frozen=True)
class Reservation:
    learners: list[ActorOptions]
    engines: list[ActorOptions]  # the policy's, then the named models'


@asynccontextmanager
async def reserved(placement: Placement, named: int, cores: float = 1) -> AsyncIterator[Reservation]:
    """Each learner has `cores`. A bundle lies within one node, so colocated an engine shares one with its learners."""
    parallel, gpu = placement.tensor_parallel, int(placement.on_gpus)
    together = parallel if placement.colocated else 1
    bundles = [{"CPU": cores * together, "GPU": gpu * together} for _ in range(placement.learners // together)]
    engines = []  # for each its bundle, and the GPUs that it has to itself
    for number in range(placement.engines + named):
        if gpu and not (placement.colocated and number < placement.engines):
            engines.append((len(bundles), parallel))
            bundles.append({"GPU": parallel})
        else:
            engines.append((number % len(bundles), 0))
    group = ray.util.placement_group([{key: n for key, n in bundle.items() if n} for bundle in bundles], "PACK")

    def actor_options(bundle: int, cpus: float, gpus: int) -> ActorOptions:
        strategy = PlacementGroupSchedulingStrategy(group, bundle)
        return {"num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": strategy}

    try:
        if not await asyncio.to_thread(group.wait, WAIT_SECONDS):
            need = {key: sum(bundle.get(key, 0) for bundle in bundles) for key in ("CPU", "GPU")}
            free = ray.available_resources()
            raise ConfigError(
                f"cluster: the run needs {need['CPU']:g} CPU cores and {need['GPU']:g} GPUs, in groups of up to "
                f"{parallel} on one node, and Ray has {free.get('CPU', 0):g} and {free.get('GPU', 0):g} free. Wait "
                "for its other jobs, or ask for fewer."
            )
        learners = [actor_options(rank // together, cores, gpu) for rank in range(placement.learners)]
        yield Reservation(learners, [actor_options(bundle, 0, gpus) for bundle, gpus in engines])
    finally:
        ray.util.remove_placement_group(group)
