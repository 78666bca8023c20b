import json
import re

import pytest

import rlkit
from rlkit.core.ratings import Ratings
from rlkit.core.trace import EvalResult, Evaluation
from rlkit.records.metrics import evaluation_metrics
from rlkit.report import main as report
from tests.support import build, runs


def rated(job, digits, tmp_path, expression):
    (tmp_path / "stars.py").write_text(f"def stars(trace, context):\n    return {expression}\n")
    return [*job, f"task.rewards={tmp_path / 'stars.py'}:stars", f"task.eval={digits}"]


@pytest.mark.slow
def test_a_reward_from_1_to_5_has_a_mean_score_and_no_accuracy(job, digits, tmp_path, capsys):
    result = rlkit.train(
        [
            *rated(job, digits, tmp_path, "int(trace.task.answer) + (context.step > 0)"),
            "eval.samples=2",
            "eval.temperature=1",
        ]
    )
    shown = capsys.readouterr().out
    assert (result.metric, result.final) == ("eval/rating/stars", 3.5)
    assert re.search(r"mean score \(stars\) +2.50 before, 3.50 after", shown) and re.search(
        r"step 1/2 .* stars \d", shown
    )
    assert not re.search(r"accuracy|correct|pass@|majority@", shown.replace(str(tmp_path), "") + str(result.metrics))
    report([str(result.output_dir)])
    data = (result.output_dir / "report.html").read_text().partition('type="application/json">')[2]
    (setting,) = json.loads(data.partition("</script>")[0])["settings"]
    assert (setting["metric"], setting["finals"]) == ("eval/rating/stars", [3.5])


@pytest.mark.slow
def test_the_lowest_rating_is_no_right_answer_before_or_after_another_is_seen(job, digits, tmp_path):
    job = [*rated(job, digits, tmp_path, "3 if context.step == 1 else 1"), "trainer.max_idle_steps=3"]
    rlkit.train([*job, "trainer.steps=1"])
    with pytest.raises(rlkit.RunError, match="never differ in reward"):
        rlkit.train([*job, "trainer.steps=9"])
    lines = runs.lines(tmp_path / "run/metrics.jsonl")
    assert "accuracy" not in str(lines) and lines[0]["eval/rating/stars"] == 1
    assert [line["rating/stars"] for line in lines[1:]] == [3, 1, 1]


def test_beside_a_rating_the_accuracy_is_that_of_the_other_rewards_rows():
    traces = [build.trace(score) for score in (1, -1, 0.5, 1, 4)]
    for index, trace in enumerate(traces):
        trace.scores = dict.fromkeys(["math", "judge"]) | {"judge" if index > 2 else "math": trace.correctness}
    (ratings := Ratings()).observe(traces)
    metrics = evaluation_metrics(
        Evaluation([EvalResult("set", [[trace] for trace in traces], dict.fromkeys(traces), {})], []), ratings
    )
    assert (metrics["eval/accuracy"], metrics["eval/prompts"], metrics["eval/rating/judge"]) == (0.5, 3, 2.5)
