"""Which checkpoints a launch keeps, so that it deletes none that an earlier launch was told to keep."""

from typing import Any

from rlkit.core.errors import ConfigError, suggest
from rlkit.records.folder import RunFolder
from rlkit.records.metrics import Metrics

KEPT_IN_A_NEW_RUN = 2


def with_keep_checkpoints(config: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """The config with a number in place of `trainer.keep_checkpoints=auto`."""
    if config["trainer"]["keep_checkpoints"] not in ("auto", None):
        return config
    keep = folder.read_config().get("trainer", {}).get("keep_checkpoints", KEPT_IN_A_NEW_RUN)
    return config | {"trainer": config["trainer"] | {"keep_checkpoints": keep}}


def best_step(metric: str | None, evaluations: list[Metrics], steps: list[int]) -> int | None:
    """The first of these steps with the highest figure."""
    if not (metric and evaluations):
        return None
    if not any(metric in line for line in evaluations):
        names = [name for name in evaluations[-1] if name.startswith("eval/")]
        raise ConfigError(f"trainer.keep_best: no evaluation has given '{metric}'. {suggest(metric, names)}")
    figures = {int(line["step"]): line[metric] for line in evaluations if line["step"] in steps and metric in line}
    return max(figures, key=figures.__getitem__, default=None)


def best_to_export(metric: str | None, evaluations: list[Metrics], steps: list[int]) -> int | None:
    """The best checkpoint's step, or 0 if the starting model's figure is higher still."""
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
