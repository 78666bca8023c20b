"""Which checkpoints a launch keeps, so that it deletes none that an earlier launch was told to keep."""

from typing import Any

from rlkit.config.settings import Settings
from rlkit.core.errors import ConfigError, counted, suggest
from rlkit.records.folder import RunFolder
from rlkit.records.metrics import Metrics, is_a_loss
from rlkit.records.result import Result

KEPT_IN_A_NEW_RUN = 2


def with_keep_checkpoints(config: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """The config with a number in place of `trainer.keep_checkpoints=auto`."""
    if config["trainer"]["keep_checkpoints"] not in ("auto", None):
        return config
    keep = folder.read_config().get("trainer", {}).get("keep_checkpoints", KEPT_IN_A_NEW_RUN)
    return config | {"trainer": config["trainer"] | {"keep_checkpoints": keep}}


def best_step(metric: str | None, evaluations: list[Metrics], steps: list[int]) -> int | None:
    """The first of these steps with the best figure."""
    if not (metric and evaluations):
        return None
    if not any(metric in line for line in evaluations):
        names = [name for name in evaluations[-1] if name.startswith("eval/")]
        raise ConfigError(f"trainer.keep_best: no evaluation has given '{metric}'. {suggest(metric, names)}")
    figures = {int(line["step"]): line[metric] for line in evaluations if line["step"] in steps and metric in line}
    return (min if is_a_loss(metric) else max)(figures, key=figures.__getitem__, default=None)


def stalled(settings: Settings, evaluations: list[Metrics]) -> str | None:
    """A message, once `trainer.patience` evaluations in a row have brought no new best.

    Unless the user has named a metric, a lower held-out loss counts too: accuracy may stay at 0 for a while.
    """
    trainer, final = settings.trainer, settings.log.final_metric or ""
    if not (trainer.patience and evaluations):
        return None
    named = trainer.keep_best or (final if final.startswith("eval") else None)
    bests = {}
    for metric in [named] if named else [Result(None, evaluations).metric, "eval/loss"]:
        if measured := [line for line in evaluations if metric in line]:
            bests[metric] = best_step(metric, measured, [int(line["step"]) for line in measured]) or 0
    if not bests:
        return None
    metric = max(bests, key=bests.__getitem__)
    if (since := sum(line["step"] > bests[metric] for line in evaluations)) < trainer.patience:
        return None
    best = f"{metric} was best at step {bests[metric]}"
    return f"Stopped early: {best}, and {counted(since, 'evaluation')} since did no better."


def best_to_export(metric: str | None, evaluations: list[Metrics], steps: list[int]) -> int | None:
    """The best checkpoint's step, or 0 if the starting model's figure is better still."""
    if (best := best_step(metric, evaluations, steps)) is None:
        return None
    return best_step(metric, evaluations[::-1], [0, best])


def earlier_bests(folder: RunFolder, evaluations: list[Metrics], steps: list[int], metric: str | None) -> list[int]:
    """The checkpoints that were best by a measure that no longer applies. `metric` is None if none goes on."""
    kept = set((folder.read_record() or {}).get("kept", ()))
    earlier = folder.read_config().get("trainer", {}).get("keep_best")
    if earlier != metric and any(earlier in line for line in evaluations):
        kept.add(best_step(earlier, evaluations, steps))
    return sorted(kept & set(steps))
