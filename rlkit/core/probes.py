"""Probes measure more of each sampled token than its log-prob, while the policy scores a branch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from rlkit.core.trace import Measure, Trace


@dataclass(frozen=True)
class Probe:
    measures: tuple[Measure, ...] = ()  # 0 on a branch without images
    # From (attend, tree, samples, layers) to an `Attend`, whose `found` is [targets, measures] after the pass.
    hook: Callable[..., Any] | None = None
    metrics: Callable[[list[Trace]], dict[str, float | None]] = lambda _: {}  # None where no trace was measured

    @property
    def columns(self) -> tuple[Measure, ...]:
        """All that a pass with this probe gives."""
        return ("logprobs", "entropy", *self.measures)


ENTROPY = Probe()
PROBES: list[Probe] = []  # a module adds its own as it is imported


def needed_probes(needs: Iterable[Measure]) -> list[Probe]:
    return [probe for probe in PROBES if set(probe.measures) & set(needs)]


def known_measures() -> list[Measure]:
    probed = [measure for probe in PROBES for measure in probe.measures]
    return ["logprobs", "reference_logprobs", "entropy", "values", "kl_penalty", *probed]
