"""A data set as the source of groups: each row's own replies, in place of sampled ones."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np

from rlkit.config.settings import Settings
from rlkit.core.context import Context
from rlkit.core.errors import ConfigError
from rlkit.core.trace import Group, NamedModel, Rollout
from rlkit.data.loading import DataSource
from rlkit.data.table import TaskTable
from rlkit.data.templating.prompts import SAMPLE
from rlkit.data.templating.rendering import Prompt
from rlkit.envs.demonstrations import Demonstrator
from rlkit.rollout.order import DataOrder

MAX_MEASURED = 5000  # training rows, the longest in bytes; any more are measured as they are drawn


@dataclass(frozen=True, eq=False)
class Example(Prompt):
    traces: Group = field(kw_only=True)

    @property
    def reply_tokens(self) -> int:
        """All that follows the prompt in its longest branch, the results of tools included."""
        return max(len(branch.tokens) for trace in self.traces for branch in trace.branches) - len(self.tokens)


@dataclass(frozen=True)
class LengthLimits:
    prompt: int
    reply: int
    positions: int | None

    @classmethod
    def of(cls, settings: Settings, positions: int | None) -> Self:
        return cls(settings.rollout.max_prompt_tokens, settings.rollout.max_response_tokens, positions)

    def excess(self, example: Example) -> str | None:
        prompt, reply, place = len(example.tokens), example.reply_tokens, example.task.place
        if self.positions and prompt + reply > self.positions:
            return f"{place} has {prompt + reply:,} tokens, and the model has {self.positions:,} positions"
        if prompt > self.prompt:
            return f"{place} has a prompt of {prompt:,} tokens, and rollout.max_prompt_tokens is {self.prompt}"
        if reply > self.reply:
            return f"{place} has a reply of {reply:,} tokens, and rollout.max_response_tokens is {self.reply}"
        return None


@dataclass(frozen=True)
class Examples:
    """A source's rows, tokenised as they are drawn. One that is too long is skipped or refused, and never cut."""

    source: DataSource
    table: TaskTable
    demonstrator: Demonstrator
    limits: LengthLimits
    longest_prompt: int = 0  # no row that is used has more tokens
    longest_reply: int = 0

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Example | None:
        """None for an overlong row that `measured` did not come to."""
        if not (excess := self.limits.excess(example := self._example(index))):
            return example
        if self.source.task.overlong_prompts == "refuse":
            raise ConfigError(f"{self.source.key}: {excess}. To leave such rows out, set task.overlong_prompts=skip.")
        return None

    @property
    def longest(self) -> int:
        total = self.longest_prompt + self.longest_reply
        return min(total, self.limits.positions or total)

    def sample(self) -> Iterator[Example]:
        return map(self._example, np.linspace(0, len(self) - 1, min(len(self), SAMPLE)).astype(int).tolist())

    def measured(self, warn: Callable[[str], None]) -> Self:
        """Without the overlong rows, and with the lengths of the longest that are left."""
        most = MAX_MEASURED if self.source.split == "train" else None
        chosen = np.sort(np.argsort(-self.table.prompt_bytes, kind="stable")[:most]).tolist()
        fits, first, prompt, reply = np.ones(len(self), bool), None, 0, 0
        for index in chosen:
            if excess := self.limits.excess(example := self._example(index)):
                fits[index], first = False, first or excess
            else:
                prompt, reply = max(prompt, len(example.tokens)), max(reply, example.reply_tokens)
        if first:
            found = f"{self.source.key}: {(~fits).sum():,} of {len(self):,} rows are too long; {first}."
            if not fits.any():
                raise ConfigError(found)
            if self.source.task.overlong_prompts == "refuse":
                raise ConfigError(f"{found} To leave them out, set task.overlong_prompts=skip.")
            warn(f"{found} They are skipped.")
        if len(chosen) < len(self):
            warn(
                f"{self.source.key}: the {len(chosen):,} longest rows were measured. Any overlong one among the rest "
                "is found when it is drawn, and counted in rollout/overlong_prompts."
            )
            rest = int(np.delete(self.table.prompt_bytes, chosen).max())  # a token has at least one byte
            prompt = min(prompt + rest, self.limits.prompt)
            reply = min(reply + rest, self.limits.reply, (self.limits.positions or 2**31) - 1)
        return replace(self, table=self.table.select(fits), longest_prompt=prompt, longest_reply=reply)

    def _example(self, index: int) -> Example:
        prompt = self.demonstrator.renderer.prompt(self.table[index], self.source.name)
        return Example(**vars(prompt), traces=self.demonstrator.traces(prompt))


@dataclass(frozen=True)
class DataBatches:
    """It stands in the loop where the `Scheduler` does. Nothing runs between its steps, so it has no state."""

    order: DataOrder
    models: Mapping[str, NamedModel]

    async def collect(self, context: Context) -> Rollout:
        draws = [self.order.draw() for _ in range(context.limits.prompts_per_step)]
        self.order.commit([(draw, False) for draw in draws])
        groups = [cast(Example, draw.prompt).traces for draw in draws]
        for trace in (trace for group in groups for trace in group):
            trace.models = self.models
        context.log("epoch", self.order.epochs)
        context.log("rollout/overlong_prompts", sum(draw.overlong for draw in draws))
        return Rollout(groups, groups, from_data=True)

    async def drain(self, *, wholly: bool = False) -> None:
        """There is nothing to wait for."""

    async def aclose(self) -> None:
        """Or to end."""

    def state_dict(self) -> dict[str, Any]:
        return {"finished": {}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """What a run of another experiment had sampled ahead is of no use here."""
