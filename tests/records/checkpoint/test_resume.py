import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import rlkit
from tests.support import runs
from tests.support.models import tiny

pytestmark = pytest.mark.slow


def steps_saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.mark.parametrize(("rows", "at_an_epochs_end"), [("1234", False), ("123", True)])
def test_six_steps_equal_three_and_three_in_a_new_process(job, tmp_path, rows, at_an_epochs_end):
    data = runs.write_lines(tmp_path / "data.jsonl", [{"prompt": digit, "answer": digit} for digit in rows])
    job = [*job, *runs.STATEFUL, f"task.train={data}", "trainer.save_every=3", "trainer.lr=0.01"]
    whole = rlkit.train([*job, "trainer.steps=6", f"output_dir={tmp_path / 'whole'}"]).metrics
    assert (sum(line["rollout/groups_sampled"] for line in whole[:3]) % len(rows) == 0) == at_an_epochs_end
    assert sum(line["rollout/refills"] for line in whole) > 1 and whole[3]["kl/mean"] > 0.01

    rlkit.train([*job, "trainer.steps=3"])
    done = runs.cli(*job, "trainer.steps=6", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "") and "Resuming from the checkpoint of step 3" in done.stdout
    assert runs.differences(runs.outcome(tmp_path / "run"), runs.outcome(tmp_path / "whole")) == []
    assert "steps: 3\n" in (tmp_path / "run/config.until_step_3.yaml").read_text()


def test_runs_killed_at_random_end_as_an_undisturbed_one():
    command = [sys.executable, runs.ROOT / "tools/chaos.py", "--kills", "4", "--seed", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "4 of 4 identical" in done.stdout, done.stdout + done.stderr


def test_an_extension_holds_every_schedule_and_says_so(job, capsys):
    job = [*job, "trainer.lr_schedule=linear", "algorithm.kl.coef={linear:[[0,0.2],[1,0.1]]}"]
    rlkit.train(job)
    metrics = rlkit.train([*job, "trainer.steps=4"]).metrics
    assert [line["lr"] for line in metrics] == pytest.approx([1e-3, 5e-4, 5e-4, 5e-4])
    assert [line["kl/coef"] for line in metrics] == pytest.approx([0.2, 0.15, 0.1, 0.1])
    assert "the learning rate stays at 0.0005" in capsys.readouterr().out


@pytest.mark.parametrize("steps", [0, 2])
def test_a_finished_run_is_left_as_it_is(job, digits, tmp_path, capsys, steps):
    job = [*job, f"task.eval={digits}", f"trainer.steps={steps}"]
    first, before = rlkit.train(job), runs.contents(tmp_path / "run")
    assert rlkit.train(job) == first and runs.contents(tmp_path / "run") == before
    assert "This run is finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("algorithm.clip_high=0.3", "algorithm.clip_high: was 0.28, is now 0.3"),
        ("algorithm=grpo", "algorithm.aggregator: was .*token_mean.*, is now .*sequence_mean"),
        ("seed=1", "seed: was 0, is now 1"),
        ("trainer.lr=0.5", "trainer.lr: was 0.001, is now 0.5"),
        ("trainer.steps=1", "trainer.steps is 1, but the run in .* is at step 2"),
    ],
)
def test_another_experiment_is_refused_with_the_difference(job, tmp_path, change, shown):
    rlkit.train(job)
    before = runs.contents(tmp_path / "run")
    with pytest.raises(rlkit.ConfigError, match=shown):
        rlkit.train([*job, "trainer.steps=3", change])
    assert runs.contents(tmp_path / "run") == before


def test_files_may_move_but_not_change(job, toy, digits, tmp_path):
    rlkit.train(job)
    model, data = shutil.copytree(toy, tmp_path / "moved"), shutil.copy(digits, tmp_path / "moved.jsonl")
    job = [*job, f"model.path={model}", f"task.train={data}", "trainer.micro_batch_tokens=30"]
    assert len(rlkit.train([*job, "trainer.steps=3"]).metrics) == 3

    data.write_text(data.read_text().replace('"row": 3', '"row": 4'))
    tiny.make_model(model, tokenizer=tiny.make_tokenizer(list("abu:1234")), seed=1)
    with pytest.raises(rlkit.ConfigError, match=r"(?s)model.path: the content .* has changed.*task.train: the content"):
        rlkit.train([*job, "trainer.steps=4"])


def test_a_change_that_is_asked_for_goes_on_with_new_data_from_its_start(job, tmp_path, capsys):
    data = runs.write_lines(
        tmp_path / "other.jsonl", [{"prompt": f"{a}{b}", "answer": a} for a in "12" for b in "1234"]
    )
    job = [*job, "algorithm.filters=[]"]
    rlkit.train(job)
    changed = [*job, f"task.train={data}", "trainer.lr=0.002"]
    metrics = rlkit.train([*changed, "trainer.steps=3", "resume.allow_changes=true"]).metrics
    assert [line["lr"] for line in metrics] == [1e-3, 1e-3, 2e-3]
    assert "trainer.lr: was 0.001, is now 0.002" in capsys.readouterr().out
    rlkit.train([*changed, f"output_dir={tmp_path / 'fresh'}"])
    prompts = [[r["prompt"] for r in runs.rollouts(tmp_path / name, step)] for name, step in (("run", 3), ("fresh", 1))]
    assert prompts[0] == prompts[1]
    assert "allow_changes: false" in (tmp_path / "run/config.yaml").read_text()
    assert len(rlkit.train([*changed, "trainer.steps=4"]).metrics) == 4


def test_accuracies_on_other_questions_are_not_shown_as_before_and_after(job, digits, capsys):
    rlkit.train([*job, f"task.eval={digits}"])
    assert "% before" in capsys.readouterr().out
    rlkit.train([*job, f"task.eval={digits}", "eval.max_prompts=2", "trainer.steps=3"])
    assert "% before" not in capsys.readouterr().out


def test_a_finished_run_does_not_show_its_figures_for_other_settings(job, digits, llama):
    job = [*job, f"task.eval={digits}", "resume.allow_changes=true"]
    rlkit.train([*job, "trainer.steps=0"])
    with pytest.raises(rlkit.ConfigError, match=r"finished run with different settings:\n  model.path"):
        rlkit.train([*job, "trainer.steps=0", f"model.path={llama}"])
    rlkit.train(job)
    with pytest.raises(rlkit.ConfigError, match=r"eval.max_prompts: was null, is now 2\n.*trainer.steps=0"):
        rlkit.train([*job, "eval.max_prompts=2"])


def test_the_best_is_chosen_among_evaluations_that_compare(job, digits, tmp_path):
    job = [*job, f"task.eval={digits}", "task.rewards={checksum:{},peaks_at:{step:2}}", "task.correct=peaks_at"]
    rlkit.train(job)
    job += ["trainer.keep_best=eval/accuracy", "trainer.keep_checkpoints=1", "trainer.eval_every=1", "trainer.steps=4"]
    with pytest.raises(rlkit.ConfigError, match=r"eval\.max_prompts"):
        rlkit.train([*job, "eval.max_prompts=2"])
    rlkit.train([*job, "eval.max_prompts=2", "resume.allow_changes=true"])
    assert steps_saved(tmp_path / "run") == ["step_3", "step_4"]


def test_an_edited_model_config_is_another_model(job, toy, tmp_path):
    config = shutil.copytree(toy, tmp_path / "copy") / "config.json"
    rlkit.train(job)
    config.write_text(config.read_text().replace("silu", "relu"))
    with pytest.raises(rlkit.ConfigError, match=r"model\.path: the content"):
        rlkit.train([*job, f"model.path={config.parent}", "trainer.steps=3"])


@pytest.mark.parametrize(
    ("fault", "message", "saved"),
    [
        ("loss = loss * (1 / (self.calls != 5))", "ZeroDivisionError", ["step_1", "step_2"]),
        ("loss = loss * (1 / (self.calls != 6))", "ZeroDivisionError", ["step_1", "step_2"]),
        ("self.calls == 5 and ratio.mul_(2)", "The backward pass raised", ["step_1", "step_2"]),
        (
            "loss = loss * (1 if self.calls < 5 else float('nan'))",
            "not finite",
            ["step_1", "step_2", "step_3", "step_4"],
        ),
    ],
)
def test_a_run_goes_on_once_its_loss_is_mended(job, tmp_path, fault, message, saved):
    def train(fault, *overrides):
        (plugin := tmp_path / "mine.py").write_text(FAULTY.format(fault))
        keys = ["algorithm.loss=mine", "algorithm.filters=[]", "trainer.steps=5", "trainer.save_every=1"]
        return rlkit.train([*job, f"plugins=[{runs.PLUGINS},{plugin}]", *keys, *overrides]).metrics

    with pytest.raises(rlkit.RunError, match=message):
        train(fault)
    assert steps_saved(tmp_path / "run") == saved
    with pytest.raises(rlkit.ConfigError, match="the code of the loss 'mine'"):
        train("")
    assert train("", "resume.allow_changes=true")[-1]["updates"] == 2
    if message != "not finite":
        train("", f"output_dir={tmp_path / 'whole'}")
        assert runs.differences(runs.outcome(tmp_path / "run"), runs.outcome(tmp_path / "whole")) == []


FAULTY = """
import rlkit

@rlkit.loss("mine")
class Mine:
    calls = 0
    def __call__(self, tokens):
        self.calls += 1
        loss = -(ratio := tokens.ratio) * tokens.advantages / self.calls
        {}
        return loss
    def state_dict(self): return self.calls
    def load_state_dict(self, state): self.calls = state
"""


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("optimizer-*", flip_a_bit),
        ("model-*", lambda path: path.write_bytes(path.read_bytes()[:1000])),
        ("state.json", lambda path: path.unlink()),
        ("loss.json", lambda path: path.unlink() or path.symlink_to("nowhere")),
        ("manifest.json", lambda path: path.write_text("{")),
    ],
)
def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_is_used(
    job, digits, tmp_path, capsys, pattern, harm
):
    job, folder = [*job, *runs.STATEFUL, f"task.eval={digits}", "trainer.save_every=1"], tmp_path / "run"
    rlkit.train(job)
    expected = runs.outcome(folder)
    harm(victim := next((folder / "checkpoints/step_2").glob(pattern)))
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "torn')
    rlkit.train(job)
    shown = capsys.readouterr().out
    assert "step_2 is damaged" in shown and victim.name in shown and "checkpoint of step 1 is used" in shown
    shutil.rmtree(folder / "checkpoints/step_2.damaged")
    assert runs.differences(runs.outcome(folder), expected) == []


@pytest.mark.parametrize("harm", [lambda path: flip_a_bit(path / "step_2/state.json"), shutil.rmtree])
def test_a_run_with_no_whole_checkpoint_is_not_started_over(job, tmp_path, harm):
    rlkit.train(job)
    harm(tmp_path / "run/checkpoints")
    before = runs.contents(tmp_path / "run")
    with pytest.raises(rlkit.ConfigError, match="no whole checkpoint"):
        rlkit.train([*job, "trainer.steps=3"])
    assert runs.contents(tmp_path / "run") == before


@pytest.mark.parametrize(
    ("file", "key"), [("run.json", "rlkit_format"), ("checkpoints/step_2/manifest.json", "format")]
)
def test_a_later_format_is_refused_and_not_taken_for_damage(job, tmp_path, file, key):
    rlkit.train(job)
    path = tmp_path / "run" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: 99}))
    with pytest.raises(rlkit.ConfigError, match=r"format 99.*Upgrade"):
        rlkit.train([*job, "trainer.steps=3"])


@pytest.mark.parametrize(
    "theirs", ["checkpoints/step_1/weights.pt", "model/a", "metrics.jsonl", "config.yaml", "run.json"]
)
def test_a_folder_with_someone_elses_output_is_refused(job, tmp_path, theirs):
    (tmp_path / "run" / theirs).parent.mkdir(parents=True)
    (tmp_path / "run" / theirs).write_text("{}")
    with pytest.raises(rlkit.ConfigError, match="not the folder of an rlkit run"):
        rlkit.train(job)
    assert runs.contents(tmp_path / "run") == {theirs: b"{}"}


def test_files_that_someone_adds_to_a_run_survive_it(job, tmp_path):
    job, folder = [*job, "trainer.keep_checkpoints=1", "trainer.save_every=1"], tmp_path / "run"
    rlkit.train(job)
    theirs = ["notes", "rollouts/step_9.txt", "model/README.md", "checkpoints/step_2/notes", "checkpoints/step_x"]
    for name in theirs:
        (folder / name).write_text("mine")
    rlkit.train([*job, "trainer.steps=4"])
    assert all((folder / name).read_text() == "mine" for name in theirs)
    assert steps_saved(folder) == ["step_2", "step_4", "step_x"]


def test_a_second_process_is_refused_and_a_dead_ones_lock_is_not_in_the_way(job, tmp_path):
    script = "import pathlib, sys; from rlkit.records.lock import locked\n"
    script += "with locked(pathlib.Path(sys.argv[1]), print): print(flush=True); input()"
    command = [sys.executable, "-c", script, tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=runs.ROOT) as holder:
        holder.stdout.readline()
        with pytest.raises(rlkit.ConfigError, match=f"in use by process {holder.pid}"):
            rlkit.train(job)
        holder.kill()
    assert (tmp_path / "run/.rlkit.lock").exists()
    assert len(rlkit.train(job).metrics) == 2


def test_a_failing_reward_saves_the_step_before_and_the_run_goes_on_from_there(job, tmp_path):
    job = [*job, "task.rewards={fails_at:{step:3}}", "trainer.steps=4"]
    with pytest.raises(rlkit.RunError, match="ZeroDivisionError"):
        rlkit.train(job)
    assert steps_saved(tmp_path / "run") == ["step_2"]
    assert [line["step"] for line in rlkit.train([*job, "task.on_reward_error=count"]).metrics] == [1, 2, 3, 4]


def test_a_halted_run_stays_halted_until_its_limit_is_raised(job):
    job = [*job, "task.rewards=constant", "trainer.steps=100"]
    for limit in (2, 2, 3):
        with pytest.raises(rlkit.RunError, match=f"for {limit} steps in a row"):
            rlkit.train([*job, f"trainer.max_idle_steps={limit}"])


def test_memory_stays_flat_over_1000_steps(job, digits, tmp_path):
    sizes = ["trainer.steps=1000", "rollout.max_response_tokens=4", "trainer.eval_every=50", f"task.eval={digits}"]
    parts = ["algorithm.shapers=resident_memory", "trainer.lr=1e-5", "algorithm.filters=[]"]
    assert runs.cli(*job, *sizes, *parts, cwd=tmp_path).returncode == 0
    resident = [line["rss_mib"] for line in runs.lines(tmp_path / "run/metrics.jsonl")[1:]]
    # The heap grows in rare jumps of a few MiB, and a leak in every window. The kept metrics are 5 KiB a step.
    # It also dips for a few steps now and then, so each window is taken by its median.
    windows = np.median(np.reshape(resident[100:], (-1, 50)), axis=1)
    assert len(resident) == 1000 and np.median(np.diff(windows)) < 0.5
    assert resident[-1] < 1.05 * resident[100]


@pytest.mark.parametrize(("keep", "left"), [(0, "12345"), (3, "345")])
def test_a_resume_keeps_as_many_checkpoints_as_the_run_did_until_it_is_told_otherwise(job, tmp_path, keep, left):
    job = [*job, "trainer.save_every=1"]
    rlkit.train([*job, "trainer.steps=3", f"trainer.keep_checkpoints={keep}"])
    for steps in (4, 5):
        rlkit.train([*job, f"trainer.steps={steps}"])
    assert steps_saved(tmp_path / "run") == [f"step_{step}" for step in left]
    rlkit.train([*job, "trainer.steps=6", "trainer.keep_checkpoints=2"])
    assert steps_saved(tmp_path / "run") == ["step_5", "step_6"]
