"""TRL's trainers and rlkit get the same samples or rows. Each works out its own advantages and log-probs."""

import numpy as np
import pytest
import torch

from rlkit.algorithm import shapers
from rlkit.cluster.embedded import EmbeddedCluster
from tests.support import build, gradients, naive, runs, supervised
from tests.support.models import tiny

pytestmark = pytest.mark.slow
EPSILON = "algorithm.advantage.grpo.epsilon=1e-4"
IN_TRL = {
    "grpo": {"loss_type": "grpo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28, "delta": 10.0},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "sapo": {"loss_type": "sapo"},
}
KL = {
    "none": ([], {}),
    "plain": (["algorithm.kl.coef=0.1"], {"beta": 0.1, "use_bias_correction_kl": False}),
    "by ratio": (["algorithm.kl.coef=0.1", "algorithm.kl.by_ratio=true"], {"beta": 0.1}),
}


def samples():
    rng, groups = np.random.default_rng(0), []
    for prompt, lengths in (([5, 9, 20], (1, 30, 7, 12)), (list(range(30, 41)), (3, 3, 45, 2)), ([9], (2, 9, 1, 60))):
        groups.append([build.trace(rng.random(), prompt, rng.integers(3, 250, size).tolist()) for size in lengths])
    return groups


def move(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)


def by_trl(folder, output, **config):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    traces = [trace for group in samples() for trace in group]
    branches = [trace.branches[0] for trace in traces]
    fixed = {
        "prompt_ids": [branch.tokens[~branch.mask].tolist() for branch in branches],
        "completion_ids": [branch.tokens[branch.mask].tolist() for branch in branches],
        "logprobs": None,
    }
    arguments = GRPOConfig(
        output_dir=str(output),
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        report_to="none",
        num_generations=4,
        per_device_train_batch_size=len(traces),
        num_iterations=2,
        max_completion_length=build.LIMITS.max_response_tokens,
        temperature=gradients.TEMPERATURE,
        **config,
    )
    rows = [{"prompt": "unused"}] * len(traces)
    trainer = GRPOTrainer(
        str(folder),
        reward_funcs=lambda **_: [trace.reward for trace in traces],
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        rollout_func=lambda *_: fixed,
    )
    if trainer.ref_model:
        move(trainer.ref_model, 1)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions(rows)
    move(trainer.model, 2)
    loss = trainer.compute_loss(trainer.model, inputs)
    return loss.item(), naive.gradient(trainer.model, loss)


def assert_parity(folder, output, overrides, config):
    overrides = [*overrides, "algorithm.mismatch.correction=none", "trainer.minibatches=1", "trainer.epochs=2"]
    objective = build.algorithm(*overrides).objective
    spec = build.spec(
        folder, objective=objective, temperature=gradients.TEMPERATURE, with_reference=True, micro_batch_tokens=40
    )
    cluster = EmbeddedCluster(spec, "cpu")
    move(cluster.learners.policy.reference.model, 1)
    update = build.updates(cluster, samples(), *overrides, reuse_sampler_logprobs=False)[1]
    move(cluster.learners.policy.policy.model, 2)
    outcome, found = gradients.GradientCheck(cluster, gradients.moments_of(cluster), folder).apply(update)

    loss, expected = by_trl(folder, output, **config)
    assert outcome.totals.loss == pytest.approx(loss, rel=1e-5, abs=1e-7)
    assert naive.norm({name: found[name] - grad for name, grad in expected.items()}) < 1e-5 * naive.norm(expected)
    assert max((found[name] - grad).abs().max() for name, grad in expected.items()) < 1e-5
    return outcome.totals.counts


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


@pytest.mark.parametrize("kl", KL)
@pytest.mark.parametrize("preset", IN_TRL)
def test_loss_and_gradient_are_trls_off_policy(llama, tmp_path, preset, kl):
    counts = assert_parity(llama, tmp_path, [f"algorithm={preset}", EPSILON, *KL[kl][0]], IN_TRL[preset] | KL[kl][1])
    idle = {"clip/low_fraction"} if preset == "cispo" else set()  # it has no lower bound
    assert {name for name, count in counts.items() if not count} == idle
    assert counts or preset == "sapo"


def test_so_are_they_with_batch_scaling(llama, tmp_path):
    overrides = ["algorithm=dapo", EPSILON, "algorithm.advantage.grpo.scale=batch"]
    assert assert_parity(llama, tmp_path, overrides, IN_TRL["dapo"] | {"scale_rewards": "batch"})


def test_so_are_they_with_an_entropy_bonus(llama, tmp_path):
    overrides = ["algorithm=dapo", EPSILON, "algorithm.entropy.coef=0.5"]
    assert assert_parity(llama, tmp_path, overrides, IN_TRL["dapo"] | {"entropy_coef": 0.5})


def test_soft_overlong_is_trls():
    from trl.rewards import get_soft_overlong_punishment

    responses = [[7] * length for length in (1, 200, 201, 260, 300)]
    found = shapers.soft_overlong([build.trace(0, response=own) for own in responses], build.context(), cache=100)
    assert found == pytest.approx(get_soft_overlong_punishment(300, 100)(responses))


@pytest.mark.parametrize("budget", [1, 90, 4096])
@pytest.mark.parametrize("layout", supervised.ROWS)
def test_sft_and_dpo_are_trls_for_any_micro_batch_size(llama, tmp_path, layout, budget):
    plan = supervised.planned(
        supervised.job(layout, llama, runs.write_lines(tmp_path / "rows.jsonl", supervised.ROWS[layout]))
    )
    spec = build.spec(llama, objective=plan.algorithm.objective, with_reference=True, micro_batch_tokens=budget)
    cluster = EmbeddedCluster(spec, "cpu")
    cluster.learners.policy.policy.model.load_state_dict(supervised.moved(tiny.load(llama)), strict=False)
    supervised.assert_equals_trl(
        gradients.GradientCheck(cluster, gradients.moments_of(cluster), llama), plan, layout, llama
    )
