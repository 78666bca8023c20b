"""Deciding, without changing anything, where a launch goes on from."""

from dataclasses import dataclass, field
from pathlib import Path

from rlkit.core.errors import ConfigError
from rlkit.core.settings import Settings
from rlkit.core.state import Snapshot
from rlkit.records.folder import BETWEEN_STEPS, OUTPUTS, RunFolder
from rlkit.records.metrics import has_evaluation
from rlkit.recovery.checkpoints import Checkpoints, is_checkpoint
from rlkit.recovery.experiment import Experiment, differences, is_about_evaluation

_UNTOUCHED = "Nothing was changed."


@dataclass(frozen=True)
class Start:
    experiment: Experiment
    horizon: int  # the run's length at its first launch
    step: int = 0  # of the checkpoint to go on from; 0 is none
    state: Snapshot | None = None
    changes: dict[str, str] = field(default_factory=dict)  # of the experiment, which the user has allowed
    damaged: dict[int, str] = field(default_factory=dict)
    logged: int = 0  # the last step in the logs
    comparable_from: int = 0  # the first step since evaluation was last changed
    finished: bool = False


def check_ours(path: Path) -> None:
    """Refuse a folder in which a run would overwrite what is not a run's. Checkpoints copied into it are."""
    if RunFolder(path).read_record() is not None:
        return
    store = Checkpoints.of(path)
    copied = any(store.steps()) and all(map(is_checkpoint, store.root.iterdir()))
    for name in OUTPUTS:
        if (path / name).exists() and not (name == store.root.name and copied):
            raise ConfigError(
                f"output_dir: {path} already holds {name}, and is not the folder of an rlkit run. "
                f"{_UNTOUCHED} Name another folder."
            )


def find_start(path: Path, settings: Settings, experiment: Experiment) -> Start:
    steps, store, folder = settings.trainer.steps, Checkpoints.of(path), RunFolder(path)
    step, damaged = store.latest()
    state = Snapshot.read(store.path(step), "state") if step else None
    lines, exported = folder.read_metrics(), folder.exported_step()
    record = state["run"] if state else folder.read_record() if lines else None
    different = differences(record["experiment"], experiment) if record else {}
    logged, since = int(lines[-1]["step"]) if lines else 0, state["run"]["comparable_from"] if state else 0
    ended = bool(lines) and exported == steps == logged and step in (None, steps) and not damaged
    if ended and different:
        raise _refusal(
            f"{path} holds a finished run, made otherwise",
            different,
            f"Name another folder; to evaluate its model anew, with trainer.steps=0 and model.path={folder.model}."
            if steps
            else "Name another folder.",
        )
    if ended and (not settings.task.eval or has_evaluation(lines[-1])):
        return Start(experiment, steps, steps, comparable_from=since, finished=True)

    # Evaluation never disturbs training, so it may change, unless it picks the checkpoint to keep.
    changes = {k: line for k, line in different.items() if settings.trainer.keep_best or not is_about_evaluation(k)}
    if changes and not settings.resume.allow_changes:
        remedy = "Name another folder, or go on with these changes by resume.allow_changes=true."
        raise _refusal(f"{path} holds a run of another experiment", changes, remedy)
    if step is None:
        _check_nothing_is_lost(folder, damaged, logged if not steps else 0)
        return Start(experiment, steps, logged=logged)
    if steps < step:
        raise ConfigError(
            f"trainer.steps is {steps}, but the run in {path} is at step {step}. {_UNTOUCHED} Raise it, or to "
            f"evaluate that step, give model.path={store.path(step)} and another output_dir."
        )
    assert record and state
    # A position in other data means nothing, and the guard has yet to see the changed experiment fail.
    stale = {"order", "ahead"} if "task.train" in changes else set()
    state = state.without(stale | ({"guard"} if changes else set()))
    if any(map(is_about_evaluation, different)):
        since = step + any(line["step"] == step and has_evaluation(line) for line in lines)
    return Start(experiment, record["horizon"], step, state, changes, damaged, logged, since)


def _refusal(finding: str, lines: dict[str, str], remedy: str) -> ConfigError:
    return ConfigError("\n  ".join([f"output_dir: {finding}:", *lines.values()]) + f"\n{_UNTOUCHED} {remedy}")


def _check_nothing_is_lost(folder: RunFolder, damaged: dict[int, str], trained: int) -> None:
    """A run that died before its first checkpoint starts again, but not one whose checkpoints are gone."""
    problems = [f"step_{step} is damaged: {problem}" for step, problem in damaged.items()]
    if problems or trained or (folder.model.exists() and folder.exported_step() != BETWEEN_STEPS):
        found = "; ".join(problems) or "it has none"
        raise ConfigError(
            f"output_dir: the run in {folder.path} has no whole checkpoint to go on from ({found}). {_UNTOUCHED} "
            "Restore one, or name another folder."
        )
