"""The three facts that a run's numbers rest on, measured on its own parts."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rlkit.algorithm.updates import UpdatePlanner
from rlkit.cluster.oom_retry import OomRetry
from rlkit.cluster.restarts import Restarts
from rlkit.core.context import Context
from rlkit.core.errors import RunError
from rlkit.core.interrupts import StopSignal
from rlkit.core.protocols import BatchLimits, Request, Sample, Sampling, Update
from rlkit.core.trace import Branch, Floats, Group
from rlkit.data.templating.rendering import Prompt
from rlkit.records.checkpoint.resume import ResumeState
from rlkit.records.folder import RunFolder
from rlkit.records.logger import Logger
from rlkit.records.terminal import Terminal
from rlkit.rollout.examples import DataBatches
from rlkit.rollout.runner import RolloutRunner
from rlkit.run.assembly import assemble
from rlkit.run.models import started
from rlkit.run.plan import Plan
from rlkit.run.trial import audit

PROMPTS, SAMPLES, TOKENS = 2, 4, 32
GAP = {"fp32": 1e-3, "bf16": 0.05}  # in the mean log-prob
SPLIT = {"fp32": 1e-3, "bf16": 0.05}  # relative, in the gradient's norm
RATES = (1e-5, 1e-4, 1e-3, 1e-2)


@dataclass(frozen=True)
class CheckResult:
    claim: str
    holds: bool
    evidence: str


async def run_checks(plan: Plan, terminal: Terminal, scratch: Path) -> list[CheckResult]:
    async with started(plan, Restarts(0, terminal.warn), terminal, scratch / "cluster") as running:
        audit.show(await audit.audit(plan, running.models), terminal)
        stop = StopSignal()
        logger = Logger(RunFolder(scratch), terminal, stop, None, plan.algorithm.whitens_noise)
        loop = assemble(plan, running, logger, ResumeState({}, plan.settings.trainer.steps), stop)
        context = Context(1, replace(loop.steps.limits, prompts_per_step=PROMPTS), np.random.default_rng(0))
        if isinstance(loop.rollouts, DataBatches):  # training samples nothing
            groups = (await loop.rollouts.collect(context)).kept
            return [await _Checks(plan, running.cluster, loop.planner, context, []).split(groups)]
        prompts = [loop.rollouts.order.draw().prompt for _ in range(PROMPTS)]
        checks = _Checks(plan, running.cluster, loop.planner, context, prompts)
        agreement = await checks.agreement()
        return [agreement, await checks.split(await checks.episodes(loop.rollouts.runner)), await checks.arrival()]


@dataclass
class _Checks:
    plan: Plan
    cluster: OomRetry
    planner: UpdatePlanner
    context: Context
    prompts: list[Prompt]

    async def agreement(self) -> CheckResult:
        gap, most = await self._gap(await self._sampled()), GAP[self.plan.placement.precision]
        evidence = f"log-probs differ by {gap:.1e} (at most {most:g})"
        return CheckResult("Sampler and learner agree", gap <= most, evidence)

    async def split(self, groups: list[Group]) -> CheckResult:
        cluster, update = self.cluster, await self._update(groups)
        usual, results = cluster.limits, []
        for limits in (usual, BatchLimits(usual.max_sequences, 1)):
            await cluster.resize(limits)
            results.append(await cluster.update(update))
        await cluster.resize(usual)
        (a, b), most = (result.grad_norm for result in results), SPLIT[self.plan.placement.precision]
        evidence = f"its norm is {a:.6g} at {usual.micro_batch_tokens} tokens a pass, and {b:.6g} at one trace a pass"
        if a == b == 0:
            evidence = "it is 0, so nothing was shown"
        holds = 0 < a < math.inf and abs(a - b) <= most * a
        return CheckResult("The gradient does not depend on the split", holds, evidence)

    async def arrival(self) -> CheckResult:
        """The sampler has these prompts in its cache by now."""
        cluster, most = self.cluster, GAP[self.plan.placement.precision]
        old = await self._sampled()
        before = await self._scored(old)
        unlearn = [replace(sample, ce_weights=sample.ce_weights - 1) for sample in map(Sample.of, old)]
        for lr in RATES:
            await cluster.update(Update(unlearn, lr))
            if (moved := float(np.abs(await self._scored(old) - before).mean())) > max(10 * most, 0.1):
                break
        await cluster.sync_weights()
        gap = await self._gap(await self._sampled())
        evidence = f"an update moved the learner's log-probs by {moved:.2g}, and the sampler's are within {gap:.1e}"
        return CheckResult("New weights reach the sampler", gap <= min(2 * most, moved / 5), evidence)

    async def _sampled(self) -> list[Branch]:
        rollout = self.plan.settings.rollout
        requests = [Request(prompt.tokens, list(range(SAMPLES)), images=prompt.images) for prompt in self.prompts]
        sampling = Sampling(min(TOKENS, rollout.max_response_tokens), rollout.temperature)
        groups = zip(self.prompts, await self.cluster.generate(requests, sampling), strict=True)
        return [Branch.reply(p.tokens, each.tokens, each.logprobs, p.images) for p, own in groups for each in own]

    async def _scored(self, branches: list[Branch]) -> Floats:
        return np.concatenate(await self.cluster.score("policy", [Sample.of(branch) for branch in branches]))

    async def _gap(self, branches: list[Branch]) -> float:
        sampled = np.concatenate([branch.logprobs[branch.mask] for branch in branches])
        return float(np.abs(await self._scored(branches) - sampled).mean())

    async def episodes(self, runner: RolloutRunner) -> list[Group]:
        """Real ones, with random rewards, so that no group is flat."""
        rng = self.context.rng
        groups = await runner.play(self.prompts, rng, self.context)
        for trace in (trace for group in groups for trace in group):
            trace.scores = {name: rng.random() for name in trace.scores}
            trace.weigh(dict.fromkeys(trace.scores, 1.0))
            trace.stop = "done"
        return groups

    async def _update(self, groups: list[Group]) -> Update:
        """Through the run's own algorithm."""
        context = self.context
        trainer = self.plan.settings.trainer.model_copy(update={"minibatches": 1, "epochs": 1, "lr": 0})
        planner = replace(self.planner, trainer=trainer)
        updates = await planner.plan(groups, await planner.credit(groups, context), context)
        if not updates:
            raise RunError("The advantage or the weighters left no token to train on, so the gradient was not checked.")
        return updates[0]
