"""Deciding, without changing anything, where a launch goes on from."""

from dataclasses import dataclass, field
from pathlib import Path

from rlkit.config.settings import Settings
from rlkit.core.errors import ConfigError
from rlkit.core.state import Snapshot
from rlkit.records.checkpoint.experiment import Experiment, changes_scores, differences, is_about_evaluation, is_code
from rlkit.records.checkpoint.retention import earlier_bests
from rlkit.records.checkpoint.store import CheckpointStore, read_manifest
from rlkit.records.exports import BETWEEN_STEPS
from rlkit.records.folder import OUTPUTS, RunFolder
from rlkit.records.metrics import has_evaluation

_UNTOUCHED = "Nothing was changed."


@dataclass(frozen=True)
class ResumeState:
    experiment: Experiment
    horizon: int  # the run's length at its first launch
    step: int = 0  # of the checkpoint to go on from; 0 is none
    state: Snapshot | None = None
    changes: dict[str, str] = field(default_factory=dict)  # of the experiment, which the user has allowed
    damaged: dict[int, str] = field(default_factory=dict)
    logged: int = 0  # the last step in the logs
    comparable_from: int = 0  # the first step since evaluation was last changed
    finished: bool = False
    kept: list[int] = field(default_factory=list)  # the steps of checkpoints that are never deleted
    evaluates_again: bool = False


def check_ours(path: Path, *, keeps_best: bool) -> None:
    """Refuse a folder in which a run would overwrite what is not a run's. Checkpoints copied into it are."""
    folder = RunFolder(path)
    if folder.read_record() is not None:
        folder.model.check_ours()
        if keeps_best:
            folder.best.check_ours()
        return
    store = CheckpointStore(path)
    copied = any(store.steps()) and all(map(read_manifest, store.root.iterdir()))
    for name in (*OUTPUTS, folder.best.path.name) if keeps_best else OUTPUTS:
        if (path / name).exists() and not (name == store.root.name and copied):
            raise ConfigError(
                f"output_dir: {path} already holds {name}, and is not the folder of an rlkit run. "
                f"{_UNTOUCHED} Name another folder."
            )


def find_start(path: Path, settings: Settings, experiment: Experiment) -> ResumeState:
    steps, store, folder = settings.trainer.steps, CheckpointStore(path), RunFolder(path)
    step, damaged = store.latest()
    state = Snapshot.read(store.path(step), "state") if step else None
    lines, exported = folder.read_metrics(), folder.model.step or 0
    record = state["run"] if state else folder.read_record() if lines else None
    # A checkpoint of an earlier release has no record of the code, but the folder has one once it has been resumed.
    code = {key: value for key, value in (folder.read_record() or {}).get("experiment", {}).items() if is_code(key)}
    different = differences(code | record["experiment"], experiment) if record else {}
    logged, since = int(lines[-1]["step"]) if lines else 0, state["run"]["comparable_from"] if state else 0
    is_untrained = bool(lines) and not (step or logged or damaged)
    if is_untrained and all(map(is_code, different)) and _may_score_otherwise(folder, settings, experiment, code):
        _check_nothing_is_lost(folder, damaged, 0)
        return ResumeState(experiment, steps, evaluates_again=True)
    ended = bool(lines) and exported == steps == logged and step in (None, steps) and not damaged
    if ended and different:
        anew = f"; to evaluate its model anew, with trainer.steps=0 and model.path={folder.model.path}" if steps else ""
        raise _refusal(f"{path} holds a finished run with different settings", different, f"Name another folder{anew}.")
    if ended and (not settings.task.eval or has_evaluation(lines[-1])):
        return ResumeState(experiment, steps, steps, comparable_from=since, finished=True)

    # Evaluation never disturbs training, so it may change, unless it picks the checkpoint to keep.
    changes = {k: line for k, line in different.items() if settings.trainer.keep_best or not is_about_evaluation(k)}
    if changes and not settings.resume.allow_changes:
        remedy = "Name another folder, or go on with these changes by resume.allow_changes=true."
        raise _refusal(f"{path} holds a run of another experiment", changes, remedy)
    if step is None:
        _check_nothing_is_lost(folder, damaged, logged if not steps else 0)
        return ResumeState(experiment, steps, logged=logged)
    if steps < step:
        raise ConfigError(
            f"trainer.steps is {steps}, but the run in {path} is at step {step}. {_UNTOUCHED} Raise it, or to "
            f"evaluate that step, give model.path={store.path(step)} and another output_dir."
        )
    assert record and state
    # A position in other data means nothing, and the guard has yet to see the changed experiment fail.
    stale = {"order": "task.train" in changes, "ahead": "task.train" in changes, "guard": bool(changes)}
    state = Snapshot({name: own for name, own in state.tree.items() if not stale.get(name)}, state.tensors)
    evaluations = [line for line in lines if has_evaluation(line) and line["step"] >= since]
    metric = settings.trainer.keep_best
    if any(map(changes_scores, different)):
        metric, since = None, step + any(line["step"] == step and has_evaluation(line) for line in lines)
    kept = earlier_bests(folder, evaluations, store.steps(), metric)
    return ResumeState(experiment, record["horizon"], step, state, changes, damaged, logged, since, kept=kept)


def _may_score_otherwise(folder: RunFolder, settings: Settings, experiment: Experiment, recorded: Experiment) -> bool:
    """Whether the code or the precision differs from that of the folder's evaluation, or is not on record."""
    code = {key: value for key, value in experiment.items() if is_code(key)}
    dtype = folder.read_config().get("model", {}).get("dtype")
    is_other_precision = {"float32": "fp32", "bfloat16": "bf16"}.get(dtype, dtype) != settings.model.dtype
    return is_other_precision or bool(code.keys() - recorded.keys() or differences(recorded, code))


def _refusal(finding: str, lines: dict[str, str], remedy: str) -> ConfigError:
    return ConfigError("\n  ".join([f"output_dir: {finding}:", *lines.values()]) + f"\n{_UNTOUCHED} {remedy}")


def _check_nothing_is_lost(folder: RunFolder, damaged: dict[int, str], trained: int) -> None:
    """A run that died before its first checkpoint starts again, but not one whose checkpoints are gone."""
    problems = [f"step_{step} is damaged: {problem}" for step, problem in damaged.items()]
    if problems or trained or (folder.model.path.exists() and folder.model.step != BETWEEN_STEPS):
        found = "; ".join(problems) or "it has none"
        raise ConfigError(
            f"output_dir: the run in {folder.path} has no whole checkpoint to go on from ({found}). {_UNTOUCHED} "
            "Restore one, or name another folder."
        )
