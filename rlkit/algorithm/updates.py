"""From a step's credit to its optimizer updates: minibatches, token weights and the learning rate."""

import math
from dataclasses import dataclass, replace

import numpy as np

from rlkit.algorithm import returns
from rlkit.algorithm.credit import Credits
from rlkit.core.context import Context, Stream, generator
from rlkit.core.protocols import Cluster, ModelName, Sample, Update
from rlkit.core.registry import Component
from rlkit.core.schedule import Schedule
from rlkit.core.settings import TrainerSettings
from rlkit.core.trace import Branch, Credit, Floats, Group, Trace

Samples = dict[Trace, list[Sample]]


def learning_rate(trainer: TrainerSettings, step: int, horizon: int) -> float:
    """A linear warm-up, then the schedule, whose last rate holds beyond the horizon. No step has a rate of 0."""
    if step <= trainer.warmup_steps:
        return trainer.lr * step / trainer.warmup_steps
    span = max(horizon - trainer.warmup_steps, 1)
    done = min(step - 1 - trainer.warmup_steps, span - 1) / span
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return trainer.lr * factors[trainer.lr_schedule]


@dataclass(frozen=True)
class UpdatePlanner:
    trainer: TrainerSettings
    aggregator: Component
    kl_coef: Schedule
    cluster: Cluster
    seed: int
    reuse_sampler_logprobs: bool  # they are the old log-probs, so no forward pass is needed for those

    async def plan(self, groups: list[Group], credits: Credits, context: Context) -> list[Update]:
        """The step's `minibatches x epochs` updates; fewer only if there are fewer traces than minibatches."""
        lr = learning_rate(self.trainer, context.step, context.limits.horizon)
        kl_coef = self.kl_coef.at(context.progress)
        context.log("lr", lr)
        context.log("kl/coef", kl_coef)

        samples = {trace: _samples(trace, given) for trace, given in credits.items()}
        minibatches = self._minibatches([[trace for trace in group if samples[trace]] for group in groups], context)
        if kl_coef:
            for trace, found in (await self._logprobs("reference", samples)).items():
                samples[trace] = [replace(s, reference_logprobs=x) for s, x in zip(samples[trace], found, strict=True)]

        # The first update meets the policy that sampled, so its own forward pass gives the old log-probs.
        later = {trace: samples[trace] for minibatch in minibatches[1:] for trace in minibatch}
        for trace, found in (await self._old_logprobs(later)).items():
            later[trace] = [replace(s, old_logprobs=x) for s, x in zip(later[trace], found, strict=True)]
        return [
            Update(await self._weighed([(later if i else samples)[trace] for trace in minibatch], context), lr, kl_coef)
            for i, minibatch in enumerate(minibatches)
        ]

    def _minibatches(self, groups: list[Group], context: Context) -> list[list[Trace]]:
        """Equal runs of consecutive traces, so that a group and its shared prompt stay together where they can."""
        rng = generator(self.seed, Stream.EPOCHS, context.step)
        minibatches = []
        for epoch in range(self.trainer.epochs):
            order = rng.permutation(len(groups)) if epoch else np.arange(len(groups))
            traces = [trace for index in order for trace in groups[index]]
            parts = np.array_split(np.arange(len(traces)), self.trainer.minibatches)
            minibatches += [[traces[index] for index in part] for part in parts if len(part)]
        return minibatches

    async def _old_logprobs(self, samples: Samples) -> dict[Trace, list[Floats]]:
        if self.reuse_sampler_logprobs:
            return {trace: [sample.sampler_logprobs for sample in own] for trace, own in samples.items()}
        return await self._logprobs("policy", samples)

    async def _logprobs(self, model: ModelName, samples: Samples) -> dict[Trace, list[Floats]]:
        flat = [sample for own in samples.values() for sample in own]
        found = iter(await self.cluster.score(model, flat) if flat else [])
        return {trace: [next(found) for _ in own] for trace, own in samples.items()}

    async def _weighed(self, traces: list[list[Sample]], context: Context) -> list[Sample]:
        """Give each token its weight in this update. The RL and cross-entropy terms are normalised apart."""
        rl = await self._weights([sum(int(np.count_nonzero(s.rl_weights)) for s in own) for own in traces], context)
        ce = await self._weights([sum(int(np.count_nonzero(s.ce_weights)) for s in own) for own in traces], context)
        return [
            replace(sample, rl_weights=sample.rl_weights * float(rl[i]), ce_weights=sample.ce_weights * float(ce[i]))
            for i, own in enumerate(traces)
            for sample in own
        ]

    async def _weights(self, token_counts: list[int], context: Context) -> Floats:
        counts, weights = np.array(token_counts), np.zeros(len(token_counts))
        if (trained := counts > 0).any():
            result = await self.aggregator.run(counts[trained], context)
            weights[trained] = returns.numbers(self.aggregator, result, int(trained.sum()), "trace")
        return weights


def _samples(trace: Trace, credits: list[Credit]) -> list[Sample]:
    samples = (_sample(branch, credit) for branch, credit in zip(trace.branches, credits, strict=True))
    return [sample for sample in samples if len(sample.targets)]


def _sample(branch: Branch, credit: Credit) -> Sample:
    ce_weights = np.zeros(len(branch.tokens)) if credit.ce_weights is None else credit.ce_weights
    targets = np.flatnonzero(credit.mask | (ce_weights != 0))
    return Sample(
        tokens=branch.tokens,
        targets=targets,
        sampled=branch.mask[targets],
        advantages=credit.advantages[targets].astype(np.float32),
        rl_weights=credit.mask[targets].astype(np.float32),
        ce_weights=ce_weights[targets].astype(np.float32),
        sampler_logprobs=branch.logprobs[targets],
    )
