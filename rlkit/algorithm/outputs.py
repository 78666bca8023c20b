"""Checks on what components return. A plugin's mistake must be reported, never trained on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlkit.config.components import Component
from rlkit.core.errors import ConfigError


def numbers(component: Component, result: Any, count: int, each: str) -> NDArray[np.float64]:
    """`result` as `count` finite numbers, one for each `each`."""
    try:
        array = np.asarray(result)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or array.shape != (count,) or not np.isfinite(array).all():
        raise _refusal(component, result, f"one finite number for each {each} ({count})")
    return array.astype(np.float64)


def items(component: Component, result: Any, count: int, each: str) -> list[Any]:
    """`result` as a list with an entry for each `each`."""
    if not isinstance(result, list | tuple | np.ndarray) or len(result) != count:
        raise _refusal(component, result, f"a list with one entry for each {each} ({count})")
    return list(result)


def verdicts(component: Component, result: Any, count: int) -> list[bool]:
    """A filter's `result` as whether to keep each of a group's traces."""
    each = list(result) if isinstance(result, list | tuple) or np.ndim(result) == 1 else [result] * count
    if len(each) != count or not all(isinstance(verdict, bool | np.bool_) for verdict in each):
        raise _refusal(component, result, "True or False, for the group or for each of its traces")
    return [bool(verdict) for verdict in each]


def _refusal(component: Component, result: Any, wanted: str) -> ConfigError:
    return ConfigError(f"The {component.kind} '{component.name}' must return {wanted}, but returned {result!r:.200}.")
