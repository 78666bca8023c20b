"""Which checkpoints a launch keeps, so that it deletes none that an earlier launch was told to keep."""

from typing import Any

from rlkit.records.folder import RunFolder

KEPT_IN_A_NEW_RUN = 2


def with_keep_checkpoints(config: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """The config with a number in place of `trainer.keep_checkpoints=auto`."""
    if config["trainer"]["keep_checkpoints"] not in ("auto", None):
        return config
    keep = folder.read_config().get("trainer", {}).get("keep_checkpoints", KEPT_IN_A_NEW_RUN)
    return config | {"trainer": config["trainer"] | {"keep_checkpoints": keep}}
