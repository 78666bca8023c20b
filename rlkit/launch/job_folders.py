"""Which folder of a sweep is a job's. It goes by the saved configs, so the order of the jobs does not matter."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any

from rlkit.core import secrets
from rlkit.records.checkpoint.experiment import flat, is_about_evaluation, is_free, without_free_parameters
from rlkit.records.folder import RunFolder

Flat = dict[str, Any]  # a config as it is saved, by dotted key
_PATHS = ("model.path", "task.train")  # files may move, and a resume checks their content


@dataclass
class JobFolders:
    root: Path
    swept: set[str]  # the keys that the sweeper varies
    named: set[str]  # the keys that are given one value
    grid: list[Flat] = field(default_factory=list)  # the jobs that have been composed
    _taken: set[Path] = field(default_factory=set)

    def find(self, config: Flat, number: int) -> Path:
        """The folder in which this job has run, or else a new one, if possible that of its number."""
        numbered = sorted((p for p in self.root.iterdir() if p.name.isdecimal()), key=lambda path: int(path.name))
        saved = {path: dict(flat(own)) for path in numbered if (own := RunFolder(path).read_config())}
        saved = {path: secrets.cleaned(own, config, secrets.shown) for path, own in saved.items()}
        matching = [p for p in saved if p not in self._taken and self._is_same_job(config, saved[p], saved.values())]
        if matching:
            folder = min(matching, key=lambda path: len(_differing([config, saved[path]])))
        else:
            unused = (path for index in count() if not (path := self.root / str(index)).exists())
            free = (path for path in chain([self.root / str(number)], unused) if path not in self._taken)
            folder = next(path for path in free if path not in saved)
        self._taken.add(folder)
        return folder

    def _is_same_job(self, config: Flat, other: Flat, all_saved: Iterable[Flat]) -> bool:
        """Any other difference is left to the resume, which allows it or refuses it."""
        varied = _differing(self.grid) | {key for key in config if _overlaps(key, self.swept)}
        if any(config.get(key) != other.get(key) for key in varied):
            return False
        telling = _differing([_experiment(own) for own in all_saved], absent_differs=False)
        if not config.get("resume.allow_changes"):
            named = {key for key in config if _overlaps(key, self.named)}
            telling |= {key for key in named if not key.startswith(_PATHS) and not is_about_evaluation(key)}
            telling.add("model.dtype")
        ours, theirs = _experiment(config), _experiment(other)
        return all(ours[key] == theirs[key] for key in telling & ours.keys() & theirs.keys())


def _experiment(config: Flat) -> Flat:
    """Without what may change in a resume. Precision may, but two precisions give two results."""
    kept = {key: value for key, value in config.items() if key == "model.dtype" or not is_free(key)}
    values = {key: without_free_parameters(key, value) for key, value in kept.items()}
    return json.loads(secrets.REFERENCE.sub(secrets.UNCOMPARED, json.dumps(values, default=str)))


def _differing(configs: list[Flat], *, absent_differs: bool = True) -> set[str]:
    found = set()
    for key in set(chain.from_iterable(configs)):
        first, *rest = [config.get(key) for config in configs if absent_differs or key in config]
        if any(value != first for value in rest):
            found.add(key)
    return found


def _overlaps(key: str, overridden: set[str]) -> bool:
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in overridden)
