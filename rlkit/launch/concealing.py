"""Keeping a launch's secrets out of what Hydra writes, of the terminal and of the errors that leave it."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from hydra.core.override_parser.types import ChoiceSweep, Override, QuotedString
from omegaconf import DictConfig, ListConfig

from rlkit.core import secrets
from rlkit.core.errors import RunError


@contextmanager
def concealed(arguments: Sequence[str]) -> Iterator[None]:
    """Around a launch. It covers what plugins and libraries print, too."""
    with secrets.launching(), redirect_stdout(_Hiding(sys.stdout)), redirect_stderr(_Hiding(sys.stderr)):
        for argument in arguments:
            secrets.notice(argument)
        try:
            yield
        except Exception as error:
            report = "".join(traceback.format_exception(error))
            if secrets.hidden(report) == report:
                raise
            if not isinstance(error, RunError):
                raise RunError(secrets.hidden(report).rstrip()) from None
            error.args = secrets.hidden(error.args)
            raise error from None


def protect(config: DictConfig, overrides: list[Override]) -> None:
    """Put a reference in place of each secret that a composed config spells out. Hydra's own part comes last."""
    for name in config:
        if name != "hydra":
            _protect(config, name, str(name))
    for override in overrides:
        if isinstance(sweep := override._value, ChoiceSweep):
            for choice in sweep.list:
                secrets.protected(override.key_or_group, choice.text if isinstance(choice, QuotedString) else choice)
    _protect(config, "hydra", "hydra")
    job = config.hydra.job  # folders may be named after this, so it must not resolve to a secret
    job.override_dirname = secrets.unresolvable(job._get_node("override_dirname")._value())


def _protect(parent: DictConfig | ListConfig, name: Any, key: str) -> None:
    node: Any = parent._get_node(name)
    raw = node._value()
    if isinstance(raw, dict):
        for child in raw:
            _protect(node, child, f"{key}.{child}")
    elif isinstance(raw, list):
        for index in range(len(raw)):
            _protect(node, index, key)
    elif (safe := secrets.protected(key, raw)) != raw:
        node._set_value(safe)


class _Hiding:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(secrets.hidden(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
