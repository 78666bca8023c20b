"""A run's folder. Only files with names of its own making are ever replaced or deleted."""

import json
import platform
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from rlkit.core import secrets
from rlkit.core.errors import ConfigError
from rlkit.core.files import read_versioned, sync, write_whole
from rlkit.core.trace import Credit, EvalResult, Group, Trace
from rlkit.records.board import Board, cut_events
from rlkit.records.exports import Export
from rlkit.records.metrics import Metrics, has_evaluation
from rlkit.records.rows import Row, evaluation_rows, rollout_rows

FORMAT = 1
THUMBNAIL_PIXELS = 256  # of the longer side
RECORD, METRICS, STAGING = "run.json", "metrics.jsonl", "model.partial"
_FOLDERS = ("rollouts", "eval", "tensorboard", "thumbnails", "model", "checkpoints", STAGING)
OUTPUTS = (METRICS, *_FOLDERS, "config.yaml", "versions.json", RECORD)
_LOG = re.compile(r"step_(\d{6,})\.jsonl(\.partial)?")
_ROLLOUT_SAMPLE = "samples/rollouts"
_PACKAGES = ("rlkit", "torch", "transformers", "tokenizers", "hydra-core", "math-verify", "ray", "deepspeed", "vllm")
_HEADER = "# To run this again: python -m rlkit --config-dir THIS_FOLDER [output_dir=NEW_FOLDER]\n"


class RunFolder:
    """It can be read at any time, and written while it is `opened`."""

    def __init__(self, path: Path, with_tokens: bool = False) -> None:
        self.path, self.with_tokens = path, with_tokens
        self.config = path / "config.yaml"
        self.model, self.best = Export(path / "model"), Export(path / "best", is_best=True)

    def read_record(self) -> dict[str, Any] | None:
        """None unless this is the folder of a run."""
        return read_versioned(self.path / RECORD, "rlkit_format", FORMAT, f"output_dir: {self.path} has format")

    def read_config(self) -> dict[str, Any]:
        """The last launch's, unresolved. It is empty unless this is the folder of a run."""
        if self.read_record() is None or not self.config.is_file():
            return {}
        try:
            config = yaml.safe_load(self.config.read_bytes())
        except yaml.YAMLError as error:
            raise ConfigError(f"{self.config} is not YAML: {error}") from None
        return config if isinstance(config, dict) else {}

    def read_metrics(self) -> list[Metrics]:
        return _read_lines(self.path / METRICS)

    def read_evaluation(self, step: int) -> list[Row]:
        return _read_lines(self._log("eval", step))

    def logs(self, name: str) -> dict[int, Path]:
        """The whole ones of `rollouts` or `eval`, by rising step."""
        matches = ((_LOG.fullmatch(path.name), path) for path in (self.path / name).glob("step_*"))
        return dict(sorted((int(match[1]), path) for match, path in matches if match and not match[2]))

    def thumbnail(self, digest: str) -> Path:
        return self.path / "thumbnails" / f"{digest}.jpg"

    @contextmanager
    def opened(self, step: int, config_yaml: str, record: dict[str, Any]) -> Iterator[None]:
        """With the logs cut back to this step. Doing so twice is harmless, so a crash on the way is too."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_whole(self.path / RECORD, [json.dumps({"rlkit_format": FORMAT, **record}, indent=1)])
        if step:
            self._keep_config(self.path / f"config.until_step_{step}.yaml", config_yaml)
        write_whole(self.config, [_HEADER, config_yaml])
        write_whole(self.path / "versions.json", [json.dumps(_versions(), indent=2), "\n"])
        self._cut_back(step)
        with closing(Board(self.path / "tensorboard")) as self._board:
            yield

    def write_metrics(self, step: int, metrics: Metrics) -> None:
        """The line comes last, so where it is whole, all else of the step is."""
        self._board.scalars(step, metrics)
        with (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **metrics}, allow_nan=False) + "\n")

    def rewrite_metrics(self, lines: list[Metrics]) -> None:
        _write_lines(self.path / METRICS, lines)

    def write_rollouts(self, step: int, groups: list[Group], credits: dict[Trace, list[Credit]]) -> None:
        self._write_thumbnails(groups)
        _write_lines(self._log("rollouts", step), rollout_rows(groups, credits, self.with_tokens))
        self._board.sample(step, _ROLLOUT_SAMPLE, groups[0][0])

    def write_evaluation(self, step: int, results: list[EvalResult]) -> None:
        self._write_thumbnails(group for result in results for group in result.groups)
        _write_lines(self._log("eval", step), evaluation_rows(results, self.with_tokens))
        for result in results:
            self._board.sample(step, f"samples/eval/{result.name}", result.groups[0][0])

    def sync(self) -> None:
        self._board.flush()
        for path in (self.path / METRICS, self.path / "rollouts", self.path / "eval", self.path):
            with suppress(FileNotFoundError):
                sync(path)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A scratch folder on the same disk."""
        shutil.rmtree(staging := self.path / STAGING, ignore_errors=True)
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _keep_config(self, target: Path, present_yaml: str) -> None:
        earlier, present = self.read_config(), yaml.safe_load(present_yaml)
        safe = secrets.cleaned(earlier, present, secrets.shown)
        if not earlier or safe == present or target.exists():
            return
        if safe == earlier:
            self.config.rename(target)
        else:
            write_whole(target, [yaml.safe_dump(safe, allow_unicode=True, sort_keys=False)])

    def _write_thumbnails(self, groups: Iterable[Group]) -> None:
        for image in (image for group in groups for image in group[0].task.images):
            if not (path := self.thumbnail(image.digest)).exists():
                path.parent.mkdir(exist_ok=True)
                image.thumbnail(THUMBNAIL_PIXELS).save(partial := path.with_name("partial"), "JPEG", quality=85)
                partial.replace(path)

    def _cut_back(self, step: int) -> None:
        lines = [line for line in self.read_metrics() if line["step"] <= step]
        concluded = bool(step and lines) and lines[-1]["step"] == step and has_evaluation(lines[-1])
        last = step if concluded else step - 1
        for export in (self.model, self.best):
            if (export.step or 0) > step:
                export.withdraw()
        if (self.path / METRICS).exists():
            self.rewrite_metrics([line for line in lines if line["step"] <= last])
        for name, limit in (("rollouts", step), ("eval", last)):
            for path in (self.path / name).glob("step_*"):
                if (match := _LOG.fullmatch(path.name)) and (match[2] or int(match[1]) > limit):
                    path.unlink()
        cut_events(self.path / "tensorboard", lambda at, tag: at <= (step if tag.startswith(_ROLLOUT_SAMPLE) else last))

    def _log(self, name: str, step: int) -> Path:
        return self.path / name / f"step_{step:06d}.jsonl"


def _write_lines(path: Path, rows: Iterable[Row]) -> None:
    path.parent.mkdir(exist_ok=True)
    write_whole(path, (json.dumps(row) + "\n" for row in rows))


def _read_lines(path: Path) -> list[Row]:
    """A crash can tear the last line. Any other that is broken has been changed by someone."""
    *whole, _ = path.read_bytes().split(b"\n") if path.exists() else [b""]
    rows = []
    for number, line in enumerate(whole, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError:
            raise ConfigError(f"{path}, line {number}: this is not JSON. Mend or remove the line.") from None
    return rows


def _versions() -> dict[str, Any]:
    versions = {"python": platform.python_version(), **dict.fromkeys(_PACKAGES)}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
