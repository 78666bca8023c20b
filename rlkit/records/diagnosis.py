"""Why a run is not learning, or is slow. Each rule reads the metrics alone, so the terminal and the report agree."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from rlkit.records.bottleneck import bottleneck
from rlkit.records.metrics import Metrics

WINDOW = 5  # steps
LEAST_PROMPTS = 10  # in an evaluation, for one answer to all of them to mean something
QUICK_STEP = 2.0  # seconds, below which it does not matter what a step waits for


@dataclass(frozen=True)
class Finding:
    name: str
    step: int
    evidence: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.name}. {self.evidence} {self.remedy}"


@dataclass(frozen=True)
class History:
    """A mean of what was not measured is NaN, which passes no comparison."""

    steps: list[Metrics]
    evaluations: list[Metrics]  # those with an accuracy
    losses: list[Metrics]  # those with a held-out loss

    def now(self, name: str) -> float:
        return _mean(self.steps[-WINDOW:], name)

    def first(self, name: str) -> float:
        return _mean(self.steps[:WINDOW], name)

    def at(self, step: float, name: str) -> float:
        """The mean over the window that ends at this step, or over the first window if the step lies within it."""
        return _mean([line for line in self.steps if line["step"] <= max(step, WINDOW)][-WINDOW:], name)

    @property
    def plateaued(self) -> bool:
        """Accuracy is hardly above that of the steps before."""
        return self.now("accuracy") < _mean(self.steps[-2 * WINDOW : -WINDOW], "accuracy") + 0.05

    @property
    def stuck(self) -> bool:
        """Accuracy is near 0, or is low and not rising. Distillation can learn without a right answer."""
        right = self.now("accuracy")
        return (right < 0.02 or (right < 0.2 and self.plateaued)) and "teacher/kl" not in self.steps[-1]


Advice = tuple[str, str] | None  # the evidence, and the remedy


def masked(run: History) -> Advice:
    for metric in run.steps[-1]:
        match metric.split("/"):
            case ["weighter", name, "masked_fraction"] if (share := run.now(metric)) > 0.9 and run.stuck:
                right = run.now("accuracy")
                evidence = f"{name} masked {share:.0%} of the tokens, and {right:.0%} of the answers were right."
                return evidence, "Remove it from algorithm.weighters, or fix the cause of the masking."
    return None


def _flat(run: History) -> str | None:
    flat = run.now("rollout/flat_fraction")
    if not flat > 0.95 or masked(run):
        return None
    if math.isnan(right := run.now("accuracy")):
        return f"In {WINDOW} steps {flat:.0%} of the groups had zero advantage."
    return f"In {WINDOW} steps {flat:.0%} of the groups had zero advantage, and {right:.0%} of the answers were right."


def too_hard(run: History) -> Advice:
    if (evidence := _flat(run)) and run.now("accuracy") <= 0.1:
        return evidence, "Raise rollout.group_size, or choose easier data in task.train or a stronger model.path."
    return None


def too_easy(run: History) -> Advice:
    if (evidence := _flat(run)) and run.now("accuracy") >= 0.9:
        return evidence, "Choose harder data in task.train."
    return None


def no_variance(run: History) -> Advice:
    if (evidence := _flat(run)) and not (too_hard(run) or too_easy(run)):
        return evidence, (
            "Raise trainer.prompts_per_step or rollout.temperature, so that rare answers are still tried, or check "
            "task.rewards and algorithm.filters."
        )
    return None


def truncated(run: History) -> Advice:
    if (share := run.now("response/truncated_fraction")) > 0.75 and run.stuck:
        evidence = f"{share:.0%} of the responses hit the length limit, and {run.now('accuracy'):.0%} were right."
        return evidence, "Raise rollout.max_response_tokens, or ask for a short answer in task.instruction."
    return None


def unanswered(run: History) -> Advice:
    if (share := run.now("response/unanswered_fraction")) > 0.75 and run.stuck and not truncated(run):
        evidence = f"The reward found no answer in {share:.0%} of the responses."
        return evidence, "Read them in rollouts/. Ask for the format in task.instruction, or change task.rewards."
    return None


def idle_clip(run: History) -> Advice:
    if math.isnan(run.now("clip/high")) or run.now("rollout/flat_fraction") > 0.7:
        return None  # the loss has no range, or too little is left to make a second update from
    clipped = run.now("clip/low_fraction") + run.now("clip/high_fraction")
    if clipped == 0 and max(line.get("updates", 0) for line in run.steps[-WINDOW:]) == 1:
        evidence = "With one update a step the ratio is 1, and no token was clipped, so the clip range has no effect."
        return evidence, "Raise trainer.minibatches or trainer.epochs."
    return None


def entropy_collapse(run: History) -> Advice:
    right = run.now("accuracy")
    if (now := run.now("entropy")) < 0.1 * (first := run.first("entropy")) and right < 0.5 and run.plateaued:
        evidence = f"The entropy fell from {first:.2g} to {now:.2g}, with {right:.0%} of the answers right."
        return evidence, "Raise algorithm.clip_high or algorithm.entropy.coef, or lower trainer.lr."
    return None


def sampler_gap(run: History) -> Advice:
    now, first = run.now("sampler/logprob_gap"), run.first("sampler/logprob_gap")
    if now > 0.3 or now > max(0.03, 3 * first):
        evidence = f"The sampler's and learner's log-probs differ by {now:.2g} a token ({first:.2g} at the start)."
        return evidence, (
            "Lower rollout.max_staleness or trainer.lr, or set rollout.top_p=1 or model.dtype=fp32. "
            "`python -m rlkit.check` shows whether new weights arrive."
        )
    return None


def overfitting(run: History) -> Advice:
    last = run.evaluations[-1] if run.evaluations else {}
    earlier = [line for line in run.evaluations[:-1] if line["eval/prompts"] == last["eval/prompts"]]
    best = max(earlier, key=lambda line: line["eval/accuracy"], default=None)
    if not best or last["eval/accuracy_high"] >= best["eval/accuracy"]:
        return None
    if (after := run.at(last["step"], "reward/mean")) > (before := run.at(best["step"], "reward/mean")):
        evidence = (
            f"Since step {best['step']} the reward rose from {before:.2f} to {after:.2f}, and held-out accuracy fell "
            f"from {best['eval/accuracy']:.0%} to {last['eval/accuracy']:.0%}."
        )
        return evidence, "Look for a loophole in task.rewards, add data to task.train, or raise algorithm.kl.coef."
    return None


def one_answer(run: History) -> Advice:
    held_out = run.evaluations[-1] if run.evaluations and run.evaluations[-1]["step"] else {}
    is_telling = held_out.get("eval/prompts", 0) >= LEAST_PROMPTS
    shares = (
        run.now("response/same_answer_fraction"),
        held_out.get("eval/response/same_answer_fraction", 0) * is_telling,
    )
    if not (high := [share for share in shares if share > 0.9]):
        return None
    return f"{max(high):.0%} of the responses gave the same answer, to questions that need different ones.", (
        "Read them in the logs. Balance the answers in task.train, raise trainer.prompts_per_step, lower trainer.lr, "
        "or start from a model that algorithm=sft has shown every answer."
    )


def memorising(run: History) -> Advice:
    if len(run.losses) < 2:
        return None
    best, last = min(run.losses, key=lambda line: line["eval/loss"]), run.losses[-1]
    is_falling = run.at(last["step"], "loss/total") < run.at(best["step"], "loss/total")
    if is_falling and last["eval/loss"] > 1.1 * best["eval/loss"] + 0.01:
        evidence = f"It was {best['eval/loss']:.3g} at step {best['step']}, and is {last['eval/loss']:.3g} now."
        return evidence, "Set trainer.keep_best=eval/loss and trainer.patience, or add data to task.train."
    return None


def runaway_length(run: History) -> Advice:
    now, first = run.now("response/length_mean"), run.first("response/length_mean")
    cut = run.now("response/truncated_fraction")
    if now > 2 * first and cut > 0.25 and run.now("accuracy") < run.first("accuracy") + 0.05:
        evidence = f"Responses grew from {first:.0f} to {now:.0f} tokens with no accuracy gain; {cut:.0%} are cut off."
        return evidence, "Add soft_overlong to algorithm.shapers, or raise its factor."
    return None


def idle_hardware(run: History) -> Advice:
    found = bottleneck(run.steps[-WINDOW:])
    if found and found.is_waiting and found.share > 0.5 and run.now("time/step") > QUICK_STEP:
        return found.evidence, found.remedy
    return None


RULES: dict[str, Callable[[History], Advice]] = {
    "The task is too hard": too_hard,
    "The task is too easy": too_easy,
    "Groups have no variance": no_variance,
    "Most tokens are masked": masked,
    "Most answers are cut off": truncated,
    "No answer is extracted": unanswered,
    "The clip range cannot bind": idle_clip,
    "The entropy has collapsed": entropy_collapse,
    "The sampler has drifted from the learner": sampler_gap,
    "The reward rises while held-out accuracy falls": overfitting,
    "The model gives one answer to everything": one_answer,
    "The held-out loss rises while the training loss falls": memorising,
    "The length is running away": runaway_length,
    "The hardware is mostly waiting": idle_hardware,
}


class Diagnosis:
    """Each rule is reported once, at the first step at which it holds."""

    def __init__(self, lines: list[Metrics]) -> None:
        self.history = History([], [], [])
        self.findings: dict[str, Finding] = {}
        for line in lines:
            self.observe(line)

    def observe(self, line: Metrics) -> list[Finding]:
        """Add a line of metrics, and return the findings that are new."""
        known = len(self.findings)
        if "updates" in line:
            self.history.steps.append(line)
        if "eval/accuracy" in line:
            self.history.evaluations.append(line)
        if "eval/loss" in line:
            self.history.losses.append(line)
        for name, rule in RULES.items() if len(self.history.steps) >= WINDOW else ():
            if name not in self.findings and (advice := rule(self.history)):
                self.findings[name] = Finding(name, int(line["step"]), *advice)
        return list(self.findings.values())[known:]


def _mean(lines: list[Metrics], name: str) -> float:
    values = [line[name] for line in lines if name in line]
    return fmean(values) if values else math.nan
