"""A coefficient that changes over a run."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic_core import core_schema

KINDS = ("stages", "linear")
_FORMS = "a number, {stages: [[0, 1.0], [0.3, 0.2]]} or {linear: [[0, 0.02], [0.1, 0]]}"


@dataclass(frozen=True)
class Schedule:
    """Points of (fraction of the run, value). `stages` holds each value from its point on; `linear` interpolates.

    As the type of a component's parameter it accepts a number, `{stages: points}` or `{linear: points}`.
    """

    kind: Literal["stages", "linear"]
    points: tuple[tuple[float, float], ...]

    def at(self, progress: float) -> float:
        fractions, values = zip(*self.points, strict=True)
        if self.kind == "linear":
            return float(np.interp(progress, fractions, values))
        return values[int(np.searchsorted(fractions, progress, side="right")) - 1]

    @property
    def values(self) -> list[float]:
        return [value for _, value in self.points]

    @classmethod
    def parse(cls, spec: Any) -> "Schedule":
        if isinstance(spec, Schedule):
            return spec
        if _is_number(spec):
            return cls("stages", ((0.0, float(spec)),))
        if not isinstance(spec, dict) or len(spec) != 1 or next(iter(spec)) not in KINDS:
            raise ValueError(f"must be {_FORMS}")
        ((kind, points),) = spec.items()
        if not (isinstance(points, list) and points and all(map(_is_point, points))):
            raise ValueError(f"needs a list of [fraction of the run, value] points, as in {_FORMS}")
        fractions = [fraction for fraction, _ in points]
        if fractions[0] != 0 or fractions[-1] > 1 or any(a >= b for a, b in itertools.pairwise(fractions)):
            raise ValueError("needs fractions of the run that start at 0, rise, and end at 1 or before")
        return cls(kind, tuple((float(fraction), float(value)) for fraction, value in points))

    def __str__(self) -> str:
        if len(self.points) == 1:
            return f"{self.values[0]:g}"
        return f"{self.kind} " + ", ".join(f"{value:g} at {fraction:.0%}" for fraction, value in self.points)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(cls.parse)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _is_point(point: Any) -> bool:
    return isinstance(point, list) and len(point) == 2 and all(map(_is_number, point))
