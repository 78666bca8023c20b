"""A run's metrics, sent on to Weights & Biases."""

import sys
import uuid
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from rlkit.core import secrets
from rlkit.core.errors import ConfigError
from rlkit.records.metrics import Metrics


def check_tracking(project: str | None) -> None:
    if project and not find_spec("wandb"):
        raise ConfigError("log.wandb: Weights & Biases is not installed. Install rlkit[wandb], or set it to null.")


class Tracker:
    """Without a project it does nothing. A resumed run goes on under its id, and a failure later never ends one."""

    def __init__(self, project: str | None, folder: Path, config_yaml: str, warn: Callable[[str], None]) -> None:
        self.run, self.warn = None, warn
        if not project:
            return
        import wandb

        if not (named := folder / "wandb" / "id").exists():
            named.parent.mkdir(exist_ok=True)
            named.write_text(uuid.uuid4().hex)
        name = "/".join(folder.absolute().parts[-2:])
        names: dict[str, Any] = {"project": project, "id": named.read_text(), "name": name}
        arguments, sys.argv = sys.argv, secrets.shown(sys.argv)  # it records the command line
        try:
            settings = wandb.Settings(console="off", silent=True)
            self.run = wandb.init(
                **names, dir=folder, config=yaml.safe_load(config_yaml), resume="allow", settings=settings
            )
        except wandb.Error as error:
            raise ConfigError(f"log.wandb: {error} Or set WANDB_MODE=offline.") from None
        finally:
            sys.argv = arguments
        self.run.define_metric("*", step_metric="step")  # its own counter cannot go back to a checkpoint's step

    def log(self, line: Metrics) -> None:
        try:
            if self.run:
                self.run.log(line)
        except Exception as error:  # of its own process, its socket or its disk
            self.run = None
            self.warn(f"Weights & Biases failed, and gets no more of this run: {error}")

    def close(self) -> None:
        if self.run:
            self.run.finish()
