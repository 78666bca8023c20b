"""The data and functions that a Python caller has passed to `rlkit.train`. A config holds only their names."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rlkit.core.errors import ConfigError

PREFIX = "<python>:"
VALUE = f"{PREFIX}value "  # begins the name of an override's value
_objects: ContextVar[dict[str, Any]] = ContextVar("passed")


@contextmanager
def passing(objects: dict[str, Any]) -> Iterator[None]:
    """For the length of a launch. Each key begins with the `PREFIX`."""
    token = _objects.set(objects)
    try:
        yield
    finally:
        _objects.reset(token)


def is_passed(name: str) -> bool:
    return name.startswith(PREFIX)


def find(name: str, argument: str) -> Any:
    """`argument` is the one of `rlkit.train` that passes such an object."""
    if name not in _objects.get({}):
        raise ConfigError(
            f"'{name.removeprefix(PREFIX)}' was passed to rlkit.train from Python, and a run's folder holds no copy of "
            f"it. To resume or repeat the run, call rlkit.train with the same {argument} again."
        )
    return _objects.get()[name]
