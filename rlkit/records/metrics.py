"""The numbers that describe a step and an evaluation. One that was not measured is left out, never set to 0."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlkit.core.protocols import Outcome, Totals
from rlkit.core.ratings import Ratings
from rlkit.core.trace import Credit, Exam, Group, Task, Trace, attention_of, is_flat
from rlkit.records.accuracy import accuracy_metrics

Metrics = dict[str, float]


@dataclass(frozen=True)
class StepReport:
    sampled: list[Group]
    kept: list[Group]
    dropped: dict[str, int]
    refills: int
    credits: dict[Trace, list[Credit]]
    outcomes: list[Outcome]
    seconds: dict[str, float]  # by phase
    logged: Metrics = field(default_factory=dict)  # through the context
    busy: dict[str, float] = field(default_factory=dict)  # seconds, of the sampler and of the learner
    whitens_noise: bool = False  # so that credit says nothing while every reward is the same


def step_metrics(report: StepReport, ratings: Ratings) -> Metrics:
    """Rewards and lengths are over all that was sampled, so that a filter cannot flatter them."""
    traces = [trace for group in report.sampled for trace in group]
    seconds = sum(report.seconds.values())
    taught = {trace for trace, own in report.credits.items() if any(credit.teaches for credit in own)}
    if report.whitens_noise and is_flat([trace.reward for trace in report.credits]):
        taught = set()
    useful = sum(not group[0].age and not taught.isdisjoint(group) for group in report.kept)
    return _measured(
        {
            **report.logged,
            **_trace_metrics(traces, ratings),
            "rollout/groups_sampled": len(report.sampled),
            "rollout/groups_kept": len(report.kept),
            "rollout/flat_fraction": 1
            - useful / min(len(report.sampled), len(report.kept) + sum(report.dropped.values())),
            "rollout/refills": report.refills,
            "rollout/unscored_traces": sum(not trace.scored for trace in traces),
            "rollout/staleness_max": max(trace.staleness for trace in traces),
            **_update_metrics([outcome for outcome in report.outcomes if outcome.model == "policy"], report.logged),
            **_critic_metrics([outcome for outcome in report.outcomes if outcome.model == "critic"]),
            **{f"time/{phase}": taken for phase, taken in report.seconds.items()},
            "time/step": seconds,
            "time/tokens_per_second": sum(trace.length for trace in traces) / seconds,
            **{f"time/{part}_idle_fraction": max(0.0, 1 - busy / seconds) for part, busy in report.busy.items()},
            "time/mfu": sum(outcome.ideal_seconds for outcome in report.outcomes)
            / (report.seconds["update"] or math.nan),
        }
    )


def evaluation_metrics(exams: list[Exam], ratings: Ratings) -> Metrics:
    """Over all sets together, by set if there are several, and by the data's `data_source` column."""
    groups = [group for exam in exams for group in exam.groups]
    votes = {trace: vote for exam in exams for trace, vote in exam.votes.items()}
    by_source: dict[str, list[Group]] = {}
    for group in groups:
        if source := data_source(group[0].task):
            by_source.setdefault(f"eval/source/{source}", []).append(group)
    prefixes = {exam.name: f"eval/{exam.name}" if len(exams) > 1 else "eval" for exam in exams}
    parts = {"eval": groups} | {prefixes[exam.name]: exam.groups for exam in exams} | by_source
    metrics = {f"{prefixes[exam.name]}/{name}": value for exam in exams for name, value in exam.logged.items()}
    for prefix, part in parts.items():
        found = _trace_metrics([trace for group in part for trace in group], ratings)
        found |= accuracy_metrics([ratings.with_verdicts(group) for group in part], votes, len(part[0]))
        found["prompts"] = found["prompts"] or sum(bool(ratings.means(group)) for group in part)
        found["unscored_traces"] = sum(trace.correctness is None for group in part for trace in group)
        metrics |= {f"{prefix}/{name}": value for name, value in found.items()}
    return _measured(metrics)


def has_evaluation(line: Metrics) -> bool:
    return "eval/prompts" in line


def data_source(task: Task) -> str | None:
    source = task.info.get("data_source") or task.info.get("datasource")
    return str(source) if source else None


def ratings_in(line: Metrics, prefix: str = "") -> dict[str, float]:
    """By reward, the mean score of each that rates."""
    start = f"{prefix}rating/"
    return {name.removeprefix(start): value for name, value in line.items() if name.startswith(start)}


def as_rated(line: Metrics, reward: str) -> Metrics:
    """A line from before a reward was seen to rate, when its lowest score, 1, passed for a right answer."""
    parts = [name.removesuffix(f"score/{reward}") for name in line if f"/{name}".endswith(f"/score/{reward}")]
    false = tuple(part + name for part in parts for name in ("accuracy", "pass@", "avg@", "majority@"))
    means = {f"{part}rating/{reward}": line[f"{part}score/{reward}"] for part in parts}
    return {name: value for name, value in line.items() if not name.startswith(false)} | means


def _trace_metrics(traces: list[Trace], ratings: Ratings) -> dict[str, Any]:
    attention = [found for trace in traces if (found := attention_of(trace))]
    return {
        "accuracy": ratings.accuracy(traces),
        **{f"rating/{name}": mean for name, mean in ratings.means(traces).items()},
        "reward/mean": _mean(trace.reward for trace in traces if trace.scored),
        **{f"score/{name}": _mean(trace.scores[name] for trace in traces) for name in traces[0].scores},
        "response/length_mean": _mean(trace.length for trace in traces),
        "response/truncated_fraction": _mean(trace.stop == "length" for trace in traces),
        "grounding/text_attention": _mean(text for text, _ in attention),
        "grounding/image_attention": _mean(image for _, image in attention),
        "grounding/ratio": _mean(text / image for text, image in attention),
    }


def _update_metrics(outcomes: list[Outcome], logged: Metrics) -> dict[str, Any]:
    applied = [outcome for outcome in outcomes if math.isfinite(outcome.grad_norm)]
    counts = {"updates": len(applied), "updates_skipped": len(outcomes) - len(applied)}
    if not outcomes:  # the loss and the gradient of an empty batch are 0, and nothing was clipped
        return counts | dict.fromkeys(("loss/total", "grad_norm", "clip/low_fraction", "clip/high_fraction"), 0.0)
    totals, first = sum((outcome.totals for outcome in outcomes), Totals()), outcomes[0].totals
    tokens = totals.tokens or math.nan
    trained = tokens / (1 - logged.get("rollout/skipped_fraction", 0) or math.nan)  # a skipped token is not clipped
    return counts | {
        "loss/total": _mean(outcome.totals.loss for outcome in applied),
        "grad_norm": _mean(outcome.grad_norm for outcome in applied),
        "entropy": totals.entropy / tokens,
        "kl/mean": logged.get("kl/mean", totals.kl / tokens if logged.get("kl/coef") else None),
        "clip/low_fraction": 0.0,
        "clip/high_fraction": 0.0,
        **{name: count / (trained if name.startswith("clip/") else tokens) for name, count in totals.counts.items()},
        "sampler/logprob_gap": first.sampler_gap / (first.fresh_tokens or math.nan),
    }


def _critic_metrics(outcomes: list[Outcome]) -> dict[str, Any]:
    applied = [outcome for outcome in outcomes if math.isfinite(outcome.grad_norm)]
    totals = sum((outcome.totals for outcome in applied), Totals())
    return {
        "critic/loss": _mean(outcome.totals.loss for outcome in applied),
        "critic/grad_norm": _mean(outcome.grad_norm for outcome in applied),
        "critic/updates_skipped": len(outcomes) - len(applied) if outcomes else None,
        **{name: count / (totals.tokens or math.nan) for name, count in totals.counts.items()},
    }


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return float(np.mean(present)) if present else None


def _measured(metrics: dict[str, Any]) -> Metrics:
    return {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
