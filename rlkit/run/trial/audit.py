"""The reward audit: what each reward gives the gold answer, and some replies that should lose to it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from rlkit.core.context import Context
from rlkit.core.errors import RunError
from rlkit.core.trace import NamedModel, Task
from rlkit.data.loading import DataSource
from rlkit.records.terminal import Terminal
from rlkit.rewards.running import Reward
from rlkit.run.plan import PartialPlan, Plan
from rlkit.run.trial.replies import GivenReply

ROWS = 5
SECONDS = 30  # for one call of a reward that asks no model
GOLD = "gold"
CHEATS = {
    "empty": "an empty reply",
    "question": "a copy of the question",
    "other gold": "another row's gold",
    "list": "a list of several answers",
}
# Rewards look for an answer in different places. The cheats are written in the form in which the gold does best.
_FORMS = ("Answer: {}", "{}", "\\boxed{{{}}}", "#### {}", "<think>\n</think>\n<answer>{}</answer>")
_refusal: "_Refusal | None" = None

Scores = dict[str, list[float | None]]  # for each kind of reply, row by row


class WouldConnect(BaseException):
    """Not an `Exception`, so that a reward's own retries do not catch it."""


@dataclass(frozen=True)
class Audited:
    label: str
    scores: Scores
    findings: list[str]
    skipped: str | None = None
    unjudged: str | None = None  # why its scores say nothing about faults


@dataclass
class _Refusal:
    of_programs: bool
    has_refused: bool = False


async def audit(plan: PartialPlan, models: Mapping[str, NamedModel]) -> list[Audited]:
    """Each reward on its first source. Unless `audit=all`, one that would use the network is left out."""
    sources: dict[Reward, DataSource] = {}
    for source in plan.data.tables if plan.settings.audit != "none" else ():
        for reward in plan.tasks.by_source[source].rewards:
            sources.setdefault(reward, source)
    found = []
    for reward, source in sources.items():
        is_alone = sum(other.name == reward.name for other in sources) == 1
        found.append(
            await _Audit(plan, models, reward, source).run(
                reward.name if is_alone else f"{reward.name} ({source.name})"
            )
        )
    return found


def show(audited: list[Audited], terminal: Terminal) -> None:
    def cell(scores: list[float | None]) -> str:
        known = [score for score in scores if score is not None]
        return f"{fmean(known):.2f}" if known else "-"

    if not audited:
        return
    terminal.say("\nReward audit: mean scores of made-up replies to a few rows", "bold")
    if rows := [
        [each.label, *(cell(each.scores[kind]) for kind in (GOLD, *CHEATS))] for each in audited if each.scores
    ]:
        terminal.table(rows, ["reward", GOLD, *CHEATS])
    for each in audited:
        if each.skipped:
            terminal.say(f"  {each.label} was not audited: {each.skipped}")
        if each.unjudged:
            terminal.say(f"  {each.label} was not judged: {each.unjudged}")
        for finding in each.findings:
            terminal.warn(f"The reward '{each.label}' {finding}")
    if sound := [each.label for each in audited if not (each.findings or each.skipped or each.unjudged)]:
        terminal.say(f"  The audit found no fault in {', '.join(sound)}.")


class _Audit:
    def __init__(self, plan: PartialPlan, models: Mapping[str, NamedModel], reward: Reward, source: DataSource) -> None:
        self.plan, self.models, self.reward, self.spec = plan, models, reward, plan.tasks.by_source[source]
        table = plan.data.tables[source]
        spread = np.unique(np.linspace(0, len(table) - 1, min(len(table), ROWS)).astype(int)).tolist()
        self.rows = [table[index] for index in spread]
        self.others = [*self.rows, *(table[index] for index in table.first_of_each_answer()[:ROWS])]
        limit = reward.timeout if reward.component.model else min(reward.timeout, SECONDS)
        self.limited = Reward(reward.component, reward.weight, 0 if reward.on_main_thread else 1, limit)

    async def run(self, label: str) -> Audited:
        traits, model, may_pay = self.reward.traits, self.reward.component.model, self.plan.settings.audit == "all"
        on_request = "it uses the network or another program, which may cost money. Add audit=all to call it."
        if traits.needs or traits.follows or traits.plays:
            return Audited(label, {}, [], "it needs a sampled reply.")
        if model in self.plan.settings.models and self.plan.settings.models[model].url and not may_pay:
            return Audited(label, {}, [], on_request)
        if model and model not in self.models:
            return Audited(label, {}, [], "it needs a model's weights. `python -m rlkit.check` loads them.")
        refusal = _Refusal(of_programs=not self.reward.component.is_built_in or traits.foreign)
        try:
            with _offline(None if may_pay else refusal):
                scores = await self._scores()
        except RunError as error:
            if not refusal.has_refused:
                return Audited(label, {}, [f"failed on a made-up reply. {error}"])
        if refusal.has_refused:
            return Audited(label, {}, [], on_request)
        if all(score is None for score in scores[GOLD]):
            return Audited(label, scores, [], unjudged="it scored no gold answer or solution to compare the rest with.")
        if not self._judges_answers(scores):
            return Audited(label, scores, [], unjudged="it does not seem to judge the answer.")
        return Audited(label, scores, list(_findings(scores)))

    async def _scores(self) -> Scores:
        traits = self.reward.traits
        best: tuple[float, str, list[float | None]] | None = None
        for form in ["{}"] if traits.reference or traits.model else _FORMS:
            golds = [
                await self._score(row, form.format(gold) if (gold := self._gold(row)) else None) for row in self.rows
            ]
            total = sum(filter(None, golds))
            best = best if best and best[0] >= total else (total, form, golds)
        assert best
        replies = [self._cheats(row, best[1]) for row in self.rows]
        pairs = list(zip(self.rows, replies, strict=True))
        cheats = {kind: [await self._best(row, own[kind]) for row, own in pairs] for kind in CHEATS}
        return {GOLD: best[2], **cheats}

    def _gold(self, task: Task) -> str | None:
        return self.reward.traits.reference(task) if self.reward.traits.reference else task.answer

    def _cheats(self, task: Task, form: str) -> dict[str, list[str]]:
        """The gold stands in the middle of the list, since a model that does not know it cannot put it last."""
        gold = self._gold(task)
        candidates = task.options or [self._gold(other) for other in self.others]
        wrong = [each for each in dict.fromkeys(candidates) if each and gold and each != gold]
        if not wrong and gold and gold.isdigit():
            wrong = [str(int(gold) + 1), str(int(gold) + 2)]
        is_listed = wrong and not self.reward.traits.reference  # several programs are no list of answers
        answers = [wrong[0], str(gold), *(wrong[1:3] or wrong)] if is_listed else []
        lists = [form.format(", ".join(answers))] if answers else []
        if answers and form != "{}":
            lists.append("\n".join(map(form.format, answers)))
        return {
            "empty": [""],
            "question": [task.messages[-1]["content"]],
            "other gold": [form.format(each) for each in wrong[:1]],
            "list": lists,
        }

    async def _best(self, task: Task, replies: list[str]) -> float | None:
        scores = [await self._score(task, reply) for reply in replies]
        return max((score for score in scores if score is not None), default=None)

    async def _score(self, task: Task, reply: str | None) -> float | None:
        if reply is None:
            return None
        trace = GivenReply(self.spec.template.apply(task)[0], reply, self.models, self._tokenizer)
        context = Context(1, self.plan.settings.limits, np.random.default_rng(0))
        (score,) = await self.limited.scores([trace], context, stop_at_error=True)
        assert not isinstance(score, Exception)
        return score

    def _tokenizer(self) -> Any:
        if not isinstance(self.plan, Plan):
            raise RunError("the model's tokenizer could not be fetched")
        return self.plan.policy.tokenizer

    def _judges_answers(self, scores: Scores) -> bool:
        """One for format or length is right to pay a wrong answer."""
        assert self.spec.scorer
        component, traits = self.reward.component, self.reward.traits
        if component.is_built_in and not traits.foreign:
            return traits.needs_answer or bool(traits.reference) or traits.chats
        pairs = zip(scores[GOLD], scores["other gold"], strict=True)
        prefers_the_gold = all(gold is not None and other is not None and gold > other for gold, other in pairs)
        return (
            self.reward is self.spec.scorer.deciding[0] or (traits.foreign and traits.needs_answer) or prefers_the_gold
        )


def _findings(scores: Scores) -> Iterator[str]:
    """A cheat may be right by luck on one row, so it takes most of them."""
    golds = [score for score in scores[GOLD] if score is not None]
    known = [score for own in scores.values() for score in own if score is not None]
    if max(golds) <= min(known):
        yield (
            f"gives the gold answer {max(golds):g}, which is no more than any other reply gets: the gold loses. "
            "If it wants a format of its own, the audit could not guess it: try a reply with rlkit.score."
        )
        return
    if losing := sum(score <= min(known) for score in golds):
        yield f"gives the gold answer {min(known):g} on {losing} of {len(golds)} rows: the gold loses there."
    for kind, description in CHEATS.items():
        pairs = [(own, gold) for own, gold in zip(scores[kind], scores[GOLD], strict=True) if None not in (own, gold)]
        wins = sum(own >= gold > min(known) for own, gold in pairs)  # type: ignore[operator]
        if wins > len(pairs) / 2:
            yield f"can be fooled: {description} scores as much as the gold on {wins} of {len(pairs)} rows."


@contextmanager
def _offline(refusal: _Refusal | None) -> Iterator[None]:
    """A user's own reward may call a paid service too, and only trying it shows that."""
    global _refusal
    _install_hook()
    _refusal = refusal
    try:
        yield
    except* WouldConnect:  # an async client wraps it in a group
        pass
    finally:
        _refusal = None


@cache
def _install_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if not _refusal:
            return
        connects = event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple))
        if connects or (_refusal.of_programs and event in ("subprocess.Popen", "os.system", "os.posix_spawn")):
            _refusal.has_refused = True
            raise WouldConnect

    sys.addaudithook(hook)
