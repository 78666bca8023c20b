"""`task.rewards=auto`: the built-in reward that suits the data's golds."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from rlkit.config.settings import Settings
from rlkit.core.errors import ConfigError
from rlkit.data.columns import ReadOptions
from rlkit.data.loading import GENERATED, DataSource, keys_of, sources_of
from rlkit.data.readers.rows import RowError
from rlkit.data.readers.sources import source_rows
from rlkit.data.schema import Schema

AUTO = "auto"
CHOICES = ("math", "choice", "label")
SAMPLED_ROWS = 2000  # the first of each file
MOST_LABELS = 100  # beyond this, golds that seldom repeat are open answers
_WORD_FIRST = re.compile(r"(?![\d\s]|[-+.$€£(\[]+\d)[^\\^={}]*")
_MATHS = re.compile(r"[\d\s,./%$€£()+*-]+|.*[\\^={}].*", re.DOTALL)
_NUMBER = re.compile(r"-?\d+(\.\d+)?")

Golds = list[str | None]  # None stands for a row with options


def with_reward_chosen(settings: Settings) -> tuple[Settings, set[str]]:
    """The settings with a reward in the place of each `auto`, and the names of those that the golds chose.

    An entry for one of the three, as in `task.rewards.math.seconds=9`, is the user's own choice. If the sources' golds
    are of different kinds, each source gets a reward of its own.
    """
    task, sources, removed = settings.task, sources_of(settings), settings.removed["task.rewards"]
    named = next((name for name in CHOICES if name in (*task.rewards, *removed, task.correct)), None)
    sharing = [source for source in sources if "rewards" not in source.settings.overrides]
    undecided = [source for source in sources if AUTO in source.task.rewards and not (named and source in sharing)]
    if settings.learns_from_data:
        common = None
        train = [source for source in sources if source.split == "train"]
        own = {source: _for_evaluation(source, train) for source in undecided if source.split == "eval"}
    else:
        # Training's golds decide, so that a change of evaluation leaves the reward alone.
        deciding = [source for source in sharing if source in undecided and source.split == sharing[0].split]
        golds = {source: _golds(source) for source in deciding}
        common = reward_for([gold for found in golds.values() for gold in found])
        is_mixed = len({reward_for(found) for found in golds.values() if found} - {"choice"}) > 1
        apart = [source for source in undecided if is_mixed or source not in sharing]
        firsts = {source.name: source for source in reversed(apart)}
        by_name = {name: reward_for(golds.get(source) or _golds(source)) for name, source in firsts.items()}
        if len(task.train) == 1 and apart and apart[0].split == "train":  # every set has its overrides
            by_name = dict.fromkeys(by_name, by_name[apart[0].name])
        own = {source: by_name[source.name] for source in apart}

    update: dict[str, Any] = {"train": dict(task.train), "eval": dict(task.eval)}
    for source, name in own.items():
        rewards = _in_place_of_auto(source.task.rewards, name)
        update[source.split][source.name] = source.settings.model_copy(update={"rewards": rewards})
    chosen = set(own.values())
    if AUTO in task.rewards:
        update["rewards"] = _in_place_of_auto(task.rewards, None if named in removed else named or common)
        if not (update["rewards"] or settings.learns_from_data):
            raise ConfigError("task.rewards is empty; name at least one, as in task.rewards=math.")
        chosen |= set() if named else {common}
    return settings.model_copy(update={"task": task.model_copy(update=update)}), set(filter(None, chosen))


def reward_for(golds: Golds) -> str:
    """All three rewards score a row with options alike."""
    texts = [gold for gold in golds if gold is not None]
    if golds and not texts:
        return "choice"
    words = sum(bool(_WORD_FIRST.fullmatch(gold)) for gold in texts)
    maths = sum(bool(_MATHS.fullmatch(gold)) for gold in texts)
    is_open = len(set(texts)) > max(MOST_LABELS, len(texts) / 2)
    return "label" if words > len(texts) / 2 and maths <= len(texts) / 4 and not is_open else "math"


def answer_column(source: DataSource) -> list[str]:
    """Each gold of a source whose rows may have none, once."""
    return list(dict.fromkeys(filter(None, _golds(source, needs_answer=False, most=None))))


def _for_evaluation(source: DataSource, train: list[DataSource]) -> str | None:
    """For a run that learns from a data set. No format is asked for there, so the reward must do without a marker."""
    golds = [gold for gold in _golds(source, needs_answer=False) if gold != ""]
    if {str(gold).lower() for gold in golds} <= {"true", "false"}:  # none, or verdicts on the rows' own replies
        return None
    if reward_for(golds) == "choice":
        return "choice"
    if all(gold and _NUMBER.fullmatch(gold) for gold in golds):
        return "last_number"
    trained = [gold for other in train for gold in _golds(other, needs_answer=False) if gold]
    do_repeat = len({*golds, *trained}) <= max(len(golds), len(trained)) / 2
    return "label" if do_repeat and reward_for(golds) == "label" else None


def _in_place_of_auto(rewards: dict[str, Any], name: str | None) -> dict[str, Any]:
    others = {key: entry for key, entry in rewards.items() if key != name}
    if name is None:
        return {key: entry for key, entry in others.items() if key != AUTO}
    entry = rewards[AUTO] | rewards.get(name, {})
    return {(name if key == AUTO else key): (entry if key == AUTO else own) for key, own in others.items()}


def _golds(source: DataSource, *, needs_answer: bool = True, most: int | None = SAMPLED_ROWS) -> Golds:
    keys = replace(keys_of(source), worked_solutions=True, needs_answer=needs_answer)
    with suppress(ConfigError):  # loading the source reports it, with its key
        return [] if source.settings.path == GENERATED else list(_first_golds(source.settings.path, keys, most))
    return []


def _first_golds(path: str, keys: ReadOptions, most: int | None) -> Iterator[str | None]:
    """Those of each file's first rows. Loading reports any bad rows."""
    for rows in source_rows(path, keys, lambda note: None):
        schema = None
        for _, row in islice(rows.numbered, most):
            with suppress(RowError):
                schema = schema or Schema(row, keys, arrow=rows.arrow)
                task = schema.parse(row)
                yield None if task.options and task.answer else task.answer
