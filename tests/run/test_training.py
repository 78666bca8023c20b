"""Whole runs on the embedded back end."""

import json
import statistics

import pytest
import torch
import transformers

import rlkit
from tests.support import build, runs
from tests.support.models import tiny


@pytest.mark.parametrize(
    ("overrides", "naive"),
    [
        (["algorithm=dapo"], {}),
        (
            [
                "algorithm=dapo",
                "rollout.top_p=0.8",
                "algorithm.mismatch.correction=none",
                "trainer.micro_batch_tokens=12",
            ],
            {},
        ),
        (
            ["algorithm=grpo", "algorithm.kl.coef=0.5", "rollout.temperature=0.7", "trainer.weight_decay=0.5"],
            {"aggregator": "sequence_mean", "clip": (0.2, 0.2), "dual": None, "beta": 0.5}
            | {"temperature": 0.7, "weight_decay": 0.5},
        ),
    ],
)
def test_a_run_equals_naive_training_on_its_own_rollouts(job, toy, tmp_path, overrides, naive):
    schedule = ["trainer.steps=3", "trainer.warmup_steps=1", "trainer.lr_schedule=linear", "trainer.lr=4e-3"]
    metrics = rlkit.train([*job, *schedule, "log.tokens=true", *overrides]).metrics
    runs.assert_equals_naive_training(tmp_path / "run", toy, rates=[4e-3, 4e-3, 2e-3], **naive)
    assert sum(line["clip/low_fraction"] + line["clip/high_fraction"] for line in metrics) > 0


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
def test_sampler_and_learner_agree_at_every_step(job, temperature):
    metrics = rlkit.train([*job, f"rollout.temperature={temperature}", "trainer.lr=0.01"]).metrics
    assert all(line["sampler/logprob_gap"] < 1e-5 for line in metrics)


def test_the_gap_shows_a_sampler_that_differs(job):
    assert rlkit.train([*job, "rollout.top_p=0.5"]).metrics[0]["sampler/logprob_gap"] > 0.3


def test_one_seed_repeats_and_two_differ_and_evaluation_disturbs_nothing(job, digits, tmp_path):
    def samples(name, *overrides):
        rlkit.train([*job, "log.tokens=true", f"output_dir={tmp_path / name}", *overrides])
        return runs.rollouts(tmp_path / name, 2)

    evaluating = [f"task.eval={digits}", "trainer.eval_every=1", "eval.temperature=1"]
    assert samples("a") == samples("b", *evaluating) != samples("c", "seed=1")


def test_the_same_prompt_gets_new_samples_in_each_group_and_step(job, llama, tmp_path):
    data = runs.write_lines(tmp_path / "one.jsonl", [{"prompt": "q", "answer": "1"}])
    rlkit.train([*job, f"model.path={llama}", f"task.train={data}", "trainer.lr=0", "log.tokens=true"])
    rows = runs.rollouts(tmp_path / "run", 1) + runs.rollouts(tmp_path / "run", 2)
    assert len({tuple(row["branches"][0]["tokens"]) for row in rows}) == 16


def test_with_half_the_groups_dropped_n_steps_are_n_steps_and_the_whole_schedule(job, tmp_path):
    overrides = ["task.rewards=even_rows_vary", "trainer.steps=4", "trainer.lr_schedule=linear"]
    metrics = rlkit.train([*job, *overrides]).metrics
    assert [line["step"] for line in metrics] == [1, 2, 3, 4]
    assert [line["lr"] for line in metrics] == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert all(line["updates"] == 2 and line["rollout/groups_kept"] == 2 for line in metrics)
    assert sum(line["rollout/refills"] for line in metrics) > 0
    for line in metrics:
        groups = runs.groups(runs.rollouts(tmp_path / "run", line["step"]))
        assert [group[0]["group"] for group in groups] == list(range(line["rollout/groups_sampled"]))
        assert {group[0]["answer"] for group in groups if group[0]["kept"]} <= {"1", "3"}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [(["algorithm=dapo"], "dynamic_sampling: 80"), (["algorithm=grpo"], "zero advantage: 20")],
)
def test_a_reward_that_is_always_0_ends_the_run_with_the_reason_and_its_work_saved(job, tmp_path, overrides, cause):
    with pytest.raises(rlkit.RunError, match=f"10 steps in a row.*{cause}.*out of reach") as raised:
        rlkit.train([*job, *overrides, "task.rewards=constant", "trainer.steps=1000"])
    assert raised.value.exit_status == 1
    assert len(runs.lines(tmp_path / "run/metrics.jsonl")) == 10
    assert (tmp_path / "run/model/model.safetensors").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.shapers=breaks", r"The shaper 'breaks' raised KeyError: 2 \(.*plugins.py, line"),
        ("algorithm.loss=not_a_number", "The last 4 updates had gradients that were not finite"),
    ],
)
def test_a_broken_component_ends_the_run_with_the_reason_and_its_work_saved(job, tmp_path, override, message):
    with pytest.raises(rlkit.RunError, match=message):
        rlkit.train([*job, override, "trainer.steps=100"])
    assert tiny.load(tmp_path / "run/model").lm_head.weight.isfinite().all()


def test_a_solved_task_ends_the_run_as_a_success(job, capsys):
    overrides = ["task.rewards={constant:{value:1}}", "trainer.steps=1000", "trainer.max_idle_steps=2"]
    assert [line["updates"] for line in rlkit.train([*job, *overrides]).metrics] == [0, 0]
    shown = capsys.readouterr().out
    assert "nothing to train on after 3 refills" in shown and "the task is solved" in shown


def test_the_logged_kl_coefficient_is_the_scheduled_one_and_the_reference_stays_put(job):
    overrides = ["algorithm.kl.coef={linear:[[0,0.2],[0.5,0]]}", "trainer.steps=4", "trainer.minibatches=1"]
    metrics = rlkit.train([*job, *overrides]).metrics
    assert [line["kl/coef"] for line in metrics] == pytest.approx([0.2, 0.1, 0, 0])
    assert metrics[0]["kl/mean"] < 1e-9 and metrics[1]["kl/mean"] > 1e-3 and "kl/mean" not in metrics[2]


def test_the_run_folder(job, digits, toy, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = rlkit.train([*job, f"task.eval={digits}", "trainer.steps=3", "trainer.eval_every=2", "log.tokens=true"])
    folder = tmp_path / "run"
    assert result.output_dir == folder and result.metrics == runs.lines(folder / "metrics.jsonl")
    assert [(line["step"], "eval/accuracy" in line) for line in result.metrics] == [(0, 1), (1, 0), (2, 1), (3, 1)]
    promised = "reward/mean response/length_mean loss/total grad_norm entropy kl/coef clip/low_fraction"
    promised += " clip/high_fraction sampler/logprob_gap rollout/staleness_max time/step"
    assert set(promised.split()) <= result.metrics[1].keys()
    assert json.loads((folder / "versions.json").read_text())["transformers"] == transformers.__version__

    rows, tokenizer = runs.rollouts(folder, 1), transformers.AutoTokenizer.from_pretrained(folder / "model")
    assert result.metrics[1]["reward/mean"] == pytest.approx(statistics.mean(row["reward"] for row in rows))
    for row in rows:
        (branch,) = row["branches"]
        sampled = [token for token, mask in zip(branch["tokens"], branch["mask"], strict=True) if mask]
        assert (row["prompt"], row["actor"]) == (f"<s>u:{row['answer']}</s>a:", "policy")
        assert row["stop"] == ("done" if sampled[-1] in (tiny.EOS, tiny.END) else "length")
        assert row["response"] == tokenizer.decode(sampled[:-1] if row["stop"] == "done" else sampled)
        assert row["reward"] == pytest.approx(row["scores"]["checksum"] - max(0, len(sampled) - 6) / 2)

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("entropy")] == pytest.approx(
        [m["entropy"] for m in result.metrics[1:]]
    )
    assert "samples/rollouts/text_summary" in events.Tags()["tensors"]

    exported = tiny.load(folder / "model")
    assert exported.generation_config.eos_token_id == [tiny.EOS, tiny.END] and tokenizer.chat_template == tiny.TEMPLATE
    assert exported.config._attn_implementation == "sdpa"
    assert not torch.equal(exported.lm_head.weight, tiny.load(toy).lm_head.weight)


def test_zero_steps_evaluates_an_export_to_the_same_figure(job, digits, tmp_path):
    trained = rlkit.train([*job, f"task.eval={digits}", "trainer.lr=0.02"]).metrics
    again = [f"model.path={tmp_path / 'run/model'}", "trainer.steps=0", f"output_dir={tmp_path / 'again'}"]
    (line,) = rlkit.train([*job, f"task.eval={digits}", *again]).metrics
    assert line["eval/accuracy"] == trained[-1]["eval/accuracy"] != trained[0]["eval/accuracy"]


def test_train_works_inside_a_running_event_loop(job):
    async def notebook_cell():
        return rlkit.train(job)

    assert len(build.wait(notebook_cell()).metrics) == 2


def test_the_example_plugin(job, tmp_path):
    rlkit.train([*job, *runs.EXAMPLE_PLUGIN])
    runs.assert_example_plugin_applied(tmp_path / "run")


def test_skipping_flat_groups_changes_neither_the_gradient_nor_the_clip_fractions(job, tmp_path):
    job += ["algorithm=grpo", "task.rewards=even_rows_vary", "trainer.prompts_per_step=4", "trainer.steps=1"]
    job += ["trainer.minibatches=1", "trainer.epochs=3", "trainer.lr=0.01"]
    (skipping,) = rlkit.train(job).metrics
    (whole,) = rlkit.train([*job, "algorithm.entropy.coef=1e-12", f"output_dir={tmp_path / 'whole'}"]).metrics
    assert skipping["rollout/skipped_fraction"] > 0.2 and whole["rollout/skipped_fraction"] == 0
    for name in ("grad_norm", "clip/low_fraction", "clip/high_fraction"):
        assert skipping[name] == pytest.approx(whole[name], rel=1e-3) and whole[name] > 0
