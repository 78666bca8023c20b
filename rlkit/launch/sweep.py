"""The jobs of a sweep, each run to its own end, and the table of what they came to."""

import gc
import math
import shlex
import statistics
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from rlkit.core.errors import ConfigError, RunError, suggest
from rlkit.records.folder import RunFolder
from rlkit.records.result import Result
from rlkit.records.terminal import Terminal, print_error


@dataclass
class SweepJob:
    name: str  # of its folder
    overrides: dict[str, str]
    result: Result = field(default_factory=Result)
    status: int = 0

    @property
    def outcome(self) -> str:
        if self.status:
            return "failed"
        return "" if math.isnan(self.result.final) else f"{self.result.metric} {self.result.final:.4g}"


@dataclass
class Sweep:
    find_folder: Callable[[DictConfig], Path]
    run: Callable[[DictConfig, Path], Result]
    jobs: list[SweepJob] = field(default_factory=list)

    def job(self, config: DictConfig) -> float:
        """Its final metric, for a sweeper that searches. Optuna's would end at a NaN, so a failure gives the worst."""
        hydra = HydraConfig.get()
        overrides = cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))
        pairs = (override.lstrip("+").partition("=") for override in overrides)
        self.jobs.append(job := SweepJob(str(hydra.job.num), {key: value for key, _, value in pairs}))
        try:
            try:
                job.name = (folder := self.find_folder(config)).name
            finally:
                Terminal().say(f"\nJob {job.name}: {' '.join(overrides)}", "bold")
            job.result = result = self.run(config, folder)
            if result.chosen and result.metrics and math.isnan(result.final):
                hint = suggest(result.chosen, result.metrics[-1])
                Terminal().warn(f"log.final_metric: the run has no '{result.chosen}'. {hint}")
        except RunError as error:
            print_error(error)
            job.status = error.exit_status
        except (Exception, SystemExit):
            traceback.print_exc()
            job.status = 1
        gc.collect()  # the job's model goes before the next one loads
        worst = -math.inf if "maximize" in str(hydra.sweeper.get("direction")) else math.inf
        return worst if math.isnan(job.result.final) else job.result.final

    def conclude(self, folder: Path) -> int:
        """Show the table, and return the exit status."""
        terminal, keys = Terminal(), dict.fromkeys(key for job in self.jobs for key in job.overrides)
        swept = [key for key in keys if len({job.overrides.get(key) for job in self.jobs}) > 1]
        rows = [[job.name, *(job.overrides.get(key, "") for key in swept), job.outcome] for job in self.jobs]
        terminal.say("\nSweep", "bold")
        terminal.table(rows, ["job", *swept, "result"])
        if "seed" in swept:
            swept.remove("seed")
            terminal.say("\nOver seeds", "bold")
            terminal.table(self._over_seeds(swept), [*swept, "runs", "mean", "least", "most"])
        if any(job.result.output_dir for job in self.jobs):
            terminal.say(f"\nFor curves and samples: python -m rlkit.report {shlex.quote(str(folder))}")
        if failed := [job.name for job in self.jobs if job.status]:
            print_error(RunError(f"{len(failed)} of {len(self.jobs)} jobs failed: {', '.join(failed)}."))
        return max((job.status for job in self.jobs), default=0)

    def _over_seeds(self, keys: list[str]) -> list[list[str]]:
        finals: dict[tuple[str, ...], list[float]] = {}
        for job in self.jobs:
            finals.setdefault(tuple(job.overrides.get(key, "") for key in keys), []).append(job.result.final)
        return [[*values, *_summary(own)] for values, own in finals.items()]


def check_sweeps_folder(folder: Path) -> None:
    """Refuse one in which Hydra's sweepers would overwrite what no sweep of rlkit's wrote."""
    if RunFolder(folder).read_record():
        raise ConfigError(f"output_dir: {folder} holds a single run, so a sweep needs another folder.")
    record = folder / "multirun.yaml"
    if record.is_file() and b"name: rlkit\n" in record.read_bytes():
        return
    for path in (record, folder / "optimization_results.yaml"):
        if path.exists():
            raise ConfigError(
                f"output_dir: {folder} already holds {path.name}, and is not the folder of an rlkit sweep. "
                "Nothing was changed. Name another folder."
            )


def _summary(finals: list[float]) -> list[str]:
    """It says how many are missing: the runs that fail are often the bad ones."""
    known = [final for final in finals if not math.isnan(final)]
    count = str(len(known)) if len(known) == len(finals) else f"{len(known)} of {len(finals)}"
    return [count, *(f"{figure(known):.4g}" if known else "" for figure in (statistics.fmean, min, max))]
