"""A source's prompts: measured after templating, before any weights load, and rendered again when they are drawn."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rlkit.core.errors import ConfigError
from rlkit.data.table import TaskTable
from rlkit.data.templating.rendering import Prompt, Renderer

SAMPLE = 256  # prompts behind the percentiles
MAX_MEASURED = 20_000  # distinct prompts that may be too long; any more are measured as they are drawn
SLACK = 64  # tokens by which the wording around a prompt may exceed that of the sample


@dataclass
class Prompts:
    key: str
    source: str  # its name
    table: TaskTable
    renderer: Renderer
    limit: int
    refuse: bool  # an overlong prompt, instead of skipping it
    longest: int = 0  # no prompt that is used has more tokens

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Prompt | None:
        """None for an overlong prompt that `measure` did not come to."""
        prompt = self.renderer.prompt(self.table[index], self.source)
        if len(prompt.tokens) <= self.longest:
            return prompt
        if self.refuse:
            raise self._refusal(f"{prompt.task.place} has {len(prompt.tokens)} tokens")
        return None

    def measure(self, warn: Callable[[str], None], fitting: int, *, whole: bool) -> list[Prompt]:
        """Leave out or refuse the overlong prompts, and return an even sample of all of them.

        A token has at least one byte, so only prompts whose bytes exceed `fitting` need a tokenizer to tell. That
        is the limit, or less if the model has fewer positions.
        """
        sizes, digests = self.table.prompt_bytes, self.table.prompt_digests
        spread = np.linspace(0, len(self) - 1, min(len(self), SAMPLE)).astype(int).tolist()
        sample = {index: self.renderer.prompt(self.table[index]) for index in spread}
        bounds = sizes + max(len(prompt.text.encode()) - sizes[index] for index, prompt in sample.items()) + SLACK
        if self.table.most_images:  # whose tokens no count of bytes bounds
            bounds = np.full(len(self), self.limit + 1)
        small = whole or len(self) <= 4 * SAMPLE or self.renderer.prompt_template.template is not None
        doubtful = np.arange(len(self)) if small else np.flatnonzero(bounds > fitting)
        doubtful = doubtful[np.unique(digests[doubtful], return_index=True)[1]]
        chosen = np.sort(doubtful[np.argsort(-sizes[doubtful], kind="stable")][: None if whole else MAX_MEASURED])
        measured = (sample.get(index) or self.renderer.prompt(self.table[index]) for index in chosen.tolist())
        lengths = np.array([len(prompt.tokens) for prompt in measured], int)

        unmeasured = bounds[~np.isin(digests, digests[chosen])]
        longest = max(unmeasured.max(initial=0), lengths[lengths <= self.limit].max(initial=0))
        self.longest = min(self.limit, int(longest))
        if len(chosen) < len(doubtful):
            warn(
                f"{self.key}: the {len(chosen):,} longest prompts were measured. Any overlong one among the rest "
                "is found when it is drawn, and counted in rollout/overlong_prompts."
            )
        if (overlong := np.isin(digests, digests[chosen[lengths > self.limit]])).any():
            found = (
                f"{overlong.sum():,} of {len(self):,} prompts are longer than rollout.max_prompt_tokens ({self.limit}) "
                f"after templating; {self.table[int(chosen[lengths.argmax()])].place} has {lengths.max()} tokens"
            )
            if self.refuse or overlong.all():
                raise self._refusal(found)
            warn(f"{self.key}: {found}. They are skipped.")
            self.table = self.table.select(~overlong)
        return list(sample.values())

    def _refusal(self, found: str) -> ConfigError:
        skip = ", or set task.overlong_prompts=skip" if self.refuse else ""
        return ConfigError(f"{self.key}: {found}. Raise rollout.max_prompt_tokens{skip}.")
