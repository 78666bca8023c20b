"""Whole runs that learn from a data set's own replies. Their losses and gradients are in test_trl_parity.py."""

import math
import re
import shutil

import pytest

import rlkit
from rlkit.check import check
from rlkit.model.generate.sampler import Sampler
from rlkit.model.policy import Policy
from rlkit.report import main as report
from tests.support import build, naive, runs, supervised
from tests.support.models import tiny
from tests.support.supervised import ROWS, TEXTS, assistant, user


@pytest.fixture
def job_on(llama, tmp_path):
    def overrides(layout, rows=None):
        path = runs.write_lines(tmp_path / "rows.jsonl", rows or ROWS[layout])
        return [*supervised.job(layout, llama, path), f"output_dir={tmp_path / 'run'}", "trainer.lr=1e-3"]

    return overrides


@pytest.fixture
def fed(monkeypatch):
    """The tokens of each pass through a model."""
    sizes, hidden = [], Policy.tree_hidden
    monkeypatch.setattr(
        Policy, "tree_hidden", lambda own, tree, *rest: sizes.append(len(tree.tokens)) or hidden(own, tree, *rest)
    )
    return sizes


def test_sft_logs_and_shows_the_loss_the_held_out_loss_and_epochs_and_samples_nothing(
    job_on, llama, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(Sampler, "generate", None)
    held_out = runs.write_lines(tmp_path / "held.jsonl", [{"prompt": "Name a shape.", "completion": "Round."}])
    result = rlkit.train([*job_on("chat"), f"task.eval={held_out}", "trainer.steps=3", "trainer.prompts_per_step=2"])
    first, *steps = result.metrics
    tokenizer = tiny.make_tokenizer()
    row = naive.Row(
        *(tokenizer.encode(text, add_special_tokens=False) for text in ("<s>u:Name a shape.</s>a:", "Round.</s>"))
    )
    for line, folder in ((first, llama), (steps[-1], result.model)):
        assert line["eval/loss"] == pytest.approx(-naive.logprobs(tiny.load(folder), [row])[0].mean().item(), rel=1e-5)
    assert [line["epoch"] for line in steps] == [0.4, 0.8, 1.2] and result.metric == "eval/loss"
    assert not any(name.startswith(("reward", "clip", "sampler", "accuracy")) for line in steps for name in line)
    shown = capsys.readouterr().out
    assert re.search(r"step 3/3  loss \d\.\d{4}  epoch 1.20", shown) and "reward +" not in shown
    assert re.search(r"held-out loss +\d\.\d{4} before, \d\.\d{4} after", shown) and "1.2 epochs in all" in shown
    report([str(tmp_path / "run")])


def test_dpo_learns_the_order_and_logs_each_pair_with_the_chosen_reply_first(job_on, tmp_path):
    first, *_, last = rlkit.train(
        [*job_on("pairs"), "trainer.steps=4", "trainer.minibatches=2", "trainer.lr=0"]
    ).metrics
    assert first["loss/total"] == pytest.approx(math.log(2), abs=1e-4)  # which half a pair would not give
    shutil.rmtree(tmp_path / "run")
    *_, last = rlkit.train([*job_on("pairs"), "trainer.steps=6", f"task.eval={tmp_path / 'rows.jsonl'}"]).metrics
    assert last["dpo/accuracy"] == last["eval/dpo/accuracy"] == 1 and last["eval/dpo/margin"] > last["dpo/margin"] > 0.5
    pairs = [tuple(row["response"] for row in group) for group in runs.groups(runs.rollouts(tmp_path / "run", 1))]
    assert sorted(pairs) == sorted((chosen, rejected) for _, chosen, rejected in TEXTS)


@pytest.mark.parametrize("lora", [0, 2])
def test_a_pairs_prompt_goes_through_each_model_once_and_lora_needs_no_second_model(job_on, fed, lora, monkeypatch):
    if lora:
        monkeypatch.setattr("rlkit.model.train.learners.frozen_copy", None)
    rows = [{"prompt": "p" * 200, "chosen": "xxx", "rejected": "yyyyy"}]
    rlkit.train([*job_on("pairs", rows), "trainer.prompts_per_step=1", f"model.lora.rank={lora}"])
    assert [size for size in fed if size > 100] == [len("u:a:") + 2 + 200 + 3 + 5] * 2


def test_an_opening_that_rows_share_is_computed_once(job_on, fed):
    system = {"role": "system", "content": "s" * 200}
    rlkit.train(job_on("chat", [{"messages": [system, user(digit), assistant("x")]} for digit in "12345"]))
    assert [size for size in fed if size > 100] == [len("s:u:") + 2 + 200 + 5 * (len("1a:x") + 1)]


@pytest.mark.parametrize("layout", ["chat", "pairs"])
def test_a_resumed_run_has_the_same_bits(job_on, tmp_path, layout):
    job = [
        *job_on(layout),
        "trainer.prompts_per_step=3",
        f"task.eval={tmp_path / 'rows.jsonl'}",
        "trainer.eval_every=2",
    ]
    job += ["trainer.save_every=2", "trainer.steps=4"]
    rlkit.train([*job, f"output_dir={tmp_path / 'whole'}"])
    rlkit.train([*job, "trainer.steps=2"])
    rlkit.train(job)
    assert runs.contents(tmp_path / "run/model") == runs.contents(tmp_path / "whole/model")
    assert runs.without_timings(tmp_path / "run") == runs.without_timings(tmp_path / "whole")


@pytest.mark.parametrize(
    ("long", "overrides", "cause"),
    [
        ({"completion": "y" * 60}, ["rollout.max_response_tokens=50"], "a reply of 61 tokens, and rollout.max_resp"),
        ({"prompt": "y" * 60}, ["rollout.max_prompt_tokens=50"], "a prompt of 66 tokens, and rollout.max_prompt"),
        ({"prompt": "y" * 600, "completion": "y" * 600}, [], "1,207 tokens, and the model has 1,024 positions"),
    ],
)
def test_a_row_that_is_too_long_is_counted_and_skipped_or_refused(job_on, tmp_path, capsys, long, overrides, cause):
    short = {"prompt": "q", "completion": "x"}
    job = [*job_on("completion", [short, short | long, short]), *overrides]
    with pytest.raises(rlkit.ConfigError, match=f"1 of 3 rows are too long; .*line 2 has {cause}"):
        rlkit.train([*job, "task.overlong_prompts=refuse"])
    rlkit.train(job)
    assert "1 of 3 rows are too long" in capsys.readouterr().out
    assert {row["prompt"] + row["response"] for row in runs.rollouts(tmp_path / "run", 1)} == {"<s>u:q</s>a:x"}


def test_a_long_row_that_was_not_measured_is_counted_when_it_is_drawn(job_on, monkeypatch):
    monkeypatch.setattr("rlkit.rollout.examples.MAX_MEASURED", 1)
    rows = [{"prompt": "q", "completion": "y" * size} for size in (1, 70, 60, 2)]
    (line,) = rlkit.train(
        [*job_on("completion", rows), "rollout.max_response_tokens=50", "trainer.prompts_per_step=4"]
    ).metrics
    assert line["rollout/overlong_prompts"] >= 1 and line["trained_tokens"] == 2 * (2 + 3)


def test_the_limit_for_sampling_does_not_drop_a_data_sets_replies(job_on):
    (line,) = rlkit.train(
        [*job_on("completion", [{"prompt": "q", "completion": "y" * 700}]), "trainer.prompts_per_step=1"]
    ).metrics
    assert line["trained_tokens"] == 701


@pytest.mark.parametrize(
    ("answers", "named", "reward"),
    [
        (["yes", "no"] * 2, [], "label"),
        ("1234", [], "last_number"),
        (["Go north.", "Ask Bo."], [], None),
        ("xy", ["task.rewards=exact"], "exact"),
    ],
)
def test_evaluation_samples_where_a_reward_is_named_or_suits_the_answers(job_on, tmp_path, answers, named, reward):
    job = job_on("completion", [{"question": f"Q{n}", "answer": answer} for n, answer in enumerate(answers)])
    first, _ = rlkit.train([*job, *named, f"task.eval={tmp_path / 'rows.jsonl'}", "eval.max_response_tokens=2"]).metrics
    assert [name for name in first if name.startswith("eval/score/")] == ([f"eval/score/{reward}"] if reward else [])
    assert "eval/loss" in first and runs.rollouts(tmp_path / "run", 1)[0]["prompt"].count("\n") == 0


def test_questions_are_sampled_for_and_chats_give_a_loss_in_one_evaluation(job_on, tmp_path):
    sums = runs.write_lines(tmp_path / "sums.jsonl", [{"question": "1+1", "answer": "2"}])
    first, _ = rlkit.train(
        [*job_on("chat"), f"task.eval=[{tmp_path / 'rows.jsonl'},{sums}]", "eval.max_response_tokens=2"]
    ).metrics
    assert first["eval/loss"] == first["eval/rows/loss"] and first["eval/accuracy"] == first["eval/sums/accuracy"]
    assert "eval/sums/loss" not in first and "eval/rows/accuracy" not in first


def test_the_best_held_out_loss_is_the_lowest_and_patience_ends_the_run(job_on, tmp_path, capsys):
    held_out = runs.write_lines(tmp_path / "held.jsonl", [{"prompt": "q", "completion": "xxxxxxZZ"}])
    job = [*job_on("completion", [{"prompt": "q", "completion": "x" * 8}]), f"task.eval={held_out}", "trainer.steps=60"]
    job += ["trainer.eval_every=2", "trainer.keep_best=eval/loss", "trainer.patience=2", "trainer.lr=5e-3"]
    result = rlkit.train(job)
    losses = {line["step"]: line["eval/loss"] for line in result.metrics if "eval/loss" in line}
    best = min(losses, key=losses.get)
    assert best > 0 and result.metrics[-1]["step"] == best + 4 and f"best at step {best}" in capsys.readouterr().out
    again = rlkit.train([*job, f"model.path={result.best}", "trainer.steps=0", f"output_dir={tmp_path / 'best'}"])
    assert again.final == pytest.approx(losses[best], rel=1e-5)
    assert rlkit.train(job).metrics == result.metrics  # the same command trains no further
    assert rlkit.train([*job, "trainer.patience=3"]).metrics[-1]["step"] >= best + 6


def test_patience_waits_for_an_accuracy_of_0_while_the_loss_falls(job_on, tmp_path):
    job = job_on("completion", [{"question": "Q", "answer": "123456"}])
    job += [f"task.eval={tmp_path / 'rows.jsonl'}", "eval.max_response_tokens=2", "trainer.eval_every=1"]
    metrics = rlkit.train([*job, "trainer.patience=1", "trainer.steps=3"]).metrics
    assert [line["eval/accuracy"] for line in metrics] == [0] * 4


def test_the_labels_of_the_training_rows_count_in_evaluation(job_on, tmp_path):
    rows = [{"question": f"Q{n}", "answer": label} for n, label in enumerate(["top_up", "top_up_failed"] * 2)]
    held_out = runs.write_lines(tmp_path / "held.jsonl", rows[:1])
    (reward,) = supervised.planned([*job_on("completion", rows), f"task.eval={held_out}"]).tasks.rewards
    assert reward.component(build.trace(text="top_up_failed", answer="top_up")) == 0


def test_rows_that_are_not_measured_do_not_inflate_the_memory_plan(job_on, monkeypatch):
    monkeypatch.setattr("rlkit.rollout.examples.MAX_MEASURED", 1)
    plan = supervised.planned(job_on("completion", [{"prompt": "q", "completion": "y" * size} for size in (1, 2)]))
    assert 10 <= plan.max_length < 150


def test_a_generators_answers_serve_as_replies(llama, tmp_path):
    job = [
        "algorithm=sft",
        f"model.path={llama}",
        "trainer.steps=1",
        "eval.max_prompts=2",
        "eval.max_response_tokens=2",
    ]
    rlkit.train([*job, "cluster.device=cpu", f"output_dir={tmp_path}"])
    assert all(row["response"] == row["answer"] != "" for row in runs.rollouts(tmp_path, 1))


def test_a_dry_run_shows_what_is_trained_on_and_the_check_passes(job_on, capsys, tmp_path, monkeypatch):
    rlkit.train([*job_on("pairs"), "dry_run=true", "cluster.device=auto", "cluster.gpus=8", "cluster.gpu_gib=79"])
    shown = capsys.readouterr().out
    assert re.search(r"trained on +Red.</s>", shown) and "8 DeepSpeed ranks" in shown and "sampling" not in shown
    monkeypatch.chdir(tmp_path)
    assert [verdict.holds for verdict in check(job_on("pairs"))] == [True]


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("trainer.epochs=3", "does not count passes over the data"),
        ("rollout.temperature=0.7", "rollout.temperature: it applies to sampled replies"),
        ("algorithm.kl.coef=0.1", "beta is algorithm.loss.dpo.beta"),
        ("algorithm.filters=dynamic_sampling", "algorithm.filters: it applies"),
        ("algorithm.aggregator=token_mean", "mean over pairs"),
        ("algorithm.loss=ppo", "'preference' is for pairs"),
        ("actor=policy", "Set actor=data"),
        ("trainer.minibatches=6", "only 5 rows"),
        ("trainer.keep_best=eval/accuracy", "give no 'eval/accuracy'"),
    ],
)
def test_a_setting_that_would_do_something_else_here_is_refused(job_on, tmp_path, override, reason):
    with pytest.raises(rlkit.ConfigError, match=reason):
        rlkit.train([*job_on("pairs"), f"task.eval={tmp_path / 'rows.jsonl'}", override])
