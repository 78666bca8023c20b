"""Finding runs, and putting those together that differ in their seed alone."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlkit.config import slots
from rlkit.core import secrets
from rlkit.core.errors import ConfigError
from rlkit.records.checkpoint.experiment import has_fingerprint
from rlkit.records.folder import RunFolder
from rlkit.records.metrics import Metrics

DEPTH = 4  # of a run below a folder that was named


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    folder: RunFolder
    config: dict[str, str]  # by dotted key
    lines: list[Metrics]


def find_runs(folders: list[Path]) -> list[Run]:
    paths: dict[Path, None] = {}
    for folder in folders:
        if not (found := list(_runs_in(folder.resolve(), DEPTH))):
            raise ConfigError(f"{folder} is not a run's folder, and holds none. Give an output_dir.")
        paths |= dict.fromkeys(found)
    root = Path(os.path.commonpath([path.parent for path in paths]))
    return [_read(path, str(path.relative_to(root))) for path in paths]


def differing_keys(runs: list[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.config)
    return [key for key in keys if len({run.config.get(key) for run in runs}) > 1]


def by_setting(runs: list[Run]) -> list[list[Run]]:
    keys = [key for key in differing_keys(runs) if key != "seed"]
    found: dict[tuple[Any, ...], list[Run]] = {}
    seen: Counter[tuple[Any, ...]] = Counter()
    for run in runs:
        setting = tuple(map(run.config.get, keys))
        seen[setting, run.config.get("seed")] += 1  # a repeat is no further seed, so it stands apart
        found.setdefault((setting, seen[setting, run.config.get("seed")]), []).append(run)
    return list(found.values())


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if (folder / "config.yaml").is_file() and RunFolder(folder).read_record():
        yield folder
    elif depth and folder.is_dir():
        for child in sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name)):
            yield from _runs_in(child, depth - 1)


def _read(path: Path, name: str) -> Run:
    folder = RunFolder(path)
    config = secrets.compared(folder.read_config())  # an earlier release stored keys as they were
    experiment = (folder.read_record() or {}).get("experiment", {})
    known = {key: value["content"] for key, value in experiment.items() if has_fingerprint(value)}
    known |= {key: digests for key, value in experiment.items() if (digests := secrets.DIGEST.findall(str(value)))}
    contents = {f"{key} (content)": str(digest) for key, digest in known.items()}
    return Run(name, folder, dict(_flat(config, "")) | contents, folder.read_metrics())


def _flat(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value and key not in slots.SINGLE + slots.MULTIPLE:
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, dict):
        used = [(name, own) for name, own in value.items() if own is not False]
        entries = (f"{name} {json.dumps(own, default=str)}" if own else name for name, own in used)
        yield key, ", ".join(entries) or "none"
    else:
        yield key, value if isinstance(value, str) else json.dumps(value, default=str)
