"""`task.rewards=auto`: the built-in reward that suits the data's golds."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from rlkit.config.settings import Settings
from rlkit.core.errors import ConfigError
from rlkit.data.columns import ReadOptions
from rlkit.data.loading import GENERATED, keys_of, sources_of
from rlkit.data.readers.rows import RowError
from rlkit.data.readers.sources import source_rows
from rlkit.data.schema import Schema

AUTO = "auto"
CHOICES = ("math", "choice", "label")
SAMPLED_ROWS = 2000  # the first of each file
MOST_LABELS = 100  # beyond this, golds that seldom repeat are open answers
_WORD_FIRST = re.compile(r"(?![\d\s]|[-+.$€£(\[]+\d)[^\\^={}]*")
_MATHS = re.compile(r"[\d\s,./%$€£()+*-]+|.*[\\^={}].*", re.DOTALL)


def with_reward_chosen(settings: Settings) -> tuple[Settings, str | None]:
    """The settings with a reward in the place of `auto`, and its name if the golds chose it.

    An entry for one of the three, as in `task.rewards.math.seconds=9`, is the user's own choice.
    """
    rewards = dict(settings.task.rewards)
    if AUTO not in rewards:
        return settings, None
    removed = settings.removed["task.rewards"]
    named = next((name for name in CHOICES if name in (*rewards, *removed, settings.task.correct)), None)
    name = named or reward_for(_golds(settings))
    entry = rewards[AUTO] | rewards.pop(name, {})
    rewards = {(name if key == AUTO else key): (entry if key == AUTO else own) for key, own in rewards.items()}
    if name in removed:
        del rewards[name]
    if not rewards:
        raise ConfigError("task.rewards is empty; name at least one, as in task.rewards=math.")
    task = settings.task.model_copy(update={"rewards": rewards})
    return settings.model_copy(update={"task": task}), None if named or name not in rewards else name


def reward_for(golds: list[str | None]) -> str:
    """None stands for a row with options, which all three rewards score alike."""
    texts = [gold for gold in golds if gold is not None]
    if golds and not texts:
        return "choice"
    words = sum(bool(_WORD_FIRST.fullmatch(gold)) for gold in texts)
    maths = sum(bool(_MATHS.fullmatch(gold)) for gold in texts)
    is_open = len(set(texts)) > max(MOST_LABELS, len(texts) / 2)
    return "label" if words > len(texts) / 2 and maths <= len(texts) / 4 and not is_open else "math"


def _golds(settings: Settings) -> list[str | None]:
    """Training's, if there is training, so that a change of evaluation leaves the reward alone."""
    sources = sources_of(settings)
    golds: list[str | None] = []
    for source in (own for own in sources if own.split == sources[0].split and own.settings.path != GENERATED):
        keys = replace(keys_of(source, settings.task), worked_solutions=True)
        with suppress(ConfigError):  # loading the source reports it, with its key
            golds += list(_first_golds(source.settings.path, keys))
    return golds


def _first_golds(path: str, keys: ReadOptions) -> Iterator[str | None]:
    """Those of each file's first rows, with None for a row that has options. Loading reports any bad rows."""
    for rows in source_rows(path, keys, lambda note: None):
        schema = None
        for _, row in islice(rows.numbered, SAMPLED_ROWS):
            with suppress(RowError):
                schema = schema or Schema(row, keys, arrow=rows.arrow)
                task = schema.parse(row)
                yield None if task.options else task.answer
