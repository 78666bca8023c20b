"""A run's data, loaded, checked and described."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from rlkit.core.components import Component
from rlkit.core.errors import ConfigError
from rlkit.core.settings import Settings
from rlkit.core.trace import Task
from rlkit.tasks.data.columns import OPTIONS
from rlkit.tasks.data.layout import is_worked
from rlkit.tasks.data.rows import canonical
from rlkit.tasks.data.table import TaskTable
from rlkit.tasks.prompts import Prompts
from rlkit.tasks.rendering import Prompt, Renderer
from rlkit.tasks.rewards.extraction import gold_answer
from rlkit.tasks.splits import Source, Split, Splits, overlap

Warn = Callable[[str], None]
MAX_CHECKED = 20_000  # rows of a source, spread evenly, that an estimator is asked about
LONG_TEXT = 40  # characters


@dataclass
class Material:
    settings: Settings
    splits: Splits
    tables: dict[Source, TaskTable] = field(default_factory=dict)
    prompts: dict[Source, Prompts] = field(default_factory=dict)
    samples: dict[Source, list[Prompt]] = field(default_factory=dict)

    def load(self, source: Source, warn: Warn) -> None:
        """Training's sources come first, so that those of evaluation can be held against them."""
        table, most = self.splits.load(source, warn), self.settings.eval.max_prompts
        train = [own for other, own in self.tables.items() if other.split == "train"]
        if source.split == "eval" and train and (shared := overlap(train, table)):
            warn(f"{source.key}: {shared:,} of {len(table):,} prompts overlap with the training data.")
        if source.split == self.splits.sources[0].split:  # evaluation must not change how training is scored
            self.splits.scorer.read_golds(lambda: _golds(table))
        if self.settings.task.worked_solutions is None and _has_worked_solutions(table):
            warn(
                f"{source.key}: the answers look like worked solutions, and the rewards get them whole. To cut each "
                "to its final answer, set task.worked_solutions=true."
            )
        if source.split == "eval" and most is not None and len(table) > most:
            # The same ones under every seed, and from all over a file that may be sorted.
            table = table.select(np.sort(np.random.default_rng(0).permutation(len(table))[:most]))
        self.tables[source] = table

    def check_training_tasks(self, estimator: Component) -> None:
        tables = [(source, table) for source, table in self.tables.items() if source.split == "train"]
        for source, table in tables if estimator.traits["task"] else ():
            for index in np.linspace(0, len(table) - 1, min(len(table), MAX_CHECKED)).astype(int).tolist():
                if problem := estimator.traits["task"](task := table[index], **estimator.parameters):
                    raise ConfigError(f"{source.key}: for the advantage '{estimator.name}', {task.place} {problem}.")

    def render(self, renderer: Renderer, positions: int | None, warn: Warn) -> None:
        limit, refuse = self.settings.rollout.max_prompt_tokens, self.settings.task.overlong_prompts == "refuse"
        fitting = min(limit, positions - self.settings.rollout.max_response_tokens) if positions else limit
        for source, table in self.tables.items():
            if renderer.expander and (table.empty_places or not table.most_images):
                count = f"{table.empty_places:,} prompts have an <image> and" if table.empty_places else "its rows have"
                warn(f"{source.key}: {count} no picture, so the model sees only text there. Check task.image_key.")
            self.prompts[source] = Prompts(source.key, table, renderer, limit, refuse)
            self.samples[source] = self.prompts[source].measure(warn, fitting, whole=source.split == "eval")

    def check_vocabulary(self, renderer: Renderer, vocabulary: int) -> None:
        """A tokenizer may have tokens that the model has no rows for. That is harmless until a prompt uses one."""
        beyond = [renderer.tokenizer.decode([token]).strip() for token in range(vocabulary, len(renderer.tokenizer))]
        pattern = re.compile("|".join(re.escape(text.replace("\ufffd", "")) for text in beyond))
        for source, prompts in self.prompts.items() if beyond else ():
            suspects = (task for task in prompts.table if pattern.search(" ".join(_all_text(task))))
            for prompt in chain(self.samples[source], map(renderer.prompt, suspects)):
                if (token := int(prompt.tokens.max())) >= vocabulary:
                    raise ConfigError(
                        f"{source.key}: {prompt.task.place} has the token {renderer.decode(np.array([token]))!r} "
                        f"(id {token}), and the model has embeddings for only {vocabulary} of its tokenizer's "
                        f"{len(renderer.tokenizer)} tokens. Call resize_token_embeddings and save the model again."
                    )

    def of(self, split: Split) -> dict[Source, Prompts]:
        return {source: prompts for source, prompts in self.prompts.items() if source.split == split}

    def evaluation_sets(self) -> dict[str, list[Prompt]]:
        return {s.name: [p for i in range(len(own)) if (p := own[i])] for s, own in self.of("eval").items()}

    def fingerprints(self) -> dict[str, str]:
        """By config key, of its sources' rows and weights."""
        found: dict[str, list[str]] = {}
        for source, table in self.tables.items():
            found.setdefault(f"task.{source.split}", []).append(
                f"{table.fingerprint()}x{source.settings.weight or 1:g}"
            )
        return {key: " ".join(parts) for key, parts in found.items()}

    @property
    def most_images(self) -> int:
        return max((table.most_images for table in self.tables.values()), default=0)

    @property
    def longest_prompt(self) -> int:
        return max((prompts.longest for prompts in self.prompts.values()), default=0)

    @property
    def max_length(self) -> int:
        """Of any prompt with its response."""
        room = {"train": self.settings.rollout.max_response_tokens, "eval": self.settings.eval_response_tokens}
        return max((prompts.longest + room[source.split] for source, prompts in self.prompts.items()), default=0)

    def rows(self) -> Iterator[tuple[str, str]]:
        """For the plan."""
        for source in self.splits.sources:
            facts = [self.splits.describe(source)]
            if found := self.prompts.get(source) or self.tables.get(source):
                facts.append(f"{len(found):,} prompts")
            if (table := self.tables.get(source)) and table.most_images:
                facts.append(f"up to {table.most_images} image{'s' * (table.most_images > 1)} each")
            if source.settings.weight is not None:
                facts.append(f"weight {source.settings.weight:g}")
            if sample := self.samples.get(source):
                p50, p90, p99 = np.percentile([len(prompt.tokens) for prompt in sample], [50, 90, 99])
                facts.append(f"tokens p50 {p50:.0f} p90 {p90:.0f} p99 {p99:.0f}")
            yield source.split, ", ".join(facts)
            for column, length in _left_out(self.samples.get(source, [])).items():
                yield "left out", f"the column '{column}' (about {length:,} characters); task.context_keys adds one"
        prompts = [prompt for sample in self.samples.values() for prompt in sample]
        for added in dict.fromkeys(prompt.instruction for prompt in prompts if prompt.instruction):
            share = sum(prompt.instruction == added for prompt in prompts) / len(prompts)
            yield "instruction", f"added to {share:.0%} of prompts (task.instruction): {added}"
        if prompts and self.settings.dry_run:
            yield "prompt", prompts[0].text[:2000].rstrip("\n")
            yield "answer", prompts[0].task.answer[:200]


def _all_text(task: Task) -> list[str]:
    return [*(message["content"] for message in task.messages), *task.options, str(task.info), str(task.tools)]


def _golds(table: TaskTable) -> list[str]:
    tasks = (table[index] for index in table.first_of_each_answer())
    return [task.answer for task in tasks if not task.options]


def _has_worked_solutions(table: TaskTable) -> bool:
    answers = [task.answer for task in table[:20]]
    return all(is_worked(answer) and gold_answer(answer) != answer for answer in answers)


def _left_out(sample: list[Prompt]) -> dict[str, int]:
    """The columns of long text that the prompts lack, with their mean lengths."""
    lengths: dict[str, list[int]] = {}
    for prompt in sample:
        for column, cell in prompt.task.info.items():
            texts = _texts_in(cell) if canonical(column) not in ("reward_model", "extra_info", *OPTIONS) else []
            if length := sum(len(text) for text in texts if text.strip() not in prompt.text):
                lengths.setdefault(column, []).append(length)
    means = {column: round(sum(own) / len(own)) for column, own in lengths.items()}
    return {column: mean for column, mean in means.items() if mean >= LONG_TEXT}


def _texts_in(cell: Any) -> list[str]:
    if isinstance(cell, dict | list):
        return [text for item in (cell.values() if isinstance(cell, dict) else cell) for text in _texts_in(item)]
    return [cell] if isinstance(cell, str) and (" " in cell or not cell.isascii()) else []  # not an id or a URL
