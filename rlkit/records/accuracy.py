"""The statistics of an evaluation. The prompt is the unit: samples of one prompt are not independent."""

import math
from collections import Counter
from statistics import mean

from rlkit.core.trace import Group, Trace, accuracy

Z = 1.959964  # for 95%


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of these samples hold a right one: 1 - C(n - c, k) / C(n, k), an unbiased estimate."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """With several samples for each prompt it errs on the wide side, since their mean varies less than one does."""
    centre, scale = share + Z**2 / (2 * count), 1 + Z**2 / count
    spread = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def majority(group: Group, votes: dict[Trace, str | None]) -> float:
    """Whether the commonest answer is right. A tie counts by its share, and a sample without an answer has no vote."""
    counts = Counter(votes[trace] for trace in group if votes[trace])
    winners = [answer for answer, count in counts.items() if count == max(counts.values())]
    return mean(mean(_is_right(t) for t in group if votes[t] == answer) for answer in winners) if winners else 0.0


def accuracy_metrics(groups: list[Group], votes: dict[Trace, str | None], k: int) -> dict[str, float]:
    """Over the traces that have a correctness score, of `k` that were sampled for each prompt."""
    scored = [own for group in groups if (own := [trace for trace in group if trace.correctness is not None])]
    if not scored:
        return {"prompts": 0}
    share = mean(accuracy(group) or 0.0 for group in scored)
    low, high = wilson_interval(share, len(scored))
    metrics = {"prompts": len(scored), "accuracy": share, "accuracy_low": low, "accuracy_high": high}
    if k == 1:
        return metrics
    for size in sorted({k, *(2**power for power in range(k.bit_length()))}):
        if enough := [group for group in scored if len(group) >= size]:
            metrics[f"pass@{size}"] = mean(pass_at(size, len(g), sum(map(_is_right, g))) for g in enough)
    return metrics | {f"avg@{k}": share, f"majority@{k}": float(mean(majority(group, votes) for group in scored))}


def _is_right(trace: Trace) -> bool:
    """Partial credit counts towards accuracy, but is no pass."""
    return trace.correctness is not None and trace.correctness >= 1
