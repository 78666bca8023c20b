import shutil
from dataclasses import replace

import pytest
import torch

import rlkit
from rlkit.run import entry
from tests.support import runs
from tests.support.models import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def peaking(job, digits):
    def overrides(step):
        scores = [f"task.rewards={{checksum:{{}},peaks_at:{{step:{step}}}}}", "task.correct=peaks_at"]
        keeping = ["trainer.keep_checkpoints=1", "trainer.eval_every=1", "algorithm.filters=[]"]
        return [*job, f"task.eval={digits}", *scores, *keeping]

    return overrides


def same_weights(one, other):
    return all(map(torch.equal, tiny.load(one).parameters(), tiny.load(other).parameters()))


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.mark.parametrize("lora", [0, 2])
def test_the_best_is_kept_and_exported_beside_the_last(peaking, tmp_path, capsys, lora):
    job = [*peaking(2), f"model.lora.rank={lora}"]
    short = rlkit.train([*job, f"output_dir={tmp_path / 'short'}"])
    result = rlkit.train([*job, "trainer.keep_best=eval/accuracy", "trainer.steps=4"])
    assert (result.model, result.best, short.best) == (tmp_path / "run/model", tmp_path / "run/best", None)
    assert same_weights(result.best, short.model) and not same_weights(result.best, result.model)
    assert saved(tmp_path / "run") == ["step_2", "step_4"] and "best (step 2)" in capsys.readouterr().out


def test_an_extension_replaces_the_best_and_a_finished_run_gets_one_that_is_missing(peaking):
    job = [*peaking(3), "trainer.keep_best=eval/accuracy"]
    rlkit.train(job)
    result = rlkit.train([*job, "trainer.steps=3"])
    assert same_weights(result.best, result.model)
    shutil.rmtree(result.best)
    assert same_weights(rlkit.train([*job, "trainer.steps=3"]).best, result.model)


def test_the_starting_model_is_the_best_if_no_step_reaches_it(peaking, toy):
    assert same_weights(rlkit.train([*peaking(0), "trainer.keep_best=eval/accuracy"]).best, toy)


def test_a_resume_without_the_key_leaves_the_best_checkpoint(peaking, tmp_path):
    rlkit.train([*peaking(1), "trainer.keep_best=eval/accuracy"])
    for steps in (3, 4):
        assert rlkit.train([*peaking(1), f"trainer.steps={steps}"]).best is None
    assert saved(tmp_path / "run") == ["step_1", "step_4"] and (tmp_path / "run/best/config.json").exists()


@pytest.mark.parametrize("theirs", ["best in a new folder", "best", "model"])
def test_someone_elses_model_is_not_replaced(peaking, toy, tmp_path, theirs):
    folder = tmp_path / "run"
    if theirs == "best":
        shutil.copytree(rlkit.train(peaking(1)).model, folder / "best")
    elif theirs == "model":
        shutil.rmtree(rlkit.train(peaking(1)).model)
        shutil.copytree(toy, folder / "model")
    else:
        shutil.copytree(toy, folder / "best")
    before = runs.contents(folder)
    with pytest.raises(rlkit.ConfigError, match=r"already holds best|was not written by this run"):
        rlkit.train([*peaking(1), "trainer.keep_best=eval/accuracy", "trainer.steps=3"])
    assert runs.contents(folder) == before


@pytest.mark.parametrize(
    ("override", "meant"),
    [
        ("trainer.keep_best=eval/acuracy", "eval/accuracy"),
        ("trainer.keep_best=accuracy", "eval/accuracy"),
        ("trainer.keep_best=eval/score/chekcsum", "eval/score/checksum"),
        ("trainer.keep_best=eval/pass@3", "eval/pass@2"),
        ("trainer.keep_best=eval/rss_mb", "eval/rss_mib"),
        ("log.final_metric=eval/reward/men", "eval/reward/mean"),
    ],
)
def test_a_misspelt_metric_is_refused_in_the_dry_run(job, digits, override, meant):
    with pytest.raises(rlkit.ConfigError, match=f"Did you mean '{meant}'"):
        rlkit.train([*job, f"task.eval={digits}", "eval.samples=2", override, "dry_run=true"])


@pytest.mark.parametrize("episodes", [[], ["task.environment=interview"]])
def test_every_metric_that_an_evaluation_gives_is_accepted(job, digits, tmp_path, monkeypatch, episodes):
    plugin = tmp_path / "mine.py"
    plugin.write_text(
        "def mine(trace, context):\n    context.log(f'size/{trace.task.answer}', 1)\n    return 1\n"
        "def compute_score(solution_str):\n    return {'score': 1, 'extra': 2}\n"
    )
    data = runs.write_lines(tmp_path / "other.jsonl", [{"prompt": "1", "answer": "1", "data_source": "a/b"}])
    job += [f"task.eval=[{digits},{data}]", "eval.samples=3", "trainer.steps=0", "task.on_reward_error=count"]
    job += [f"task.rewards=[math,{plugin}:mine,{plugin}]", *episodes]
    planned, check = [], entry._check_metrics
    monkeypatch.setattr(entry, "_check_metrics", lambda *arguments: planned.extend(arguments))
    (line,) = rlkit.train(job).metrics
    plan, code = planned
    assert len(line) > 50
    for name in line.keys() - {"step"}:
        trainer = plan.settings.trainer.model_copy(update={"keep_best": name})
        check(replace(plan, settings=plan.settings.model_copy(update={"trainer": trainer})), code)
