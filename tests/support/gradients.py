"""A hard batch, and the check of a back end's gradient on it against the naive one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rlkit.cluster.embedded import EmbeddedCluster
from rlkit.config.settings import LoraSettings
from tests.support import build, naive, runs
from tests.support.models import tiny

AGGREGATORS = ["token_mean", "sequence_mean", "constant", "sequence_sum"]
TEMPERATURE = 0.7
BETA = 0.3
TAUGHT = {"sft", "dpo", "opd", "opsd", "echo"}  # by another model or by an environment, so they have tests of their own
PRESETS = sorted({path.stem for path in (runs.ROOT / "conf/algorithm").glob("*.yaml")} - TAUGHT)
RECIPES = {preset: [f"algorithm={preset}"] for preset in PRESETS} | {
    "stabilised": [
        "algorithm.weighters={top_entropy:{fraction:0.5},entropy:{sigma:1}}",
        "algorithm.entropy.coef=0.1",
        "algorithm.kl.coef=0.3",
        "algorithm.mismatch.level=sequence",
    ]
}


def hard_batch(model, seed=0, lengths=((1, 2, 230, 17), (3, 3, 60, 9), (5, 1))):
    """Very unequal lengths, prompts and responses that begin alike, twins, the pad id inside, and far off policy."""
    rng = np.random.default_rng(seed)

    def tokens(count):
        return rng.integers(model.config.vocab_size, size=count).tolist()

    preamble, groups, rows = [*tokens(6), tiny.EOS], [], []
    for number, sizes in enumerate(lengths):
        prompt, opening = preamble + tokens([3, 40, 1][number]), tokens(3)
        rewards = rng.random(len(sizes)).tolist()
        members = [
            naive.Row(prompt, (opening + tokens(size))[:size], advantage)
            for size, advantage in zip(sizes, naive.advantages(rewards), strict=True)
        ]
        for row, exact in zip(members, naive.logprobs(model, members, TEMPERATURE), strict=True):
            row.old = (exact.detach().numpy() + rng.normal(0, 1.2, len(exact))).astype(np.float32).tolist()
        groups.append(
            [build.trace(r, row.prompt, row.response, row.old) for r, row in zip(rewards, members, strict=True)]
        )
        rows += members
    return groups, rows


def off_policy_update(cluster, groups, aggregator="token_mean", beta=0.0):
    """The second epoch's update, whose old log-probs are the batch's. Its learning rate is 0."""
    overrides = ["trainer.minibatches=1", "trainer.epochs=2", "trainer.lr=0"]
    return build.updates(
        cluster, groups, *overrides, f"algorithm.aggregator={aggregator}", f"algorithm.kl.coef={beta}"
    )[1]


def moments_of(embedded, model="policy"):
    """A function that reads Adam's first moments."""
    learner = embedded.learners.by_name[model]
    named, state = dict(learner.policy.model.named_parameters()), learner.engine.optimizer.state
    return lambda: {
        name: state[parameter]["exp_avg"].cpu().clone() for name, parameter in named.items() if parameter.requires_grad
    }


class GradientCheck:
    """Reads the gradient that the optimizer really consumed, from the change in Adam's first moment."""

    def __init__(self, cluster, read_moments, folder, reference=None):
        self.cluster, self.read_moments, self.model, self.reference = (
            cluster,
            read_moments,
            tiny.load(folder),
            reference,
        )
        self.moments = {name: torch.zeros_like(parameter) for name, parameter in self.model.named_parameters()}

    def apply(self, update):
        outcome = build.wait(self.cluster.update(update))
        before, self.moments = self.moments, self.read_moments()
        return outcome, {name: (moment - 0.9 * before[name]) / 0.1 for name, moment in self.moments.items()}

    def check(self, aggregator, rearrange=lambda samples: samples, tolerance=1e-4, **batch):
        groups, rows = hard_batch(self.model, **batch)
        beta = BETA if self.reference else 0.0
        update = off_policy_update(self.cluster, groups, aggregator, beta)
        outcome, found = self.apply(replace(update, samples=rearrange(update.samples)))
        limit = build.LIMITS.max_response_tokens
        loss = naive.loss(
            self.model, rows, aggregator, temperature=TEMPERATURE, reference=self.reference, beta=beta, limit=limit
        )
        expected = naive.gradient(self.model, loss)
        naive.assert_same_gradient(found, expected, tolerance)
        assert outcome.totals.loss == pytest.approx(loss.item(), rel=tolerance, abs=1e-6)
        assert outcome.grad_norm == pytest.approx(naive.norm(expected), rel=tolerance)
        return outcome


LORA = LoraSettings(rank=4, alpha=12, targets="all-linear")


def move_adapters(learner):
    """New adapters add nothing, and half of them then have no gradient. Returns their new values."""
    generator, moved = torch.Generator().manual_seed(0), {}
    for name in learner.policy.trained:
        moved[name] = 0.05 * torch.randn(learner.policy.shapes[name], generator=generator)
        learner.engine.write(learner.policy.model.get_parameter(name), "weight", moved[name])
    return moved


def lora_check(cluster, read_moments, folder, adapters):
    """Against peft's model with these adapters, and with the model that has none as the reference."""
    check = GradientCheck(cluster, read_moments, folder, tiny.load(folder))
    check.model = tiny.with_adapters(folder, LORA).get_base_model()
    assert not check.model.load_state_dict(adapters, strict=False).unexpected_keys
    check.moments = {name: torch.zeros_like(adapter) for name, adapter in adapters.items()}
    return check


def recipe_spec(folder, recipe, budget=4096):
    algorithm = build.algorithm(*RECIPES[recipe])
    parts = {"objective": algorithm.objective, "critic": algorithm.critic}
    return build.spec(folder, temperature=TEMPERATURE, with_reference=True, micro_batch_tokens=budget, **parts)


def recipe_moments(cluster, folder, recipe, start, moments):
    """By model, Adam's first moments after a step from the checkpoint `start`, whose learning rates are 0."""
    build.wait(cluster.restore(start))
    groups, overrides = hard_batch(tiny.load(folder), 1)[0], [*RECIPES[recipe], "trainer.minibatches=1"]
    updates = build.updates(cluster, groups, *overrides, reuse_sampler_logprobs=False)
    for update in updates:
        off_policy = [replace(sample, old_logprobs=sample.sampler_logprobs * 0.9) for sample in update.samples]
        build.wait(cluster.update(replace(update, samples=off_policy, lr=0)))
    return {update.model: moments(update.model) for update in updates}


def embedded_moments(folder, recipe, start, budget=4096):
    cluster = EmbeddedCluster(recipe_spec(folder, recipe, budget), "cpu")
    return recipe_moments(cluster, folder, recipe, start, lambda model: moments_of(cluster, model)())


def make_start(folder, start):
    """A checkpoint whose policy is not the reference, whose critic's head is not 0, and whose moments are 0."""
    cluster = EmbeddedCluster(recipe_spec(folder, "ppo"), "cpu")
    torch.manual_seed(0)
    for learner in cluster.learners.by_name.values():
        for parameter in learner.policy.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)
    build.wait(cluster.save(start))
    return start
