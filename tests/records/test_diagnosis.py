import pytest

import rlkit
from rlkit.records.bottleneck import bottleneck
from rlkit.records.diagnosis import RULES, Diagnosis

HEALTHY = {
    "updates": 2,
    "accuracy": 0.4,
    "reward/mean": 0.4,
    "entropy": 1.0,
    "loss/total": 1.0,
    "response/same_answer_fraction": 0.3,
    "rollout/flat_fraction": 0.4,
    "response/length_mean": 100,
    "response/truncated_fraction": 0.05,
    "response/unanswered_fraction": 0.05,
    "sampler/logprob_gap": 0.012,
    "clip/high": 0.28,
    "clip/low_fraction": 0.0,
    "clip/high_fraction": 0.0,
    **{"time/step": 100, "time/rollout": 60, "time/credit": 5, "time/update": 30, "time/drain": 0, "time/publish": 5},
    "time/sampler_idle_fraction": 0.45,
    "time/engine_busy_fraction": 0.33,
    "time/unused_token_fraction": 0.4,
}


def result(accuracy):
    return {"eval/prompts": 200, "eval/accuracy": accuracy, "eval/accuracy_high": accuracy + 0.07}


def found(change):
    """In ten healthy steps, and ten with this change."""
    lines = [
        {"step": 0, "eval/loss": 1.0} | result(0.5),
        *({"step": step} | HEALTHY | (change if step > 10 else {}) for step in range(1, 21)),
    ]
    return list(Diagnosis(lines).findings.values())


PROVOKING = [
    ({"rollout/flat_fraction": 1, "accuracy": 0}, "too hard", "0% of the answers", "rollout.group_size"),
    ({"rollout/flat_fraction": 1, "accuracy": 1}, "too easy", "100% of the groups", "task.train"),
    ({"rollout/flat_fraction": 1}, "no variance", "40% of the answers", "rollout.temperature"),
    (
        {"response/truncated_fraction": 1, "response/unanswered_fraction": 1, "accuracy": 0.01},
        "cut off",
        "81%",
        "max_response_tokens",
    ),
    (
        {"weighter/overlong_filter/masked_fraction": 0.96, "rollout/flat_fraction": 1, "accuracy": 0.01},
        "masked",
        "overlong_filter masked 96%",
        "algorithm.weighters",
    ),
    ({"response/unanswered_fraction": 0.9, "accuracy": 0.01}, "No answer", "90%", "task.instruction"),
    ({"updates": 1}, "cannot bind", "one update", "trainer.minibatches"),
    ({"entropy": 0.02}, "entropy", "from 1 to 0.02", "algorithm.clip_high"),
    ({"sampler/logprob_gap": 0.05}, "drifted", "0.012 at the start", "rollout.max_staleness"),
    ({"reward/mean": 0.9} | result(0.3), "held-out", "from 50% to 30%", "task.rewards"),
    ({"response/length_mean": 210, "response/truncated_fraction": 0.4}, "running away", "100 to 210", "soft_overlong"),
    ({"response/same_answer_fraction": 0.97}, "one answer to everything", "97%", "Balance the answers"),
    ({"loss/total": 0.1, "eval/loss": 1.5}, "held-out loss rises", "1 at step 0, and is 1.5", "trainer.patience"),
    ({"time/sampler_idle_fraction": 0.95, "time/engine_busy_fraction": 0.04}, "waiting", "rewards", "NAME.threads"),
]


@pytest.mark.parametrize(("change", "name", "evidence", "key"), PROVOKING, ids=[case[1] for case in PROVOKING])
def test_each_rule_is_provoked_alone_and_gives_its_evidence_and_a_key(change, name, evidence, key):
    (finding,) = found(change)
    assert name in finding.name and evidence in finding.evidence and key in finding.remedy and 10 < finding.step <= 15
    assert len(PROVOKING) == len(RULES)


@pytest.mark.parametrize(
    ("change", "evidence", "remedy"),
    [
        ({}, "Sampling took 55% of the steps' time, with 60% of the engines' places in use and 40% of", "add engines"),
        ({"time/engine_busy_fraction": 0.055}, "with 10% of the engines' places", "pause_for_updates"),
        ({"time/unused_token_fraction": 0.8}, "80% of the tokens unused", "task.skip_solved"),
        ({"time/sampler_idle_fraction": 0.9, "time/engine_busy_fraction": 0.1}, "environment took 50%", "threads"),
        ({"time/rollout": 20, "time/update": 70}, "Training took 75%", "More learners"),
        ({"time/rollout": 20, "time/publish": 45}, "Sending weights took 45%", "LoRA"),
    ],
)
def test_the_bottleneck_is_named(change, evidence, remedy):
    named = bottleneck([result(0.5), HEALTHY | change])
    assert evidence in named.evidence and remedy in named.remedy


def test_a_step_that_sampled_no_token_has_a_bottleneck_too():
    assert "0% of the tokens" in str(bottleneck([{k: v for k, v in HEALTHY.items() if "unused" not in k}]))


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"entropy": 0.02, "accuracy": 0.95, "rollout/flat_fraction": 0.85},
        {"response/length_mean": 300, "response/truncated_fraction": 0.3, "accuracy": 0.6},
        {"reward/mean": 0.9} | result(0.45),
        {"response/truncated_fraction": 1, "accuracy": 0.8},
        {"updates": 1, "rollout/flat_fraction": 0.75},
        {"weighter/top_entropy/masked_fraction": 0.95},
    ],
    ids=[
        "steady",
        "solving",
        "thinking longer",
        "noise in the evaluation",
        "right although cut off",
        "one trace left",
        "masked by design",
    ],
)
def test_a_healthy_run_raises_none(change):
    assert found(change) == []


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["task.rewards=math", "rollout.max_response_tokens=60"], ["The task is too hard", "No answer is extracted"]),
        (["trainer.minibatches=1", "algorithm=grpo"], ["The clip range cannot bind"]),
        (["algorithm=grpo"], []),
    ],
)
def test_a_run_says_it_once_as_it_happens(job, capsys, overrides, said):
    rlkit.train([*job, "trainer.steps=7", *overrides])
    shown = capsys.readouterr().out
    during = shown[shown.index("step 5/7") : shown.index("step 6/7")]
    assert [name for name in RULES if f"warning: {name}" in during] == said
    assert sum(shown.count(f"warning: {name}") for name in RULES) == len(said)


def test_a_critics_noise_does_not_pass_for_a_signal(job):
    metrics = rlkit.train([*job, "algorithm=ppo", "task.rewards={constant:{value:1}}"]).metrics
    assert [line["rollout/flat_fraction"] for line in metrics] == [1, 1] and metrics[1]["grad_norm"] > 0
