"""Given replies as traces, and their scores."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np

from rlkit.cluster.hardware import find_device
from rlkit.config.plugins import load_plugins
from rlkit.config.settings import Settings
from rlkit.config.validation import validate
from rlkit.core.batching import all_of
from rlkit.core.context import Context
from rlkit.core.errors import ConfigError
from rlkit.core.trace import Branch, NamedModel, Task, Trace
from rlkit.model.pretrained import Pretrained
from rlkit.records.terminal import Terminal, quiet_libraries
from rlkit.rewards.auto import with_reward_chosen
from rlkit.rollout.named_models import Models
from rlkit.rollout.tasks import TaskSpec, TaskSpecs
from rlkit.run.extra_models import open_for_a_reward
from rlkit.run.models import reward_model
from rlkit.run.source_reader import SourceReader

Tokenizer = Callable[[], Any]  # opens the policy's


class GivenReply(Trace):
    """It is tokenised only if a reward asks, so most need none of the policy's files. Its prompt is plain text."""

    def __init__(self, task: Task, reply: str, models: Mapping[str, NamedModel], tokenizer: Tokenizer) -> None:
        messages = [*task.messages, {"role": "assistant", "content": reply}]
        prompt = "\n\n".join(message["content"] for message in task.messages)
        super().__init__(task, prompt, messages, reply, [], "done", models=models)
        self._tokenizer = tokenizer
        del self.branches

    @cached_property
    def branches(self) -> list[Branch]:  # type: ignore[override]
        tokenizer = self._tokenizer()
        reply = [*tokenizer.encode(self.response, add_special_tokens=False), tokenizer.eos_token_id]
        return [Branch.reply(tokenizer.encode(self.prompt), reply, np.zeros(len(reply)))]


async def scores_of(config: dict[str, Any], replies: Sequence[str]) -> list[dict[str, float | None]]:
    """One reply for each row of `task.train`, or of `task.eval` if there is no other."""
    if isinstance(replies, str) or not all(isinstance(reply, str) for reply in replies):
        raise ConfigError("rlkit.score takes a list of texts, one reply for each row.")
    task = config["task"]
    config["task"] = task | {"train": task["train"] or task["eval"], "eval": None}
    config["trainer"] |= {"steps": 1, "keep_best": None, "patience": None}
    settings, terminal = validate(Settings, config | {"actor": "policy"}), Terminal()
    load_plugins(settings.plugins)
    settings = with_reward_chosen(settings)[0]
    tasks = TaskSpecs(settings, terminal.warn)
    reader = SourceReader(settings, tasks)
    tables = {source: reader.load(source, [], lambda note: None) for source in tasks.sources}
    if (count := sum(map(len, tables.values()))) != len(replies):
        raise ConfigError(f"rlkit.score takes one reply for each row, and got {len(replies):,} for {count:,} rows.")
    tokenizer = cache(lambda: Pretrained(settings.model.path).tokenizer)

    async def scored(spec: TaskSpec, source: str, row: Task, reply: str, number: int) -> dict[str, float | None]:
        assert spec.scorer
        trace = GivenReply(spec.template.apply(row)[0], reply, models, tokenizer)
        trace.source, context = source, Context(0, settings.limits, np.random.default_rng([settings.seed, number]))
        await spec.scorer.score_group([trace], [await spec.scorer.score_episode(trace, context)], context)
        return trace.scores

    rows = [(tasks.by_source[source], source.name, row) for source, table in tables.items() for row in table]
    async with reward_models(settings, tasks, terminal.warn, with_weights=True) as models:
        return await all_of(scored(*row, reply, n) for n, (row, reply) in enumerate(zip(rows, replies, strict=True)))


@asynccontextmanager
async def reward_models(
    settings: Settings, tasks: TaskSpecs, warn: Callable[[str], None], *, with_weights: bool
) -> AsyncIterator[Models]:
    """The judges and classifiers that the rewards name, in this process."""
    users = {reward.component.model: reward.component for reward in tasks.rewards if reward.component.model}
    models = Models()
    async with AsyncExitStack() as stack:
        for name, user in users.items():
            if not (user.traits.chats or user.is_built_in):  # a plugin's own language model needs a run
                continue
            if name not in settings.models:
                raise ConfigError(f"The reward '{user.name}' uses the model '{name}'. Add +models.{name}.path=PATH.")
            if with_weights or settings.models[name].url:
                with quiet_libraries():
                    if opened := open_for_a_reward(name, settings.models[name], user):
                        opened.fetch_weights()
                    device = find_device(settings.models[name].device or "auto", f"models.{name}.device")
                    models[name] = reward_model(name, settings, opened, device, stack, warn)
        yield models
