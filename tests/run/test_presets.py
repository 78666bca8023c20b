"""Every preset, and the stabilisers, in whole runs on the embedded back end."""

import pytest

import rlkit
from rlkit.cluster.embedded import EmbeddedCluster
from tests.support import gradients, naive, runs
from tests.support.models import tiny

pytestmark = pytest.mark.slow
ALL_WITH_STATE = [
    "algorithm.replay.capacity=3",
    "algorithm.kl.coef=0.05",
    "algorithm.kl.target=0.01",
    "algorithm.kl.horizon=16",
    "algorithm.entropy.coef={linear:[[0,0.01],[1,0]]}",
    "algorithm.critic.lr=1e-3",
    "task.rewards={even_rows_vary:{weight:{stages:[[0,1],[0.5,3]]}}}",
    "trainer.lr_schedule=cosine",
]


def accuracies(job, digits, *overrides, steps):
    """Before and after. Ignoring the prompt can reach 0.25."""
    task = ["task.rewards={echo:{threads:0}}", f"task.eval={digits}", "eval.samples=32", "eval.temperature=1"]
    sizes = ["rollout.max_response_tokens=4", "rollout.group_size=16", "trainer.prompts_per_step=4"]
    before, *_, after = rlkit.train([*job, *task, *sizes, f"trainer.steps={steps}", *overrides]).metrics
    return before["eval/accuracy"], after["eval/accuracy"]


@pytest.mark.parametrize("preset", gradients.PRESETS)
def test_a_tiny_model_learns_to_echo_its_prompt_unless_the_sign_is_flipped(job, digits, tmp_path, preset):
    job = [*job, f"algorithm={preset}", "algorithm.critic.lr=1e-3"]
    for steps in (18, 27, 36, 45):  # each extends the run
        before, after = accuracies(job, digits, steps=steps)
        if after > 0.8:
            break
    assert before < 0.25 and after > 0.8
    flipped = ["algorithm.weighters=flipped", f"output_dir={tmp_path / 'flipped'}"]
    assert accuracies(job, digits, *flipped, steps=8)[1] < before


@pytest.mark.parametrize("recipe", gradients.RECIPES)
def test_the_gradient_does_not_depend_on_the_budget(llama, moved_llama, recipe):
    whole = gradients.embedded_moments(llama, recipe, moved_llama)
    assert whole.keys() == ({"policy", "critic"} if recipe == "ppo" else {"policy"})
    for budget in (1, 280):
        for model, found in gradients.embedded_moments(llama, recipe, moved_llama, budget).items():
            naive.assert_same_gradient(found, whole[model], 1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        # The other presets differ from these only in a loss or an aggregator, which have no state.
        *([f"algorithm={preset}"] for preset in ("dapo", "rloo", "gdpo", "max_rl", "dppo", "reinforce_pp", "ppo")),
        ["algorithm=ppo", "algorithm.replay.recompute=false", "algorithm.critic.warmup_steps=4"],
    ],
    ids=" ".join,
)
def test_resuming_is_exact_with_replay_schedules_and_an_adaptive_kl(job, tmp_path, overrides):
    job = [*job, *overrides, *ALL_WITH_STATE, "trainer.steps=6", "trainer.save_every=3", "rollout.max_refills=0"]
    whole = rlkit.train([*job, f"output_dir={tmp_path / 'whole'}"]).metrics
    assert any(line.get("replay/age_mean", 0) > line["step"] - 4 for line in whole[3:])
    assert len({line["kl/coef"] for line in whole}) > 1

    with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("rlkit.loop.Loop.train", crashing_after(4))
        rlkit.train(job)
    rlkit.train(job)
    assert runs.differences(runs.outcome(tmp_path / "run"), runs.outcome(tmp_path / "whole")) == []


def crashing_after(step):
    from rlkit.loop import Loop

    train = Loop.train

    async def crashing(loop, context):
        await train(loop, context)
        if context.step == step:
            raise MemoryError

    return crashing


def test_during_the_critics_warm_up_the_policy_stays_as_it_is(job, toy, tmp_path):
    critic = ["algorithm.critic.warmup_steps=2", "algorithm.critic.lr=4e-3", "algorithm.critic.lr_warmup_steps=2"]
    job = [*job, "algorithm=ppo", *critic]
    rlkit.train(job)
    assert (tiny.load(tmp_path / "run/model").lm_head.weight == tiny.load(toy).lm_head.weight).all()
    metrics = rlkit.train([*job, "trainer.steps=3"]).metrics
    applied = [(line["updates"], line["lr"], line["critic/lr"]) for line in metrics]
    assert applied == [(0, 0, 2e-3), (0, 0, 4e-3), (2, 1e-3, 4e-3)]
    assert metrics[0]["critic/value_mean"] == 0 < metrics[2]["critic/value_mean"]


def test_a_kl_warm_down_ends_the_reference_passes(job, monkeypatch):
    passes, score = [], EmbeddedCluster.score
    monkeypatch.setattr(EmbeddedCluster, "score", lambda *given: passes.append(given[1]) or score(*given))
    overrides = ["algorithm=reinforce_pp", "algorithm.kl.coef={linear:[[0,0.02],[0.5,0]]}", "trainer.steps=4"]
    assert [line["kl/coef"] for line in rlkit.train([*job, *overrides]).metrics] == pytest.approx([0.02, 0.01, 0, 0])
    assert passes == ["reference"] * 2


def test_the_adaptive_coefficient_that_is_logged_is_the_one_applied(job):
    adaptive = ["algorithm.kl.coef=0.5", "algorithm.kl.target=1e-6", "algorithm.kl.horizon=16", "trainer.steps=3"]
    plain = [
        "algorithm=rloo",
        "trainer.minibatches=1",
        "algorithm.aggregator=sequence_mean",
        "rollout.max_response_tokens=1",
    ]
    metrics = rlkit.train([*job, *plain, *adaptive]).metrics
    assert [line["kl/coef"] for line in metrics] == pytest.approx([0.5, 0.45, 0.495])  # 0.2 x 8 / 16 down, then up
    for line in metrics[1:]:  # the policy term sums to 0 in each group
        assert line["loss/total"] == pytest.approx(line["kl/coef"] * line["kl/mean"], rel=1e-3)


def test_replayed_groups_are_in_the_rollout_log_with_todays_weights(job, tmp_path):
    weight = "task.rewards={even_rows_vary:{weight:{stages:[[0,1],[0.25,3]]}}}"
    overrides = ["algorithm=grpo", "algorithm.replay.capacity=8", weight, "trainer.prompts_per_step=4"]
    first, second = rlkit.train([*job, *overrides]).metrics
    assert (first["replay/fraction"], second["replay/fraction"]) == (0, 0.5)
    assert (first["weight/even_rows_vary"], second["weight/even_rows_vary"]) == (1, 3)
    assert second["sampler/logprob_gap"] < 1e-5 and second["rollout/groups_sampled"] == 4

    earlier = [row for row in runs.rollouts(tmp_path / "run", 1) if row["reward"]]
    rows = runs.rollouts(tmp_path / "run", 2)
    assert {(row["prompt"], row["response"], row["reward"]) for row in rows if row.get("replay_age")} == {
        (row["prompt"], row["response"], 3 * row["reward"]) for row in earlier
    }
    assert all(row["kept"] == (row["answer"] in "13") for row in rows) and len(runs.groups(rows)) == 6


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["algorithm.advantage=max_rl"], "the shaper 'soft_overlong' can go below"),
        (["algorithm=max_rl", "algorithm.kl.coef=0.1", "algorithm.kl.apply_to=reward"], "a KL in the reward"),
        (["algorithm=max_rl", "task.rewards.checksum.weight=-1"], "negative weight"),
        (["algorithm=max_rl", "task.rewards=[checksum,length]"], "the reward 'length' can go below"),
        (["algorithm=gdpo", "algorithm.kl.coef=0.1", "algorithm.kl.apply_to=reward"], "would have no effect"),
        (["algorithm.filters.repetition.tokens=9"], "above rollout.max_response_tokens"),
        (["algorithm=dppo", "algorithm.mismatch.correction=cap"], "twice"),
        (["algorithm=rloo", "rollout.group_size=1"], "group_size must be 2 or more"),
        (["algorithm=ppo", "rollout.group_size=1", "algorithm.replay.capacity=4"], "Raise rollout.group_size"),
        (["algorithm.critic.warmup_steps=1"], "no critic to warm up"),
        (["algorithm=ppo", "algorithm.kl.apply_to=loss"], "expected gradient of 0"),
        (["algorithm=ppo", "algorithm.kl.by_ratio=true"], "for the term in the loss"),
        (["algorithm.kl.target=0.1"], "one number above 0"),
        (["algorithm=ppo", "algorithm.kl.target=0.1", "algorithm.kl.horizon=1"], "to 0 or below"),
        (["algorithm.entropy.coef={linear:[[0.5,1],[0.1,0]]}"], "algorithm.entropy.coef"),
        (["task.rewards.checksum.weight={stages:[1,0.2]}"], "weight"),
    ],
)
def test_what_cannot_work_is_refused_before_launch_with_the_reason(job, overrides, reason):
    with pytest.raises(rlkit.ConfigError, match=reason):
        rlkit.train([*job, *overrides, "dry_run=true"])


@pytest.mark.parametrize("preset", ["ppo", "reinforce_pp"])
def test_an_estimator_without_a_group_baseline_takes_one_sample_a_prompt(job, preset):
    assert rlkit.train([*job, f"algorithm={preset}", "rollout.group_size=1"]).metrics[-1]["grad_norm"] > 0


@pytest.mark.parametrize("preset", ["ppo", "reinforce_pp"])
def test_a_critics_error_or_a_kl_does_not_hide_that_the_task_is_out_of_reach(job, preset):
    with pytest.raises(rlkit.RunError, match=r"3 steps in a row.*out of reach"):
        rlkit.train(
            [*job, f"algorithm={preset}", "task.rewards=constant", "trainer.steps=5", "trainer.max_idle_steps=3"]
        )


def test_a_loss_without_a_clip_range_says_so(job, capsys):
    rlkit.train([*job, "algorithm=sapo", "algorithm.clip_high=0.5", "dry_run=true"])
    assert "'sapo' takes no clip range" in capsys.readouterr().out
