"""What a run's steps spend most of their time on, and what would shorten that."""

from dataclasses import dataclass

from rlkit.records.metrics import Metrics

SPARSE = 0.25  # the share of the engines' places in use, below which more sequences would cost little time


@dataclass(frozen=True)
class Bottleneck:
    share: float  # of the steps' time
    evidence: str
    remedy: str
    is_waiting: bool = False  # whether the hardware is idle meanwhile

    def __str__(self) -> str:
        return f"{self.evidence} {self.remedy}"


def bottleneck(lines: list[Metrics]) -> Bottleneck | None:
    """None if no step has a record of how busy the engines were."""
    if not (steps := [line for line in lines if "time/engine_busy_fraction" in line]):
        return None

    def seconds(*phases: str) -> float:
        return sum(line[f"time/{phase}"] for line in steps for phase in phases)

    def over_time(fraction: str) -> float:
        return sum(line.get(f"time/{fraction}_fraction", 0) * line["time/step"] for line in steps) / seconds("step")

    def part(name: str, share: float, remedy: str, detail: str = "", *, is_waiting: bool = False) -> Bottleneck:
        return Bottleneck(share, f"{name} took {share:.0%} of the steps' time{detail}.", remedy, is_waiting)

    rollout, filled = seconds("rollout", "drain") / seconds("step"), over_time("engine_busy")
    working = max(1 - over_time("sampler_idle"), filled)  # another actor than the policy counts only in `filled`
    sampling, occupancy = min(working, rollout), filled / (working or 1)
    detail = (
        f", with {occupancy:.0%} of the engines' places in use and {over_time('unused_token'):.0%} of the tokens unused"
    )
    if occupancy < SPARSE:
        remedy = "Raise trainer.prompts_per_step, or set rollout.max_staleness=2 rollout.pause_for_updates=true."
    elif over_time("unused_token") > 0.5:
        remedy = "Set task.skip_solved=true, or choose data of which the model gets some answers right and some wrong."
    else:
        remedy = "Lower rollout.max_response_tokens, or add engines."
    waiting = "Raise task.rewards.NAME.threads, make them faster, or set rollout.max_staleness=1."
    parts = [
        part("Sampling", sampling, remedy, detail),
        part("Waiting for rewards and the environment", rollout - sampling, waiting, is_waiting=True),
        part("Training", seconds("credit", "update") / seconds("step"), "More learners or LoRA would shorten it."),
        part("Sending weights", seconds("publish") / seconds("step"), "Larger steps or LoRA would send fewer."),
    ]
    return max(parts, key=lambda each: each.share)
