import itertools
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import rlkit
from rlkit.launch.entry import launch
from tests.support import runs
from tests.support.runs import without_timings

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mistake", ["algorithm=dapoo", "trainer.step=1", "algorithm.loss=pppo", "a b"])
def test_a_mistake_exits_with_status_2_and_one_message(tmp_path, mistake):
    done = runs.cli(mistake, cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr.startswith("error: ") and len(done.stderr.splitlines()) == 1


def test_help_lists_the_groups(tmp_path):
    assert "algorithm: cispo, dapo, " in runs.cli("--help", cwd=tmp_path).stdout


def test_a_sweep_gives_independent_runs_that_equal_those_made_alone(job, tmp_path):
    fast = [*job, "trainer.lr=0.03", "algorithm.filters={}"]
    assert launch(["-m", *fast, "algorithm.clip_high=0.01,0.28"]) == 0
    assert launch([*fast, "algorithm.clip_high=0.28", f"output_dir={tmp_path / 'alone'}"]) == 0
    first, second = tmp_path / "run/0", tmp_path / "run/1"
    configs = [yaml.safe_load((folder / "config.yaml").read_text())["algorithm"] for folder in (first, second)]
    assert [(config["clip_high"], config["filters"]) for config in configs] == [(0.01, {}), (0.28, {})]
    assert without_timings(first) != without_timings(second) == without_timings(tmp_path / "alone")


def saved(folder, section, key):
    configs = [yaml.safe_load(path.read_text()) for path in sorted(folder.glob("*/config.yaml"))]
    return [(config[section] if section else config)[key] for config in configs]


@pytest.mark.parametrize(
    ("key", "first", "second"),
    [("model.dtype", "fp32", "bf16"), ("trainer.steps", "1", "2"), ("algorithm", "grpo", "rloo")],
)
def test_a_job_keeps_its_folder_and_its_result_in_any_order(job, tmp_path, capsys, key, first, second):
    def table(*values):
        assert launch(["-m", *job, "log.final_metric=grad_norm", f"{key}={','.join(values)}"]) == 0
        return sorted(re.findall(r"^  (\d) +(\w+) +grad_norm (.*)", capsys.readouterr().out, re.MULTILINE))

    rows, before = table(first, second), runs.contents(tmp_path / "run")
    assert [row[:2] for row in rows] == [("0", first), ("1", second)] and rows[0][2] != rows[1][2]
    assert table(second, first) == rows
    assert runs.differences(runs.contents(tmp_path / "run"), before) == ["multirun.yaml"]


def test_a_grid_grows_by_values_and_by_keys(job, tmp_path, capsys):
    job = ["-m", *job, "trainer.steps=1"]
    assert launch([*job, "seed=1"]) == 0
    assert launch([*job, "seed=0,1", "algorithm.clip_high=0.3,0.28"]) == 0
    assert capsys.readouterr().out.count("This run is finished") == 1
    found = zip(saved(tmp_path / "run", "", "seed"), saved(tmp_path / "run", "algorithm", "clip_high"), strict=True)
    assert list(found) == [(1, 0.28), (0, 0.3), (0, 0.28), (1, 0.3)]


def test_a_sweep_of_runs_that_were_stored_without_todays_keys_resumes_in_any_order(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(runs.ROOT / "tests/records/checkpoint/stored/format_1", tmp_path / "copy"))
    for number, dtype in enumerate(["bf16", "fp32"]):
        config = shutil.copytree("run", Path(f"sweep/{number}")) / "config.yaml"
        config.write_text(config.read_text().replace("dtype: auto", f"dtype: {dtype}"))
    assert launch(["--config-dir", "run", "-m", "output_dir=sweep", "model.dtype=fp32,bf16", "trainer.steps=3"]) == 0
    assert saved(Path("sweep"), "model", "dtype") == ["bf16", "fp32"]
    assert all(Path(f"sweep/{number}/config.until_step_2.yaml").exists() for number in (0, 1))


@pytest.mark.parametrize("theirs", ["multirun.yaml", "optimization_results.yaml"])
def test_a_sweep_does_not_overwrite_someone_elses_file(job, tmp_path, theirs):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / theirs).write_text("mine")
    with pytest.raises(rlkit.ConfigError, match="not the folder of an rlkit sweep"):
        launch(["-m", *job, "seed=0,1"])
    assert runs.contents(tmp_path / "run") == {theirs: b"mine"}


def test_a_sweep_extends_the_jobs_that_it_names(job, tmp_path):
    assert launch(["-m", *job, "seed=0,1"]) == 0
    assert launch(["-m", *job, "seed=2,1", "trainer.steps=3"]) == 0
    assert saved(tmp_path / "run", "", "seed") == [0, 1, 2]
    assert [len(without_timings(tmp_path / "run" / number)) for number in "012"] == [2, 3, 3]
    with pytest.raises(rlkit.ConfigError, match="holds a single run"):
        launch(["-m", *job, f"output_dir={tmp_path / 'run/0'}"])


def test_an_empty_folder_that_the_user_made_is_kept(job, tmp_path):
    (tmp_path / "run").mkdir()
    assert launch([*job, "dry_run=true"]) == 0 and (tmp_path / "run").is_dir()


def test_a_sweep_over_a_slot_replaces_it_in_each_job(job, tmp_path):
    arguments = [argument for argument in job if not argument.startswith("output_dir")]
    assert launch([*arguments, "-m", f"hydra.sweep.dir={tmp_path / 'é x'}", "algorithm.shapers={},soft_overlong"]) == 0
    saved = [yaml.safe_load((tmp_path / f"é x/{number}/config.yaml").read_text()) for number in (0, 1)]
    assert [config["algorithm"]["shapers"] for config in saved] == [{}, {"soft_overlong": {}}]


@pytest.mark.parametrize("sweep", ["algorithm=dapoo,grpo", "algorithm.clip_low=7,0.2"])
def test_a_mistake_in_one_job_does_not_stop_the_others(job, tmp_path, capsys, sweep):
    assert launch(["-m", *job, sweep]) == 2
    assert (tmp_path / "run/1/model").is_dir() and not (tmp_path / "run/0").exists()
    assert "1 of 2 jobs failed: 0" in capsys.readouterr().err


@pytest.mark.parametrize("how", [["--config-dir"], ["--config-name", "config", "--config-path"]])
def test_a_saved_config_runs_again_to_the_same_result(job, tmp_path, monkeypatch, how):
    changes = ["algorithm.shapers=[]", "algorithm.kl.coef={linear:[[0,0.1],[1,0]]}", "seed=3"]
    assert launch([*job, *changes, r"model.chat_template_kwargs.opening='\${a}'"]) == 0
    monkeypatch.chdir(tmp_path)
    assert launch([*how, "run"]) == 0
    (again,) = tmp_path.glob("outputs/*/*")
    assert without_timings(again) == without_timings(tmp_path / "run")
    assert (again / "config.yaml").read_text() == (tmp_path / "run/config.yaml").read_text()


def test_piped_output_is_plain_lines_with_no_library_noise(job, digits, tmp_path):
    done = runs.cli(*job, f"task.eval={digits}", cwd=tmp_path, cold=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "\x1b" not in done.stdout and "\r" not in done.stdout
    ours = re.compile(
        r"Plan|warning: task.eval|  \w|eval at step \d|step \d/2  reward .* length .* tokens/s .* left|2 steps in|$"
    )
    assert [line for line in done.stdout.splitlines() if not ours.match(line)] == []
    assert re.search(r"accuracy +[\d.]+% before, [\d.]+% after", done.stdout)


def test_a_terminal_gets_a_live_display(job, tmp_path):
    ours, theirs = pty.openpty()
    command, env = [sys.executable, "-m", "rlkit", *job], {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=tmp_path, env=env) as process:
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # how Linux ends a terminal's output
            os.close(ours)
    assert process.returncode == 0
    assert b"\x1b[2K" in shown and b"checking" in shown and b"step 2/2" in shown


@pytest.mark.parametrize("dry_run", [True, False])
def test_with_the_hub_out_of_reach_a_dry_run_shows_its_plan_and_a_real_run_says_why_not(tmp_path, dry_run):
    closed_port = {**os.environ, "HF_ENDPOINT": "http://127.0.0.1:9", "HF_HOME": str(tmp_path)}
    done = runs.cli("algorithm=dapo", "model=qwen3_4b", f"dry_run={dry_run}", cwd=tmp_path, env=closed_port)
    if dry_run:
        assert done.returncode == 0
        assert "128 prompts x 16 samples" in done.stdout and "Could not check the model's size" in done.stdout
    else:
        assert done.returncode == 2
        assert done.stderr.startswith("error: model.path: cannot fetch Qwen/Qwen3-4B: the hub is out of reach")


def test_a_sweep_ends_with_its_table_and_a_second_launch_runs_only_what_is_missing(job, tmp_path, capsys):
    command = ["-m", *job, "algorithm=grpo,rloo", "seed=0,1", "log.final_metric=grad_norm"]
    (tmp_path / "run/1/model").mkdir(parents=True)  # which job 1 will not overwrite
    assert launch(command) == 2
    shown = capsys.readouterr().out
    assert re.search(r"job +algorithm +seed +result\n.*\n +1 +grpo +1 +failed\n", shown)
    assert re.search(r"grpo +1 of 2 ", shown)
    (tmp_path / "run/1/model").rmdir()
    assert launch(command) == 0
    shown, finals = capsys.readouterr().out, [without_timings(tmp_path / f"run/{n}")[-1]["grad_norm"] for n in range(4)]
    assert shown.count("This run is finished") == 3
    assert re.findall(r"grad_norm ([\d.]+)", shown) == [f"{final:.4g}" for final in finals]
    assert re.search(rf"rloo +2 +{sum(finals[2:]) / 2:.4g} ", shown)


def test_optuna_finds_the_best_of_the_jobs_final_metrics(job, tmp_path):
    search = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=3",
        "hydra.sweeper.n_jobs=1",
        "hydra.sweeper.direction=maximize",
    ]
    swept = "trainer.lr=tag(log,interval(1e-4,1e-1))"
    job.remove("trainer.lr=1e-3")
    assert launch(["-m", *job, *search, "hydra.sweeper.sampler.seed=0", swept, "log.final_metric=lr"]) == 0
    rates = [without_timings(tmp_path / f"run/{number}")[-1]["lr"] for number in range(3)]
    best = yaml.safe_load((tmp_path / "run/optimization_results.yaml").read_text())
    assert len(set(rates)) == 3 and best["best_value"] == best["best_params"]["trainer.lr"] == max(rates)


def test_the_ladder_adds_one_change_at_each_rung(job, tmp_path):
    assert launch(["--config-name", "dapo_ladder", *job, "trainer.steps=1", "seed=0"]) == 0
    rungs = [yaml.safe_load((tmp_path / f"run/{number}/config.yaml").read_text())["algorithm"] for number in range(6)]
    changes = [[key for key in after if after[key] != before[key]] for before, after in itertools.pairwise(rungs)]
    assert changes == [["weighters"], ["clip_high"], ["shapers"], ["aggregator"], ["filters"]]


@pytest.mark.parametrize(
    ("typed", "offered"), [("algorithm=gr", "algorithm=grpo"), ("trainer.mini", "trainer.minibatches=")]
)
def test_tab_completion_offers_choices_and_keys(monkeypatch, capsys, typed, offered):
    monkeypatch.setenv("COMP_LINE", f"rlkit {typed}")
    assert launch(["-sc", "query=bash"]) == 0
    assert capsys.readouterr().out.split() == [offered]


def test_a_search_goes_on_after_jobs_that_fail_or_exit(job, tmp_path, capsys):
    (tmp_path / "quits.py").write_text("import sys\ndef quits(trace):\n    sys.exit(3)\n")
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1", "seed=range(0,9)"]
    assert launch(["-m", *job, *search, f"task.rewards={tmp_path / 'quits.py'}:quits"]) == 1
    assert "2 of 2 jobs failed" in capsys.readouterr().err
