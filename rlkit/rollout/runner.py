"""Rollouts: a group of concurrent episodes for each prompt, and their scores."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlkit.config.components import Component
from rlkit.core.batching import Batcher, all_of
from rlkit.core.context import Context
from rlkit.core.errors import ComponentError, RunError, describe
from rlkit.core.images import Images, keyed
from rlkit.core.protocols import Completion, Inference, Request, Sampling
from rlkit.core.trace import Group, NamedModel, Tokens, Trace
from rlkit.data.templating.rendering import Prompt
from rlkit.envs.chat import Chat, Episode, EpisodeConfig, EpisodeOver
from rlkit.rewards.scoring import Scorer
from rlkit.rollout.named_models import ModelLimits

_SESSIONS = itertools.count(1)


class _Query(NamedTuple):
    episode: int
    place: Any
    tokens: Tokens
    seed: int
    max_tokens: int
    images: Images


async def run_episode(environment: Component, episode: Episode) -> tuple[Trace, list[Exception]]:
    """Its trace, and what the environment itself raised."""
    chat = Chat(episode)
    errors: list[Exception] = []
    try:
        try:
            await environment(episode.prompt.task, chat)
        except SystemExit as error:  # it would end the run as if all were well
            raise RuntimeError(repr(error)).with_traceback(error.__traceback__) from None
    except* EpisodeOver:
        pass
    except* Exception as raised:
        errors += raised.exceptions
    finally:
        episode.close()
    if fatal := episode.failure or next((error for error in errors if isinstance(error, RunError)), None):
        raise fatal
    return chat.trace(bool(errors)), errors


@dataclass(frozen=True)
class RolloutRunner:
    actor: str
    sampler: Inference
    environment: Component
    config: EpisodeConfig
    scorer: Scorer
    sampling: Sampling
    group_size: int
    models: Mapping[str, NamedModel]
    limits: ModelLimits  # the policy's
    at_once: int | None  # the most concurrent episodes; None for single turns, which leave nothing in the KV cache
    on_error: Callable[[str], None] | None  # None stops the run
    batched: bool = True  # false for a sampler that takes new requests while it works, so that no turn need wait
    _warned: set[type] = field(default_factory=set)

    async def play(self, prompts: Sequence[Prompt], rng: np.random.Generator, context: Context) -> list[Group]:
        """Every reply has a seed of its own, so it does not depend on its batch or on the engine that serves it."""
        seeds = rng.integers(2**63 - 1, size=len(prompts) * self.group_size).tolist()
        live: set[int] = set()
        semaphore = asyncio.Semaphore(self.at_once or len(seeds))
        generate = partial(self._generate, next(_SESSIONS) if self.at_once else 0)
        batcher = Batcher(generate, is_full=lambda queries: live <= {query.episode for query in queries})

        async def played(number: int, seed: int) -> Trace:
            async def sample(*query: Any) -> Completion:
                if self.batched or not self.at_once:
                    return await batcher(_Query(number, *query))
                return (await generate([_Query(number, *query)]))[0]

            async with semaphore:
                live.add(number)
                own = replace(context, rng=np.random.default_rng([seed, 1]))
                prompt = prompts[number // self.group_size]
                trace = await self._run(Episode(self.config, prompt, seed, self.sampling.max_tokens, own, sample))
                live.remove(number)
                return trace

        traces = await all_of(played(number, seed) for number, seed in enumerate(seeds))
        if self.at_once:
            await self.sampler.generate([], self.sampling)
        groups = [traces[start : start + self.group_size] for start in range(0, len(traces), self.group_size)]
        await self.scorer.score(groups, context)
        return groups

    async def _run(self, episode: Episode) -> Trace:
        trace, errors = await run_episode(self.environment, episode)
        for error in errors:
            place = episode.prompt.task.place
            self._report(f"On {place}, the environment '{self.environment.name}' {describe(error)}", error)
        for branch in trace.branches:
            self.limits.check("policy", branch.tokens)  # another actor may have a wider output layer
        trace.actor, trace.models = self.actor, self.models
        if self.at_once:
            figures = {"turns_mean": trace.turns, "branches_mean": len(trace.branches), "calls_mean": episode.calls}
            figures |= {"out_of_turns_fraction": trace.stop == "turns", "error_fraction": bool(errors)}
            for metric, value in figures.items():
                episode.context.log(f"episode/{metric}", value)
        return trace

    def _report(self, message: str, error: Exception) -> None:
        if not self.on_error:
            raise ComponentError(f"{message} To count errors and go on, set task.on_environment_error=count.")
        if type(error) not in self._warned:
            self._warned.add(type(error))
            self.on_error(f"{message} Such episodes are scored as they stand, unless `failed_episodes` filters them.")

    async def _generate(self, session: int, queries: list[_Query]) -> list[Completion]:
        """Requests go in episode order, not arrival order. Neighbours with the same context share a request."""
        order = sorted(range(len(queries)), key=lambda index: queries[index][:2])

        def context_of(query: _Query) -> Any:
            return query.episode // self.group_size, query.max_tokens, keyed(query.tokens, query.images).tobytes()

        requests = []
        for (group, max_tokens, _), run in itertools.groupby((queries[index] for index in order), context_of):
            alike = list(run)
            seeds = [query.seed for query in alike]
            requests.append(Request(alike[0].tokens, seeds, max_tokens, session, group, alike[0].images))
        found = dict(zip(order, itertools.chain(*await self.sampler.generate(requests, self.sampling)), strict=True))
        return [found[index] for index in range(len(queries))]
