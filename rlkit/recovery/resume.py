"""Deciding, without changing anything, where a launch goes on from."""

from dataclasses import dataclass, field
from pathlib import Path

from rlkit.core.errors import ConfigError
from rlkit.core.settings import Settings
from rlkit.core.state import Snapshot
from rlkit.records.folder import OUTPUTS, RunFolder
from rlkit.records.metrics import has_evaluation
from rlkit.recovery.checkpoints import Checkpoints, is_checkpoint
from rlkit.recovery.experiment import Experiment, differences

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
    changes = differences(record["experiment"], experiment) if record else {}
    if changes and not settings.resume.allow_changes:
        raise ConfigError(
            "\n  ".join([f"output_dir: {path} holds a run of another experiment:", *changes.values()])
            + f"\n{_UNTOUCHED} Name another folder, or go on with these changes by resume.allow_changes=true."
        )

    logged = int(lines[-1]["step"]) if lines else 0
    evaluated = not settings.task.eval or (bool(lines) and has_evaluation(lines[-1]))
    if exported == steps == logged and step in (None, steps) and evaluated and not damaged:
        return Start(experiment, steps, steps, finished=True)
    if step is None:
        _check_nothing_is_lost(path, damaged, logged if not steps else 0)
        return Start(experiment, steps, logged=logged)
    if steps < step:
        raise ConfigError(
            f"trainer.steps is {steps}, but the run in {path} is at step {step}. {_UNTOUCHED} Raise it, or to "
            f"evaluate that step, give model.path={store.path(step)} and another output_dir."
        )
    assert record and state
    # A position in other data means nothing, and the guard has yet to see the changed experiment fail.
    stale = {"order"} if "task.train" in changes else set()
    state = state.without(stale | ({"guard"} if changes else set()))
    return Start(experiment, record["horizon"], step, state, changes, damaged, logged)


def _check_nothing_is_lost(path: Path, damaged: dict[int, str], trained: int) -> None:
    """A run that died before its first checkpoint starts again, but not one whose checkpoints are gone."""
    problems = [f"step_{step} is damaged: {problem}" for step, problem in damaged.items()]
    if problems or trained or (path / "model").exists():
        found = "; ".join(problems) or "it has none"
        raise ConfigError(
            f"output_dir: the run in {path} has no whole checkpoint to go on from ({found}). {_UNTOUCHED} "
            "Restore one, or name another folder."
        )
