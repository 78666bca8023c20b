"""A run's data, loaded, checked and described."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from rlkit.config.components import Component
from rlkit.config.passed import PREFIX
from rlkit.config.settings import Settings
from rlkit.core.errors import ConfigError, counted
from rlkit.core.trace import Group, Task
from rlkit.data.columns import OPTIONS
from rlkit.data.extraction import final_answer
from rlkit.data.loading import GENERATED, DataSource
from rlkit.data.readers.rows import canonical
from rlkit.data.replies import RepliedTask
from rlkit.data.table import TaskTable
from rlkit.data.templating.prompt_template import asks_for_a_format
from rlkit.data.templating.prompts import Prompts
from rlkit.data.templating.rendering import Prompt, Renderer
from rlkit.envs.demonstrations import Demonstrator
from rlkit.model.pretrained import Pretrained
from rlkit.rollout.examples import Example, Examples, LengthLimits
from rlkit.run.config import Findings
from rlkit.run.source_reader import SourceReader

MAX_CHECKED = 20_000  # rows of a source, spread evenly, that an estimator is asked about
LONG_TEXT = 40  # characters


@dataclass(frozen=True)
class Datasets:
    settings: Settings
    reader: SourceReader
    tables: dict[DataSource, TaskTable]  # in a dry run, only of the sources that could be fetched
    # The rest are empty unless it is `rendered`.
    prompts: dict[DataSource, Prompts] = field(default_factory=dict)  # of the sources that are sampled for
    examples: dict[DataSource, Examples] = field(default_factory=dict)  # of those whose own replies are used
    samples: dict[DataSource, list[Prompt]] = field(default_factory=dict)

    @classmethod
    def load(cls, settings: Settings, reader: SourceReader, findings: Findings) -> "Datasets":
        """Training's sources come first, so that those of evaluation can be held against them."""
        tables: dict[DataSource, TaskTable] = {}
        for source in reader.sources:
            with findings.unless_unavailable("the data's rows"):
                train = [table for other, table in tables.items() if other.split == "train"]
                tables[source] = reader.load(source, train, findings.warn)
        return cls(settings, reader, tables)

    def check_training_tasks(self, estimator: Component) -> None:
        if not estimator.traits.task:
            return
        for source, table in (pair for pair in self.tables.items() if pair[0].split == "train"):
            for index in np.linspace(0, len(table) - 1, min(len(table), MAX_CHECKED)).astype(int).tolist():
                if problem := estimator.traits.task(task := table[index], **estimator.parameters):
                    raise ConfigError(f"{source.key}: for the advantage '{estimator.name}', {task.place} {problem}.")

    def rendered(
        self, renderers: dict[DataSource, Renderer], policy: Pretrained, warn: Callable[[str], None]
    ) -> "Datasets":
        positions = policy.max_positions
        limit, refuse = self.settings.rollout.max_prompt_tokens, self.settings.task.overlong_prompts == "refuse"
        fitting = min(limit, positions - self.settings.rollout.max_response_tokens) if positions else limit
        if self.settings.learns_from_data and positions and positions > self.settings.eval_response_tokens:
            limit = min(limit, positions - self.settings.eval_response_tokens)  # for the prompts that are sampled for
        prompts, examples, samples = {}, {}, dict[DataSource, list[Prompt]]()
        for source, table in self.tables.items():
            renderer = renderers[source]
            if renderer.expander and (table.empty_places or not table.most_images):
                count = f"{table.empty_places:,} prompts have an <image> and" if table.empty_places else "its rows have"
                warn(f"{source.key}: {count} no image, so the model sees only text there. Check task.image_key.")
            if self.reader.specs[source].scorer:
                prompts[source] = Prompts(source.key, source.name, table, renderer, limit, refuse)
                samples[source] = prompts[source].measure(warn, fitting, whole=source.split == "eval")
            if table.reply_columns:
                limits = LengthLimits.of(self.settings, positions)
                examples[source] = Examples(source, table, Demonstrator(renderer, policy.stop_ids), limits).measured(
                    warn
                )
                samples[source] = list(examples[source].sample())
        return replace(self, prompts=prompts, examples=examples, samples=samples)

    def check_vocabulary(self, renderers: dict[DataSource, Renderer], policy: Pretrained) -> None:
        """A tokenizer may have tokens that the model has no rows for. That is harmless until a prompt uses one."""
        tokenizer, vocabulary = policy.tokenizer, policy.config.vocab_size
        beyond = [tokenizer.decode([token]).strip() for token in range(vocabulary, len(tokenizer))]
        pattern = re.compile("|".join(re.escape(text.replace("\ufffd", "")) for text in beyond))
        for source, rows in self.used.items() if beyond else ():
            renderer = renderers[source]
            suspects = (rows[i] for i, task in enumerate(rows.table) if pattern.search(" ".join(_all_text(task))))
            for prompt in chain(self.samples[source], filter(None, suspects)):
                branches = [b for trace in prompt.traces for b in trace.branches] if isinstance(prompt, Example) else []
                if (
                    token := max(int(tokens.max()) for tokens in (prompt.tokens, *(b.tokens for b in branches)))
                ) >= vocabulary:
                    raise ConfigError(
                        f"{source.key}: {prompt.task.place} has the token {renderer.decode(np.array([token]))!r} "
                        f"(id {token}), and the model has embeddings for only {vocabulary} of its tokenizer's "
                        f"{len(tokenizer)} tokens. Call resize_token_embeddings and save the model again."
                    )

    def missing_answer_format(self) -> str | None:
        prompts = [p for source in self.prompts if "math" in source.task.rewards for p in self.samples[source]]
        is_shown = any(isinstance(p, Example) and final_answer(p.traces[0].response) for p in prompts)
        if not prompts or is_shown or any(p.task.options or asks_for_a_format(p.text) for p in prompts):
            return None
        return (
            "The reward 'math' pays only a marked final answer, and the prompts ask for none. Ask for \\boxed{} or "
            '"Answer: " in task.instruction, or set task.rewards=last_number.'
        )

    @property
    def used(self) -> dict[DataSource, Prompts | Examples]:
        return {**self.prompts, **self.examples}

    def training_sets(self) -> dict[DataSource, Prompts | Examples]:
        return {source: rows for source, rows in self.used.items() if source.split == "train"}

    def evaluation_sets(self) -> dict[str, list[Prompt]]:
        sets = {source.name: own for source, own in self.prompts.items() if source.split == "eval"}
        return {name: [prompt for i in range(len(own)) if (prompt := own[i])] for name, own in sets.items()}

    def held_out_replies(self) -> dict[str, list[Group]]:
        sets = {source.name: own for source, own in self.examples.items() if source.split == "eval"}
        return {name: [example.traces for i in range(len(own)) if (example := own[i])] for name, own in sets.items()}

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
        if len(self.used) < len(self.reader.sources):  # a dry run could not read them all
            return self.settings.rollout.max_prompt_tokens
        return max(
            [*(own.longest for own in self.prompts.values()), *(e.longest_prompt for e in self.examples.values())]
        )

    @property
    def longest_reply(self) -> int:
        """Of the data's own."""
        return max(
            (own.longest_reply for own in self.examples.values()), default=self.settings.rollout.max_response_tokens
        )

    @property
    def max_length(self) -> int:
        """Of any prompt with its response."""
        room = {"train": self.settings.rollout.max_response_tokens, "eval": self.settings.eval_response_tokens}
        sampled = [prompts.longest + room[source.split] for source, prompts in self.prompts.items()]
        return max([*sampled, *(own.longest for own in self.examples.values())], default=0)

    def rows(self) -> Iterator[tuple[str, str]]:
        """For the plan."""
        for source in self.reader.sources:
            facts = [
                str(self.reader.generator)
                if source.settings.path == GENERATED
                else source.settings.path.removeprefix(PREFIX)
            ]
            if source.task.held_out and source.split == "eval":
                facts[0] = f"{source.task.held_out:.0%} of {facts[0]}"
            if found := self.used.get(source) or self.tables.get(source):
                facts.append(f"{len(found):,} {'rows' if source in self.examples else 'prompts'}")
            if (table := self.tables.get(source)) and table.most_images:
                facts.append(f"up to {counted(table.most_images, 'image')} each")
            if source.settings.weight is not None:
                facts.append(f"weight {source.settings.weight:g}")
            if sample := self.samples.get(source):
                p50, p90, p99 = np.percentile([len(prompt.tokens) for prompt in sample], [50, 90, 99])
                facts.append(f"tokens p50 {p50:.0f} p90 {p90:.0f} p99 {p99:.0f}")
            yield source.split, ", ".join(facts)
            if source in self.examples:
                yield "replies", _replies_row(self.examples[source], self.samples[source])
            for column, length in _left_out(self.samples.get(source, [])).items():
                yield "left out", f"the column '{column}' (about {length:,} characters); task.context_keys adds one"
        prompts = [prompt for sample in self.samples.values() for prompt in sample]
        counts = Counter(prompt.instruction for prompt in prompts if prompt.instruction)
        if len(counts) > 3:  # each row has its own, as with a function's name
            share = counts.total() / len(prompts)
            yield "instruction", f"added to {share:.0%} of prompts (task.instruction), such as: {next(iter(counts))}"
        for added, count in counts.items() if len(counts) <= 3 else ():
            yield "instruction", f"added to {count / len(prompts):.0%} of prompts (task.instruction): {added}"
        if prompts and self.settings.dry_run:
            yield "prompt", prompts[0].text[:2000].rstrip("\n")
            if isinstance(first := prompts[0], Example):
                renderer = next(iter(self.examples.values())).demonstrator.renderer
                for trace in first.traces:
                    yield "trained on", " ... ".join(renderer.decode(b.tokens[b.mask]) for b in trace.branches)[:2000]
            yield "answer", prompts[0].task.answer[:200]


def _replies_row(examples: Examples, sample: list[Any]) -> str:
    names = dict.fromkeys(name for own in examples.table.reply_columns for name in own.names or [own.prompt])
    p50, p90, p99 = np.percentile([trace.length for example in sample for trace in example.traces], [50, 90, 99])
    return f"from {' and '.join(map(repr, names))}, trained tokens p50 {p50:.0f} p90 {p90:.0f} p99 {p99:.0f}"


def _all_text(task: Task) -> list[str]:
    rest = task.info, task.tools, task.replies if isinstance(task, RepliedTask) else ()
    return [*(message["content"] for message in task.messages), *task.options, *map(str, rest)]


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
