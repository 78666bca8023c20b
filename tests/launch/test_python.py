"""`rlkit.train` with a dict of overrides, and with data and rewards passed directly."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

import rlkit
from rlkit.config.passed import passing
from rlkit.launch.arguments import command_line
from rlkit.launch.entry import compose, launch
from tests.support import runs
from tests.support.startup import fork_server

ROWS = [{"prompt": digit, "answer": int(digit), "tags": [digit, "x"]} for digit in "1234"]


@pytest.fixture
def small(toy, tmp_path):
    return {
        "algorithm": "grpo",
        "model.path": toy,
        "output_dir": tmp_path / "run",
        "cluster.device": "cpu",
        "rollout": {"group_size": 2, "max_response_tokens": 4},
        "trainer": {"steps": 1, "prompts_per_step": 4, "lr": 1e-3},
    }


def length(trace):
    return len(trace.response) / 10


def scaled(trace, *, by):
    return by * len(trace.response)


def composed(overrides):
    arguments, objects = command_line(overrides, None, None, None)
    with passing(objects):
        return compose(arguments)


@pytest.mark.parametrize(
    "text", ["null", "12", "a, b", 'it\'s "so"', "${x} {y} [z]", "\\${b}", "\\boxed{}", "ends in \\", "é\n=", ""]
)
def test_text_in_a_dict_stays_text(text):
    task = composed({"task.instruction": text, "task.train": {"a": {"path": "x", "system_prompt": text}}})["task"]
    assert task["instruction"] == task["train"]["a"]["system_prompt"] == text


def test_a_dict_gives_the_config_that_the_command_line_does():
    given = {
        "algorithm": "grpo",
        "trainer": {"lr": np.float64(1e-5), "steps": np.int64(3), "activation_checkpointing": True},
        "algorithm.kl.coef": {"linear": [[0, 0.1], [1, 0]]},
        "task.rewards": {"my rewards/r.py:f": {"weight": 2}},
        "task.eval": None,
        "models.teacher.path": Path("a b/2024"),
    }
    line = ["algorithm=grpo", "trainer.lr=1e-5", "trainer.steps=3", "trainer.activation_checkpointing=true"]
    line += ["algorithm.kl.coef={linear:[[0,0.1],[1,0]]}", r"task.rewards={my\ rewards/r.py\:f:{weight:2}}"]
    assert composed(given) == compose([*line, "task.eval=null", "+models.teacher.path='a b/2024'"])


@pytest.mark.parametrize("form", ["dicts", "columns", "Dataset", "DataFrame", "Table", "generator"])
def test_each_form_of_data_trains_as_its_file_does(small, tmp_path, form):
    import datasets
    import pyarrow

    def by_trl(completions, tags, answer, **_):
        return [len(text) + len(own) + gold for text, own, gold in zip(completions, tags, answer, strict=True)]

    table = datasets.Dataset.from_list(ROWS)
    forms = {"dicts": ROWS, "columns": table.to_dict(), "Dataset": table, "DataFrame": table.to_pandas()}
    data = (forms | {"Table": pyarrow.Table.from_pylist(ROWS), "generator": (row for row in ROWS)})[form]
    result = rlkit.train(small, data=data, eval_data=ROWS[:2], rewards=[by_trl])
    files = {
        "task.train": runs.write_lines(tmp_path / "a.jsonl", ROWS),
        "task.eval": runs.write_lines(tmp_path / "b.jsonl", ROWS[:2]),
    }
    rlkit.train(small | files | {"task": "custom", "output_dir": tmp_path / "files"}, rewards=by_trl)
    assert runs.without_timings(tmp_path / "run") == runs.without_timings(tmp_path / "files")
    assert runs.contents(result.model) == runs.contents(tmp_path / "files/model") and result.best is None


def test_any_callable_is_a_reward_under_its_own_name_and_rows_need_no_answer(small, tmp_path):
    class Judge:
        def __call__(self, trace):
            return 3

        async def slowly(self, trace, context):
            return context.step

    rewards = [
        length,
        lambda trace: 1,
        lambda trace: 2,
        functools.partial(scaled, by=-1),
        Judge(),
        Judge().slowly,
        "format",
    ]
    rlkit.train(
        small | {"task.rewards.Judge.weight": 10, "task.instruction": None}, data=[{"prompt": "1"}], rewards=rewards
    )
    row = runs.rollouts(tmp_path / "run", 1)[0]
    size = len(row["response"])
    scores = {"length": size / 10, "reward": 1, "reward_3": 2, "scaled": -size, "Judge": 3, "slowly": 1, "format": 0}
    assert row["scores"] == scores and row["reward"] == pytest.approx(sum(scores.values()) + 27)


def test_names_need_not_be_ascii_and_a_function_gets_the_gold_of_any_column(small, tmp_path):
    import datasets

    rows = datasets.Dataset.from_list([{"q": "1", "correct_answer": "4"}])
    rows = rows.with_transform(lambda batch: {"prompt": batch["q"], "correct_answer": batch["correct_answer"]})
    rlkit.train(small, data={"数学": rows}, rewards={"奖励": lambda trace: int(trace.task.answer)})
    row = runs.rollouts(tmp_path / "run", 1)[0]
    assert (row["source"], row["scores"]) == ("数学", {"奖励": 4})


def test_sources_by_name_take_keys_of_their_own(small, tmp_path):
    overrides = small | {"task.train.b.rewards": "exact", "task.eval": 0.5}
    rows = [{"prompt": a + b, "answer": a} for a in "1234" for b in "1234"]
    first, _ = rlkit.train(overrides, data={"a": rows, "b": rows}, rewards=[length]).metrics
    assert {row["source"]: list(row["scores"]) for row in runs.rollouts(tmp_path / "run", 1)} == {
        "a": ["length"],
        "b": ["exact"],
    }
    assert "eval/b/score/exact" in first


def test_a_resume_needs_the_same_data_and_functions_and_says_so(small, tmp_path):
    def train(steps, data=ROWS, by=1):
        return rlkit.train(
            small | {"trainer.steps": steps}, data=data, rewards=[lambda trace: by * len(trace.response)]
        )

    train(1)
    saved = ["--config-dir", str(tmp_path / "run"), f"output_dir={tmp_path / 'run'}", "trainer.steps=2"]
    with pytest.raises(rlkit.ConfigError, match=r"task.rewards.reward: .* passed to rlkit.train .* same rewards again"):
        launch(saved)
    with pytest.raises(rlkit.ConfigError, match=r"task.train: 'data' was passed to rlkit.train .* same data again"):
        rlkit.train(saved, rewards=[lambda trace: 0])
    with pytest.raises(rlkit.ConfigError, match="the code of the reward 'reward'"):
        train(2, by=2)
    with pytest.raises(rlkit.ConfigError, match=r"task.train: the content of .* has changed"):
        train(2, data=ROWS[1:])
    assert [line["step"] for line in train(2).metrics] == [1, 2]


@pytest.mark.parametrize(
    ("overrides", "arguments", "reason"),
    [
        ({"task.train": "x.csv"}, {"data": ROWS}, "both as an override and as an argument"),
        ({"task.rewards": [length]}, {"data": ROWS}, "Pass data and reward functions as the arguments"),
        ({"trainer.stpes": 1}, {"data": ROWS}, "Did you mean 'trainer.steps'"),
        ({}, {"data": ["What is 1+1?"]}, "data, row 1: a row is a dict"),
        ({}, {"data": []}, "data has no rows"),
        ({}, {"data": [ROWS[0], {"prompt": "2"}]}, "data, row 2: there is no column 'answer'"),
        ({}, {"data": {"train": ROWS, "test": ROWS}}, "Pass one"),
        ({}, {"data": {"prompt": ["1", "2"], "answer": ["1"]}}, "columns differ in length"),
        ({}, {"data": 7}, "not a int"),
        ({}, {"data": ROWS, "rewards": [1.0]}, "each is a function or the name"),
        ({}, {"data": [{"prompt": "1", "answer": 1, "label": 2}], "rewards": [length]}, "'answer' or 'label'"),
    ],
)
def test_a_mistake_is_named(small, overrides, arguments, reason):
    with pytest.raises(rlkit.ConfigError, match=reason):
        rlkit.train(small | overrides, **arguments)


@pytest.mark.slow
def test_in_a_jupyter_kernel_one_bar_is_updated_and_a_changed_cell_is_not_resumed(small, tmp_path):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"), connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=tmp_path, env=fork_server.cold(os.environ) | {"IPYTHONDIR": str(tmp_path)})
    client = manager.client()

    def cell(code):
        outputs = []
        client.execute_interactive(code, output_hook=outputs.append, timeout=300)
        return [(each["msg_type"], each["content"]) for each in outputs]

    overrides = {key: str(value) if isinstance(value, Path) else value for key, value in small.items()}
    train = f"rlkit.train({overrides!r} | {{'trainer.steps': STEPS}}, data={ROWS!r}, rewards=[mine])"
    try:
        client.start_channels()
        client.wait_for_ready(60)
        shown = cell(f"import rlkit\nSTEPS = 3\ndef mine(trace): return len(trace.response)\nresult = {train}")
        changed = cell(f"STEPS = 4\ndef mine(trace): return -len(trace.response)\n{train}")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    kinds = [kind for kind, _ in shown]
    assert "error" not in kinds and kinds.count("display_data") == 1
    bars = [content["data"].get("text/html", "") for kind, content in shown if kind == "update_display_data"]
    assert any('max="3"' in bar for bar in bars) and bars[-1] == ""
    assert "step 3/3  reward" in "".join(content["text"] for kind, content in shown if kind == "stream")
    (error,) = [content for kind, content in changed if kind == "error"]
    assert error["ename"] == "ConfigError" and "the code of the reward 'mine'" in error["evalue"]
