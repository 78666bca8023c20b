"""Looking into real learner actors."""

import pytest
import torch

from tests.support import build, gradients
from tests.support.build import wait
from tests.support.models import tiny

STAGES = pytest.mark.parametrize("stage", [0, 1, 2, 3])


def on_ranks(cluster, function):
    """What `function(actor)` returns inside each real actor."""
    import ray

    return ray.get([actor.__ray_call__.remote(function) for actor in cluster.learners], timeout=120)


def optimizer_state(actor, key, model="policy"):
    """Adam's first moments ("exp_avg") or the fp32 master weights ("master"), whole."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    learner = actor.learners.by_name[model]
    named = {name: p for name, p in learner.policy.model.named_parameters() if p.requires_grad}
    if learner.engine.engine.zero_optimization_stage() == 0:
        state = learner.engine.optimizer.state
        return {name: (p if key == "master" else state[p][key]).detach().clone() for name, p in named.items()}
    read = safe_get_full_fp32_param if key == "master" else lambda p: safe_get_full_optimizer_state(p, key)
    return {name: read(parameter).detach().clone() for name, parameter in named.items()}


def masters(cluster):
    return torch.cat(
        [x.flatten() for x in on_ranks(cluster, lambda actor: optimizer_state(actor, "master"))[0].values()]
    )


def scale_reference(actor):
    from deepspeed.runtime.zero import GatheredParameters

    weight = actor.learners.policy.reference.model.get_input_embeddings().weight
    with GatheredParameters([weight], modifier_rank=0):
        weight.data.mul_(1.2)


def checker(cluster, folder, stage, with_reference=False, **spec):
    spec = build.spec(folder, temperature=gradients.TEMPERATURE, with_reference=with_reference, **spec)
    wait(cluster.load(spec, stage))
    reference = None
    if with_reference:
        reference = tiny.load(folder)
        reference.get_input_embeddings().weight.data *= 1.2
        on_ranks(cluster, scale_reference)
    return gradients.GradientCheck(
        cluster, lambda: on_ranks(cluster, lambda actor: optimizer_state(actor, "exp_avg"))[0], folder, reference
    )


def inside(actor, function):
    import ray

    return ray.get(actor.__ray_call__.remote(function), timeout=120)
