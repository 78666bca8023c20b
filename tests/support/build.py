"""Short ways to make rlkit's own objects."""

import asyncio
import functools
from pathlib import Path

import numpy as np

import rlkit
from rlkit.algorithm.logprob_scorer import LogprobScorer
from rlkit.algorithm.pipeline import Algorithm
from rlkit.algorithm.updates import UpdatePlanner
from rlkit.config.settings import Settings
from rlkit.config.validation import validate
from rlkit.core.batching import all_of
from rlkit.core.protocols import Request, Sample
from rlkit.launch.entry import compose
from rlkit.model.spec import PolicySpec
from tests.support.models.tiny import END, EOS

LIMITS = rlkit.Limits(
    steps=10, prompts_per_step=2, group_size=4, max_prompt_tokens=400, max_response_tokens=300, vocabulary=100
)
wait = asyncio.Runner().run  # one loop for all, since a lock belongs to the first that waits for it


@functools.cache
def settings(*overrides):
    return validate(Settings, compose(overrides))


def algorithm(*overrides, limits=LIMITS):
    return Algorithm(settings(*overrides).algorithm, limits)


def context(step=1, limits=LIMITS):
    return rlkit.Context(step, limits, np.random.default_rng(0))


def trace(reward=0.0, prompt=(5, 6), response=(7, 8), logprobs=None, correct=None, text="", answer="1"):
    branch = rlkit.Branch.reply(prompt, response, np.zeros(len(response)) if logprobs is None else logprobs)
    task = rlkit.Task([{"role": "user", "content": "question"}], answer)
    score = reward if correct is None else correct
    total = float("nan") if reward is None else reward
    return rlkit.Trace(
        task, "", [], text, [branch], "done", scores={"s": score}, weights={"s": 1.0}, correctness=score, reward=total
    )


async def scored(scorer, traces, own=None):
    """One group, as the runner scores it."""
    own = own or context()
    await scorer.score_group(traces, await all_of(scorer.score_episode(each, own) for each in traces), own)


def request(prompt, seeds):
    return Request(np.array(prompt, dtype=np.int32), list(seeds))


def sample(tokens):
    return Sample.unweighted(np.array(tokens, dtype=np.int32))


def spec(folder, **changes):
    defaults = {
        "folder": Path(folder),
        "precision": "fp32",
        "stop_ids": frozenset({EOS, END}),
        "max_length": 700,
        "temperature": 1.0,
        "max_sequences": 64,
        "micro_batch_tokens": 4096,
        "objective": changes.get("objective") or algorithm().objective,
        "weight_decay": 0.0,
        "max_grad_norm": 0.0,
        "with_reference": False,
    }
    return PolicySpec(**{**defaults, **changes})


def measured(made, **measures):
    """The trace, with these values for its sampled tokens, as if a model had been run."""
    for name, values in measures.items():
        (made.branches[0].measured[name],) = made.spread(values)
    return made


def credits(groups, *overrides, logged=None):
    return wait(algorithm(*overrides).credit(groups, logged or context(), LogprobScorer(None, True)))


def advantages(groups, *overrides, logged=None):
    """Those of the sampled tokens of one trace after another."""
    found = credits(groups, *overrides, logged=logged).items()
    return [value for made, (credit,) in found for value in credit.advantages[made.branches[0].mask].tolist()]


def updates(cluster, groups, *overrides, reuse_sampler_logprobs=True):
    """The updates that a step with these scored groups makes."""
    config = settings(*overrides)
    built = Algorithm(config.algorithm, LIMITS)
    logprob_scorer = LogprobScorer(cluster, reuse_sampler_logprobs)
    credits = wait(built.credit(groups, context(), logprob_scorer))
    return wait(UpdatePlanner(config.trainer, built, logprob_scorer, 0).plan(groups, credits, context()))
