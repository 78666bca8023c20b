import json
import subprocess
import sys

import pytest
import torch

from tests.support import runs
from tests.support.startup import fork_server
from tools.gpu_check import MARK
from tools.gpu_check.__main__ import OFFLINE, PYTEST, read_figures, read_tests, run_part


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU this is the whole benchmark")
def test_on_a_cpu_every_part_runs_at_a_tiny_size(tmp_path, monkeypatch):
    for name, value in {**OFFLINE, fork_server.ADDRESS: "[null, null]"}.items():
        monkeypatch.setenv(name, value)
    fork_server.start()
    arguments = f"ARGS=--out {tmp_path / 'out.json'} --patience 4"
    command = ["make", "gpu-check", f"VENV={tmp_path / 'none'}", f"PYTHON={sys.executable}", arguments]
    done = subprocess.run(command, cwd=runs.ROOT, capture_output=True, text=True)
    report = json.loads((tmp_path / "out.json").read_text())
    assert done.returncode == 0, report
    assert set(report["tests"]["results"]["counts"]) == {"SKIPPED"}
    tail = report["rlkit"]["results"]["long_tail"]
    assert (
        tail["logprob_gap"] < 1e-4
        and tail["grad_norm"] > 0
        and tail["sampled_tokens"] < 16 * tail["longest_reply"] / 1.5
    )
    assert {name: len(own) for name, own in report["speed_ups"].items()} == {
        "short": 3,
        "long_prompt": 3,
        "long_tail": 2,
    }


@pytest.mark.parametrize(("ending", "status"), [("1 / 0", "failed"), ("import time; time.sleep(600)", "out of time")])
def test_a_part_that_fails_or_hangs_keeps_what_it_had_measured(ending, status):
    report = run_part(["-c", f"""print('{MARK}{{"first": {{"rate": 2}}}}'); {ending}"""], 3, read_figures)
    assert (report["status"], report["results"]) == (status, {"first": {"rate": 2}}) and MARK in report["log"]


def test_failed_tests_are_named():
    found = read_tests(
        "tests/a.py::test_x[a b] PASSED [ 50%]\ntests/a.py::test_y FAILED [100%]\nFAILED tests/a.py::test_y"
    )
    assert found == {"counts": {"PASSED": 1, "FAILED": 1}, "failures": ["tests/a.py::test_y"]}


def test_it_collects_every_file_that_has_a_gpu_test():
    files = [path for path in runs.ROOT.glob("tests/**/test_*.py") if "pytest.mark." + "gpu" in path.read_text()]
    assert files and all(any(path.is_relative_to(runs.ROOT / own) for own in PYTEST[-2:]) for path in files)
