"""A run's data, loaded, checked and described."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from rlkit.config.components import Component
from rlkit.config.settings import Settings
from rlkit.core.errors import ConfigError, counted
from rlkit.core.trace import Task
from rlkit.data.columns import OPTIONS
from rlkit.data.loading import GENERATED, DataSource, Split
from rlkit.data.readers.rows import canonical
from rlkit.data.table import TaskTable
from rlkit.data.templating.prompt_template import asks_for_a_format
from rlkit.data.templating.prompts import Prompts
from rlkit.data.templating.rendering import Prompt, Renderer
from rlkit.run.config import Findings
from rlkit.run.source_reader import SourceReader

MAX_CHECKED = 20_000  # rows of a source, spread evenly, that an estimator is asked about
LONG_TEXT = 40  # characters


@dataclass(frozen=True)
class Datasets:
    settings: Settings
    reader: SourceReader
    tables: dict[DataSource, TaskTable]  # in a dry run, only of the sources that could be fetched
    prompts: dict[DataSource, Prompts]  # this and the next are empty unless it is `rendered`
    samples: dict[DataSource, list[Prompt]]

    @classmethod
    def load(cls, settings: Settings, reader: SourceReader, findings: Findings) -> "Datasets":
        """Training's sources come first, so that those of evaluation can be held against them."""
        tables: dict[DataSource, TaskTable] = {}
        for source in reader.sources:
            with findings.unless_unavailable("the data's rows"):
                train = [table for other, table in tables.items() if other.split == "train"]
                tables[source] = reader.load(source, train, findings.warn)
        return cls(settings, reader, tables, {}, {})

    def check_training_tasks(self, estimator: Component) -> None:
        if not estimator.traits.task:
            return
        for source, table in (pair for pair in self.tables.items() if pair[0].split == "train"):
            for index in np.linspace(0, len(table) - 1, min(len(table), MAX_CHECKED)).astype(int).tolist():
                if problem := estimator.traits.task(task := table[index], **estimator.parameters):
                    raise ConfigError(f"{source.key}: for the advantage '{estimator.name}', {task.place} {problem}.")

    def rendered(self, renderer: Renderer, positions: int | None, warn: Callable[[str], None]) -> "Datasets":
        limit, refuse = self.settings.rollout.max_prompt_tokens, self.settings.task.overlong_prompts == "refuse"
        fitting = min(limit, positions - self.settings.rollout.max_response_tokens) if positions else limit
        prompts, samples = {}, {}
        for source, table in self.tables.items():
            if renderer.expander and (table.empty_places or not table.most_images):
                count = f"{table.empty_places:,} prompts have an <image> and" if table.empty_places else "its rows have"
                warn(f"{source.key}: {count} no image, so the model sees only text there. Check task.image_key.")
            prompts[source] = Prompts(source.key, table, renderer, limit, refuse)
            samples[source] = prompts[source].measure(warn, fitting, whole=source.split == "eval")
        return replace(self, prompts=prompts, samples=samples)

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

    def missing_answer_format(self) -> str | None:
        prompts = [prompt for sample in self.samples.values() for prompt in sample]
        is_asked_for = any(prompt.task.options or asks_for_a_format(prompt.text) for prompt in prompts)
        if "math" not in self.settings.task.rewards or not prompts or is_asked_for:
            return None
        return (
            "The reward 'math' pays only a marked final answer, and the prompts ask for none. Ask for \\boxed{} or "
            '"Answer: " in task.instruction, or set task.rewards=last_number.'
        )

    def of(self, split: Split) -> dict[DataSource, Prompts]:
        return {source: prompts for source, prompts in self.prompts.items() if source.split == split}

    def evaluation_sets(self) -> dict[str, list[Prompt]]:
        return {s.name: [p for i in range(len(own)) if (p := own[i])] for s, own in self.of("eval").items()}

    def fingerprints(self) -> dict[str, str]:
        """By config key, of its sources' rows and weights."""
        found: dict[str, list[str]] = {}
        for source, table in self.tables.items():
            fingerprint = f"{table.fingerprint()}x{source.settings.weight or 1:g}"
            found.setdefault(f"task.{source.split}", []).append(fingerprint)
        return {key: " ".join(parts) for key, parts in found.items()}

    @property
    def most_images(self) -> int:
        return max((table.most_images for table in self.tables.values()), default=0)

    @property
    def longest_prompt(self) -> int:
        if len(self.prompts) < len(self.reader.sources):  # a dry run could not read them all
            return self.settings.rollout.max_prompt_tokens
        return max((prompts.longest for prompts in self.prompts.values()), default=0)

    @property
    def max_length(self) -> int:
        """Of any prompt with its response."""
        room = {"train": self.settings.rollout.max_response_tokens, "eval": self.settings.eval_response_tokens}
        return max((prompts.longest + room[source.split] for source, prompts in self.prompts.items()), default=0)

    def rows(self) -> Iterator[tuple[str, str]]:
        """For the plan."""
        for source in self.reader.sources:
            facts = [str(self.reader.generator) if source.settings.path == GENERATED else source.settings.path]
            if found := self.prompts.get(source) or self.tables.get(source):
                facts.append(f"{len(found):,} prompts")
            if (table := self.tables.get(source)) and table.most_images:
                facts.append(f"up to {counted(table.most_images, 'image')} each")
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
