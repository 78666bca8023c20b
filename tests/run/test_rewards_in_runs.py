"""Rewards and evaluation in whole runs."""

import statistics

import pytest
import torch
import transformers

import rlkit
from tests.support import naive, runs
from tests.support.models import tiny

pytestmark = pytest.mark.slow
AS_TEXT = {"add_special_tokens": False, "split_special_tokens": True}  # whatever special tokens a reply spells out


def test_a_missing_reward_is_no_zero_and_gets_no_gradient(job, toy, tmp_path):
    overrides = ["task.rewards=sometimes", "algorithm=grpo", "rollout.group_size=8", "log.tokens=true"]
    rlkit.train([*job, *overrides, "trainer.steps=1"])
    rows = runs.rollouts(tmp_path / "run", 1)
    assert {row["reward"] is None for row in rows} == {True, False}
    assert all(row["kept"] == (row["reward"] is not None) for row in rows)
    for group in runs.groups(row for row in rows if row["kept"]):
        found = [row["branches"][0]["advantages"][-1] for row in group]
        assert found == pytest.approx(naive.advantages([row["reward"] for row in group]))


def test_an_exception_stops_the_run_with_its_work_saved(job, digits, tmp_path):
    with pytest.raises(rlkit.RunError, match=rf"{digits}, line \d, the reward 'fails_at' raised ZeroDivisionError"):
        rlkit.train([*job, "task.rewards={fails_at:{step:3}}", "trainer.steps=5"])
    rlkit.train([*job, f"output_dir={tmp_path / 'two'}"])
    saved, expected = (tiny.load(tmp_path / name / "model").lm_head.weight for name in ("run", "two"))
    assert torch.equal(saved, expected) and len(runs.lines(tmp_path / "run/metrics.jsonl")) == 2


def test_or_is_counted_and_the_run_goes_on(job):
    overrides = ["task.rewards={fails_at:{step:2}}", "trainer.steps=3", "task.on_reward_error=count"]
    found = [
        (line["score/fails_at/error_fraction"], line["updates"]) for line in rlkit.train([*job, *overrides]).metrics
    ]
    assert found == [(0, 2), (1, 0), (0, 2)]


def test_evaluation_disturbs_no_randomness_that_a_reward_draws_on(job, digits, tmp_path):
    rlkit.train([*job, "task.rewards=dice"])
    rlkit.train(
        [*job, "task.rewards=dice", f"output_dir={tmp_path / 'b'}", f"task.eval={digits}", "trainer.eval_every=1"]
    )
    assert runs.rollouts(tmp_path / "run", 2) == runs.rollouts(tmp_path / "b", 2)


def test_evaluation_is_reported_by_set_and_by_data_source(job, tmp_path):
    for name, digits in (("small", "1"), ("large", "234")):
        rows = [{"prompt": d, "answer": d, "data_source": "odd" if int(d) % 2 else "even"} for d in digits]
        runs.write_lines(tmp_path / f"{name}.jsonl", rows)
    sets = f"task.eval={{a:{tmp_path}/small.jsonl,b:{tmp_path}/large.jsonl}}"
    sampling = ["eval.samples=32", "eval.temperature=2", "eval.max_response_tokens=1"]
    (line,) = rlkit.train([*job, sets, *sampling, "task.rewards=echo", "trainer.steps=0"]).metrics
    rows = runs.lines(tmp_path / "run/eval/step_000000.jsonl")
    assert [row["set"] for row in rows] == ["a"] * 32 + ["b"] * 96 and line["eval/response/length_mean"] == 1
    for prefix, answers in {"": "1234", "a/": "1", "b/": "234", "source/odd/": "13", "source/even/": "24"}.items():
        groups = runs.groups(row for row in rows if row["answer"] in answers)
        right = [[row["response"] == row["answer"] for row in group] for group in groups]
        assert line[f"eval/{prefix}accuracy"] == pytest.approx(statistics.mean(map(statistics.mean, right)))
        assert line[f"eval/{prefix}pass@32"] == statistics.mean(map(any, right))
    assert 0 < line["eval/accuracy_low"] < line["eval/accuracy"] < line["eval/accuracy_high"]


@pytest.mark.parametrize("token", ["beyond the tokenizer", "<image>"])
def test_a_step_completes_on_ids_that_have_no_text(job, tmp_path, token):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>", "<image>"]})
    folder = tiny.make_model(tmp_path / "m", "phi", tokenizer, vocab_size=320, tie_word_embeddings=False)
    model, favourite = tiny.load(folder), 300 if token != "<image>" else tokenizer.convert_tokens_to_ids(token)
    model.lm_head.bias.data[favourite] = 7
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    metrics = rlkit.train([*job, f"model.path={folder}", "log.tokens=true"]).metrics
    rows = runs.rollouts(tmp_path / "run", 1)
    assert sum(row["branches"][0]["tokens"].count(favourite) for row in rows) > 20
    assert any("<image>" in row["response"] for row in rows) == (token == "<image>")
    assert all(line["grad_norm"] > 0 and line["sampler/logprob_gap"] < 1e-5 for line in metrics)


@pytest.fixture
def judge(tmp_path):
    """Its tokenizer and template are not the policy's."""

    def make(labels):
        tokenizer = tiny.make_tokenizer(template="{% for m in messages %}[{{ m.content }}]{% endfor %}")
        config = transformers.LlamaConfig(**tiny.SHAPE, vocab_size=len(tokenizer), id2label=dict(enumerate(labels)))
        (model := transformers.LlamaForSequenceClassification(config)).save_pretrained(tmp_path / "judge")
        tokenizer.save_pretrained(tmp_path / "judge")
        return lambda text: model(torch.tensor([tokenizer.encode(text, **AS_TEXT)])).logits[0, -1].item()

    return make


@pytest.mark.parametrize(
    ("labels", "choice"), [(["score"], []), (["bad", "good"], ["task.rewards.reward_model.label=good"])]
)
def test_a_reward_model_scores_the_conversation_with_its_own_tokenizer(job, judge, tmp_path, labels, choice):
    expected = judge(labels)
    rlkit.train([*job, "task.rewards=reward_model", f"+models.reward.path={tmp_path / 'judge'}", *choice])
    for row in runs.rollouts(tmp_path / "run", 1):
        assert row["scores"]["reward_model"] == pytest.approx(
            expected(f"[{row['answer']}][{row['response']}]"), abs=1e-5
        )


def test_a_reward_model_that_cannot_work_is_refused_before_launch(job, judge, toy, tmp_path):
    judge(["bad", "good"])
    mistakes = {
        r"Add \+models.reward.path": ["task.rewards=reward_model"],
        "is not a sequence classifier": ["task.rewards=reward_model", f"+models.reward.path={toy}"],
        "has 2 labels": ["task.rewards=reward_model", f"+models.reward.path={tmp_path / 'judge'}"],
        "nothing uses it": [f"+models.spare.path={tmp_path / 'judge'}", "task.rewards=length"],
    }
    for message, overrides in mistakes.items():
        with pytest.raises(rlkit.ConfigError, match=message):
            rlkit.train([*job, *overrides, "dry_run=true"])
