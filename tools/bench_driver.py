"""The driver's own work on a step of synthetic traces: shaping, filtering, advantages, weights and packing.

Each size runs in a process of its own. The memory is that process's peak, the traces included.
"""

import argparse
import asyncio
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np

from rlkit import Branch, Context, Limits, Task, Trace
from rlkit.algorithm.logprob_scorer import LogprobScorer
from rlkit.algorithm.pipeline import Algorithm
from rlkit.algorithm.updates import UpdatePlanner
from rlkit.config.settings import Settings
from rlkit.config.validation import validate
from rlkit.core.probes import Probe
from rlkit.core.protocols import Sample
from rlkit.core.trace import Floats
from rlkit.launch.entry import compose
from rlkit.model.packing import pack, share_out

PROMPT_TOKENS, RANKS = 200, 8


class Learners:
    """In place of the pass that gives the old log-probs."""

    async def score(self, model: str, samples: list[Sample], probe: Probe | None) -> list[Floats]:
        return [np.full(len(sample.targets), -1, np.float32) for sample in samples]


def synthetic(rng: np.random.Generator, size: int, tokens: int) -> list[Trace]:
    prompt, group = rng.integers(150_000, size=PROMPT_TOKENS), []
    for score in rng.permutation(size) % 2 * 1.0:
        branch = Branch.reply(prompt, rng.integers(150_000, size=tokens), -rng.random(tokens))
        group.append(Trace(Task([], ""), "", [], "", [branch], "done", correctness=score, reward=score))
    return group


async def step(traces: int, tokens: int) -> dict[str, float]:
    settings, rng = validate(Settings, compose(["--config-name", "dapo_32b"])), np.random.default_rng(0)
    size, learners = settings.rollout.group_size, Learners()
    limits = Limits(1, traces // size, size, PROMPT_TOKENS, settings.rollout.max_response_tokens)
    algorithm, context = Algorithm(settings.algorithm, limits), Context(1, limits, rng)
    logprob_scorer = LogprobScorer(learners, exact_sampler=False)  # type: ignore[arg-type]
    groups = [synthetic(rng, size, tokens) for _ in range(limits.prompts_per_step)]

    marks = {"": time.perf_counter()}
    kept = [group for group in groups if not await algorithm.shape_and_filter(group, context)]
    marks["shape and filter"] = time.perf_counter()
    credits = await algorithm.credit(kept, context, logprob_scorer)
    marks["advantages"] = time.perf_counter()
    updates = await UpdatePlanner(settings.trainer, algorithm, logprob_scorer, 0).plan(kept, credits, context)
    marks["weights"] = time.perf_counter()
    nodes = 0
    for inputs in ([sample.inputs for sample in update.samples] for update in updates):
        for batches in share_out(inputs, RANKS, limits.max_prompt_tokens + limits.max_response_tokens, 1e-4):
            # On a cluster, packing is each rank's own work.
            nodes += sum(len(pack([inputs[index] for index in batch]).tokens) for batch in batches)
    marks["packing"] = time.perf_counter()
    assert nodes >= len(groups) * size * (tokens - 2)
    times = list(marks.values())
    return dict(zip(list(marks)[1:], np.diff(times), strict=True)) | {"total": times[-1] - times[0]}


def measure(traces: int, tokens: int) -> dict[str, Any]:
    return asyncio.run(step(traces, tokens)) | {"peak GiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=int, nargs="+", default=[816, 2048, 4096, 8192])
    parser.add_argument("--tokens", type=int, default=4000)
    args = parser.parse_args()
    for traces in args.traces:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            figures = process.submit(measure, traces, args.tokens).result()
        print(f"{traces:>6} traces: " + ", ".join(f"{name} {value:.2f}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
