"""Passes that are made while the rest of a batch is still being sampled."""

import numpy as np
import pytest

from rlkit.algorithm.logprob_scorer import LogprobScorer
from rlkit.algorithm.updates import UpdatePlanner
from tests.support import build


class Learners:
    def __init__(self):
        self.scored = []

    async def score(self, model, samples, probe):
        self.scored += [(model, *sample.tokens.tolist()) for sample in samples]
        return [-sample.tokens[sample.targets] / np.float32(len(model)) for sample in samples]


@pytest.mark.parametrize(
    "overrides",
    [[], ["algorithm.kl.coef=0.1"], ["trainer.epochs=2"], ["algorithm=ppo"], ["algorithm=reinforce_pp"]],
    ids=str,
)
def test_they_are_among_those_that_the_step_needs_and_none_is_made_twice(overrides):
    def step(*known):
        learners, context, own = Learners(), build.context(), [*overrides, "algorithm.critic.warmup_steps=0"]
        scorer = LogprobScorer(learners, exact_sampler=False)
        planner = UpdatePlanner(build.settings(*own).trainer, build.algorithm(*own), scorer, 0)
        groups = [[build.trace(reward, (5, number), (7, 10 + reward)) for reward in (0, 1)] for number in (1, 2)]
        for places in known:
            build.wait(planner.score_early([groups[place] for place in places], context))
        early = len(learners.scored)
        updates = build.wait(planner.plan(groups, build.wait(planner.credit(groups, context)), context))
        return repr(updates), sorted(learners.scored), early

    updates, passes, early = step([1], [0, 1])
    assert (updates, passes, 0) == step() and early == len(passes) > 0
