"""Named models, and the presets that learn from them or from the environment, in whole runs."""

import pytest
import transformers

import rlkit
from tests.support import naive, runs
from tests.support.distilling import assert_advantages_are_teacher_less_student, logprobs
from tests.support.models import tiny

pytestmark = pytest.mark.slow
BATCH = ["rollout.group_size=16", "trainer.prompts_per_step=4", "rollout.max_response_tokens=2"]
BARE = ["algorithm.advantage.opsd.lead=", "algorithm.advantage.opsd.request="]


@pytest.fixture
def taught(job, teacher):
    return [*job, f"+models.teacher.path={teacher}", "log.tokens=true"]


@pytest.fixture
def demonstrated(tmp_path):
    rows = [{"prompt": digit, "answer": digit, "demonstration": "ba" * 4} for digit in "1234"]
    return f"task.train={runs.write_lines(tmp_path / 'shown.jsonl', rows)}"


def divergence(toy, one, other, hint=""):
    """KL(one || other) over the first token, summed over the prompts. `other` is shown the hint."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy)

    def first_tokens(folder, more):
        rows = [naive.Row(tokenizer.encode(f"u:{digit}{more}</s>a:"), [0]) for digit in "1234"]
        return naive.distributions(tiny.load(folder), rows, 1.0)

    return sum(
        (p.exp() * (p - q)).sum().item() for p, q in zip(first_tokens(one, ""), first_tokens(other, hint), strict=True)
    )


@pytest.mark.parametrize("environment", ["tool_loop", "tree"])
def test_opd_advantages_are_the_teachers_log_probs_less_the_samplers(taught, teacher, toy, tmp_path, environment):
    overrides = ["algorithm=opd", "rollout.temperature=0.7", "trainer.steps=1", f"task.environment={environment}"]
    rlkit.train([*taught, *overrides, "rollout.max_response_tokens=30"])
    assert_advantages_are_teacher_less_student(tmp_path / "run", teacher, toy, 0.7)


@pytest.mark.parametrize("same", ["+models.teacher.path={toy}", "algorithm.advantage.opd.teacher=reference"])
def test_a_teacher_that_is_the_student_gives_zeros(job, toy, tmp_path, same):
    metrics = rlkit.train([*job, "algorithm=opd", same.format(toy=toy), "log.tokens=true"]).metrics
    assert {a for row in runs.rollouts(tmp_path / "run", 2) for a in row["branches"][0]["advantages"]} == {0}
    assert [(line["grad_norm"], line["teacher/kl"]) for line in metrics] == [(0, 0)] * 2


@pytest.mark.parametrize("preset", ["sft", "opd"])
def test_the_student_comes_nearer_to_the_teacher(taught, teacher, toy, tmp_path, preset):
    rlkit.train([*taught, f"algorithm={preset}", *BATCH, "trainer.steps=20", "trainer.lr_schedule=linear"])
    assert divergence(toy, tmp_path / "run/model", teacher) < divergence(toy, toy, teacher) / 3
    assert {row["actor"] for row in runs.rollouts(tmp_path / "run", 1)} == {"teacher" if preset == "sft" else "policy"}


def test_sft_is_the_mean_cross_entropy_of_the_teachers_tokens_and_evaluates_the_policy(taught, toy, digits, tmp_path):
    _, line = rlkit.train([*taught, "algorithm=sft", "trainer.steps=1", f"task.eval={digits}"]).metrics
    branches = [row["branches"][0] for row in runs.rollouts(tmp_path / "run", 1)]
    total = sum(logprobs(tiny.load(toy), branch["tokens"]) @ branch["mask"] for branch in branches)
    assert line["loss/total"] == pytest.approx(-total / sum(sum(branch["mask"]) for branch in branches), rel=1e-5)
    assert {row["actor"] for row in runs.lines(tmp_path / "run/eval/step_000001.jsonl")} == {"policy"}


def test_an_rl_loss_takes_another_actors_samples_for_off_policy(taught):
    (line,) = rlkit.train([*taught, "actor=teacher", "trainer.minibatches=1", "trainer.steps=1"]).metrics
    assert line["clip/low_fraction"] > 0.05 and "sampler/logprob_gap" not in line


def test_opsd_scores_each_branch_after_the_demonstration(job, toy, demonstrated, tmp_path):
    overrides = ["algorithm=opsd", *BARE, "task.environment=tree", "rollout.max_response_tokens=30", "trainer.steps=1"]
    rlkit.train([*job, demonstrated, *overrides, "log.tokens=true"])
    model, shown = tiny.load(toy), transformers.AutoTokenizer.from_pretrained(toy).encode("ba" * 4)[1:]
    for branch in (branch for row in runs.rollouts(tmp_path / "run", 1) for branch in row["branches"]):
        tokens = branch["tokens"]  # <s>, u, :, the digit, and then the hint
        hinted = logprobs(model, [*tokens[:4], *shown, *tokens[4:]])[len(shown) :]
        assert branch["advantages"] == pytest.approx((hinted - logprobs(model, tokens)) * branch["mask"], abs=1e-4)


def test_opsd_moves_the_policy_towards_itself_with_the_demonstration(job, toy, demonstrated, tmp_path):
    rlkit.train([*job, demonstrated, "algorithm=opsd", *BARE, *BATCH, "trainer.steps=3", "trainer.lr=1e-4"])
    assert divergence(toy, tmp_path / "run/model", toy, "ba" * 4) < 0.9 * divergence(toy, toy, toy, "ba" * 4)


def test_echo_learns_to_predict_the_tools_results(job, toy, tmp_path):
    overrides = ["algorithm=echo", "task.environment=interview", "task.rewards=constant", "log.tokens=true"]
    rlkit.train([*job, *overrides, "rollout.max_response_tokens=30", "trainer.steps=20", "trainer.lr=3e-3"])
    branches = [branch for row in runs.rollouts(tmp_path / "run", 1) for branch in row["branches"]]

    def surprise(folder):
        model = tiny.load(folder)
        return -sum(logprobs(model, b["tokens"]) @ [role == rlkit.Role.TOOL for role in b["roles"]] for b in branches)

    assert surprise(tmp_path / "run/model") < surprise(toy) / 2


def test_echo_without_tools_is_grpo_and_says_so(job, tmp_path, capsys):
    plain = [
        "algorithm=grpo",
        "algorithm.aggregator=token_mean",
        "trainer.minibatches=1",
        f"output_dir={tmp_path / 'g'}",
    ]
    norms = [[line["grad_norm"] for line in rlkit.train([*job, *own]).metrics] for own in (plain, ["algorithm=echo"])]
    assert norms[0] == norms[1] and "plain GRPO" in capsys.readouterr().out


def test_the_reference_and_the_critic_may_be_other_models(job, teacher, toy, tmp_path):
    named = [f"+models.reference.path={teacher}", f"+models.critic.path={teacher}", "algorithm.critic.lr=0"]
    (line,) = rlkit.train([*job, "algorithm=ppo", *named, "trainer.steps=1", "log.tokens=true"]).metrics
    branches = [row["branches"][0] for row in runs.rollouts(tmp_path / "run", 1)]
    total = sum(
        (logprobs(tiny.load(toy), b["tokens"]) - logprobs(tiny.load(teacher), b["tokens"])) @ b["mask"]
        for b in branches
    )
    assert line["kl/mean"] == pytest.approx(total / sum(sum(branch["mask"]) for branch in branches), abs=1e-4)

    from safetensors.torch import load_file

    (shard,) = (tmp_path / "run/checkpoints/step_1/critic").glob("model-*.safetensors")
    assert (load_file(shard)["model.embed_tokens.weight"] == tiny.load(teacher).model.embed_tokens.weight).all()


def test_a_run_with_turns_forks_and_replay_resumes_exactly(job, digits, tmp_path):
    overrides = [
        "algorithm=echo",
        "task.environment=tree",
        "algorithm.replay.capacity=4",
        "task.rewards=even_rows_vary",
    ]
    job = [*job, *overrides, "rollout.max_response_tokens=20", "log.tokens=true"]
    whole = rlkit.train([*job, "trainer.steps=4", "trainer.save_every=2", f"output_dir={tmp_path / 'whole'}"]).metrics
    rlkit.train([*job, "trainer.save_every=2"])
    rlkit.train([*job, "trainer.steps=4", "trainer.save_every=2"])
    assert runs.differences(runs.outcome(tmp_path / "run"), runs.outcome(tmp_path / "whole")) == []
    assert whole[-1]["episode/branches_mean"] > 1 and any(line["replay/fraction"] for line in whole[2:])


def test_an_environment_that_fails_can_be_counted_and_filtered(job, tmp_path):
    overrides = ["task.environment=flaky", "task.on_environment_error=count", "algorithm.filters=failed_episodes"]
    (line,) = rlkit.train([*job, *overrides, "trainer.steps=1"]).metrics
    rows = runs.rollouts(tmp_path / "run", 1)
    assert all(row["kept"] == (row["stop"] != "error") for row in rows) and 0 < line["episode/error_fraction"] < 1


def test_an_id_that_only_the_actor_has_stops_the_run_with_the_reason(job, tmp_path):
    wide = tiny.make_model(tmp_path / "wide", tokenizer=tiny.make_tokenizer(list("abu:1234")), vocab_size=40)
    with pytest.raises(rlkit.RunError, match="'policy' has 12 token ids"):
        rlkit.train([*job, "algorithm=sft", f"+models.teacher.path={wide}"])


ENDPOINT = ["+models.teacher.path={teacher}", "+models.teacher.url=http://127.0.0.1:1/v1"]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["algorithm=opd"], r"uses the model 'teacher'. Add \+models.teacher.path"),
        (["algorithm=sft", "actor=teacher"], r"actor: 'teacher'.*Add \+models.teacher.path"),
        (["algorithm=opd", "+models.teacher.path={llama}"], "tokenizer differs"),
        (["algorithm=sft", "+models.teacher.path={llama}"], "tokenizer differs"),
        (["algorithm=opd", "actor=teacher", "+models.teacher.path={teacher}"], "which is itself"),
        (
            ["actor=teacher", *ENDPOINT, "+models.teacher.logprobs=false"],
            "needs the log-probs of what 'teacher' samples",
        ),
        (["actor=teacher", *ENDPOINT, "rollout.top_p=0.9"], "Set both to 1"),
        (["algorithm=opd", *ENDPOINT, "rollout.temperature=0.7"], "scores at a temperature of 1"),
        (["algorithm=opd", *ENDPOINT, "+models.teacher.key_env=RLKIT_UNSET"], "is not set"),
        (["algorithm=opd", *ENDPOINT, "+models.teacher.url=http://me:secret@127.0.0.1/v1"], "key_env"),
        (["algorithm=opd", "+models.teacher.path={teacher}", "+models.teacher.backend=vllm"], "needs a Ray cluster"),
        (["algorithm=opd", "+models.teacher.path={teacher}", "+models.teacher.retries=1"], "takes no `retries`"),
        (["algorithm=opsd", "rollout.top_p=0.9"], "cannot be compared"),
        (["algorithm=opsd", "algorithm.replay.capacity=4"], "replay picks by reward"),
        (["algorithm=opsd", "algorithm.kl.coef=1", "algorithm.kl.apply_to=reward"], "does not read the reward"),
        (["algorithm=opsd"], r"line 1 has no demonstration"),
        (["algorithm=ppo", "task.environment=tree"], "'gae' needs an episode without forks.*'tree' forks"),
        (["task.tools=calculator", "task.raw_prompts=true"], "needs a chat template"),
        (["task.tools=calculator", "task.tool_format=hermes"], "does not ask for Hermes calls"),
    ],
)
def test_what_would_change_training_in_silence_is_refused_before_launch(job, teacher, llama, overrides, reason):
    with pytest.raises(rlkit.ConfigError, match=reason):
        rlkit.train([*job, *(each.format(teacher=teacher, llama=llama) for each in overrides), "dry_run=true"])
