"""Sources with rewards, prompts and tools of their own, and a share of each that is held out."""

import pytest

import rlkit
from rlkit.core.trace import same_answer_fraction
from tests.support import build, runs


@pytest.fixture
def mixed(job, llama, tmp_path):
    sums = runs.write_lines(tmp_path / "sums.jsonl", [{"prompt": f"{n}+1", "answer": n + 1} for n in range(40)])
    moods = [{"prompt": f"mood {n}", "answer": ["glad", "sad"][n % 2]} for n in range(40)]
    moods = runs.write_lines(tmp_path / "moods.jsonl", moods)
    small = ["trainer.prompts_per_step=4", "trainer.steps=1", "algorithm=grpo", "rollout.group_size=2"]
    return [*job, f"model.path={llama}", f"task.train={{sums:{sums},moods:{moods}}}", *small]


def by_source(rows):
    return {row["source"]: row for row in rows}


def test_each_source_has_its_own_rewards_prompt_metrics_and_evaluation(mixed, tmp_path):
    own = ["task.train.sums.rewards=[constant,checksum]", "task.train.sums.rewards.constant.value=1"]
    own += ["task.train.sums.instruction=Add, {then} stop.", "task.train.moods.system_prompt=null"]
    own += ["task.system_prompt=Be brief.", "task.train.moods.prompt_template=[{prompt}]", "task.rewards=constant"]
    first, line = rlkit.train([*mixed, *own, "task.eval=0.25"]).metrics
    for rows in (runs.rollouts(tmp_path / "run", 1), runs.lines(tmp_path / "run/eval/step_000000.jsonl")):
        sums, moods = map(by_source(rows).get, ("sums", "moods"))
        assert sums["scores"].keys() == {"constant", "checksum"} and sums["scores"]["constant"] == 1
        assert moods["scores"] == {"constant": 0}
        assert "Be brief." in sums["prompt"] and sums["prompt"].endswith("+1\n\nAdd, {then} stop.</s>a:")
        assert moods["prompt"].startswith("<s>u:[mood ") and moods["prompt"].endswith("]</s>a:")
    assert (line["source/sums/accuracy"], line["source/moods/accuracy"], line["accuracy"]) == (1, 0, 0.5)
    assert line["source/sums/groups"] == 2 and "source/moods/score/checksum" not in line
    assert (first["eval/sums/accuracy"], first["eval/moods/accuracy"]) == (1, 0)


def test_auto_gives_sums_and_labels_each_the_reward_and_instruction_that_suits_them(mixed, tmp_path):
    other = runs.write_lines(tmp_path / "other.jsonl", [{"prompt": "mood", "answer": "sad"}])
    rlkit.train([*mixed, "task.rewards=auto", f"task.eval={{moods:{other}}}"])
    sums, moods = map(by_source(runs.rollouts(tmp_path / "run", 1)).get, ("sums", "moods"))
    assert (list(sums["scores"]), list(moods["scores"])) == (["math"], ["label"]) and "labels" not in sums["prompt"]
    (held_out,) = runs.lines(tmp_path / "run/eval/step_000000.jsonl")
    assert "these labels: glad, sad." in moods["prompt"] and "these labels: glad, sad." in held_out["prompt"]


def test_only_the_source_with_tools_or_an_environment_has_them(mixed, tmp_path):
    own = [
        "task.train.sums.tools=calculator",
        "task.train.moods.environment=interview",
        "rollout.max_response_tokens=900",
    ]
    rlkit.train([*mixed, *own, "rollout.max_response_tokens=8", "task.train.moods.environment.interview.role=user"])
    sums, moods = map(by_source(runs.rollouts(tmp_path / "run", 1)).get, ("sums", "moods"))
    assert "calculator(" in sums["prompt"] and "calculator(" not in moods["prompt"]
    assert [message["role"] for message in moods["messages"]][:3] == ["user", "assistant", "user"]


def test_two_sources_keep_the_states_of_one_reward_apart_across_a_resume_and_in_replay(mixed, tmp_path):
    job = [*mixed, "task.train.sums.rewards=drifting", "task.rewards=drifting", "algorithm.replay.capacity=4"]
    job += ["task.train.sums.weight=3", "task.train.moods.weight=1", "task.train.sums.rewards.drifting.weight=2"]
    rlkit.train([*job, "trainer.steps=4", f"output_dir={tmp_path / 'whole'}"])
    rlkit.train([*job, "trainer.steps=2"])
    rlkit.train([*job, "trainer.steps=4"])
    assert runs.without_timings(tmp_path / "run") == runs.without_timings(tmp_path / "whole")


def test_a_resume_notices_a_sources_own_keys_but_not_a_time_limit(mixed):
    rlkit.train(job := [*mixed, "task.train.sums.rewards=checksum"])
    with pytest.raises(rlkit.ConfigError, match=r"task.train.\*: was .*checksum.*is now .*Add"):
        rlkit.train([*job, "trainer.steps=2", "task.train.sums.instruction=Add."])
    assert len(rlkit.train([*job, "trainer.steps=2", "task.train.sums.rewards.checksum.timeout=5"]).metrics) == 2


def test_a_parameter_for_one_source_refines_the_tasks_rewards_and_the_only_source_is_evaluated_as_trained(job, digits):
    own = ["task.rewards=[r.py:judge,format]", "task.train.rewards.judge.weight=2", "task.train.system_prompt=S"]
    task = build.settings(*job, *own, f"task.eval.test={digits}").task
    expected = {"rewards": {"r.py:judge": {"weight": 2}, "format": {}}, "system_prompt": "S"}
    assert task.train["digits"].overrides == task.eval["test"].overrides == expected


def test_an_evaluation_set_that_matches_no_source_is_pointed_out(plan, mixed, tmp_path):
    warnings = plan(*mixed, "task.rewards=auto", f"task.eval={{both:{tmp_path / 'sums.jsonl'}}}").findings.warnings
    assert any("'both' is named after no training source" in warning for warning in warnings)


def test_the_held_out_share_depends_on_nothing_but_the_prompt(plan, tmp_path):
    def split(numbers, *overrides):
        path = runs.write_lines(tmp_path / "rows.jsonl", [{"prompt": f"q{n}", "answer": n} for n in numbers])
        tables = plan(f"task.train={path}", "task.eval=0.1", *overrides).data.tables
        return {source.split: [int(task.answer) for task in table] for source, table in tables.items()}

    found = split(range(1000))
    assert sorted(found["train"] + found["eval"]) == list(range(1000)) and 70 < len(found["eval"]) < 130
    assert split(range(1000), "trainer.steps=0") == {"eval": found["eval"]}
    more = split([*reversed(range(1200)), *range(500)], "seed=5")
    assert {n for n in more["eval"] if n < 1000} == set(found["eval"]) and not set(more["eval"]) & set(more["train"])


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["task.eval=0.0001"], r"task.eval \(sums\): task.eval=0.0001 holds out none of its 40 rows"),
        (["task.eval=10"], "set it to 0.1"),
        (["task.eval=0.0"], "above 0 and below 1"),
        (["trainer.patience=2"], "task.eval has no value"),
        (["trainer.patience=2", "task.eval=0.2"], "set trainer.eval_every"),
        (["task.train.sums.rewards=maths"], r"task.train \(sums\) has keys of its own.*unknown reward 'maths'"),
        (["task.train.sums.reward=math"], "task.train.sums.reward: unknown key. Did you mean 'rewards'"),
        (["task.train.sums.rewards.fromat=false"], "task.train.sums.rewards: unknown reward 'fromat'"),
        (["task.train.sums.rewards=[]"], "`rewards` is empty"),
        (["task.train.moods.rewards=last_number"], r"task.train \(moods\): .*'glad'"),
    ],
)
def test_a_mistake_is_refused_with_its_source(mixed, overrides, reason):
    with pytest.raises(rlkit.ConfigError, match=reason):
        rlkit.train([*mixed, *overrides])


def test_patience_ends_a_run_whose_accuracy_stays_the_same(job, digits, tmp_path):
    overrides = [f"task.eval={digits}", "trainer.lr=0", "trainer.eval_every=2", "trainer.patience=2", "trainer.steps=9"]
    result = rlkit.train([*job, *overrides])
    assert result.metrics[-1]["step"] == 4 and result.best is None
    assert (result.model / "config.json").exists() and (tmp_path / "run/checkpoints/step_4").is_dir()


def test_one_answer_to_everything_shows_even_where_that_answer_is_nearly_always_right():
    def share(*pairs):
        return same_answer_fraction({build.trace(answer=gold): answer for gold, answer in pairs})

    assert share(*[("no", "no")] * 19, ("yes", "no")) == 1 and share(*[("no", "no")] * 19, ("yes", "yes")) == 0.5
    assert share(("no", "no"), ("no", "no")) is None and share(("no", None), ("yes", None)) == 0


def test_a_run_says_when_the_model_gives_one_answer_to_everything(mixed, tmp_path, capsys):
    rows = runs.write_lines(tmp_path / "sad.jsonl", [{"prompt": f"mood {n}", "completion": "sad"} for n in range(40)])
    sft = [
        "algorithm=sft",
        f"task.train={rows}",
        "trainer.steps=25",
        "trainer.lr=1e-2",
        f"output_dir={tmp_path / 'sft'}",
    ]
    job = [
        f"model.path={rlkit.train([*mixed, *sft]).model}",
        f"task.train={tmp_path / 'moods.jsonl'}",
        "task.instruction=null",
    ]
    rlkit.train([*mixed, *job, "task.rewards=label", "trainer.steps=5", "trainer.prompts_per_step=8", "trainer.lr=0"])
    assert "warning: The model gives one answer to everything" in capsys.readouterr().out
