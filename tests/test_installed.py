"""The wheels of rlkit and of the example package, installed away from the checkout."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support import runs

pytestmark = pytest.mark.slow


def test_the_installed_rlkit_finds_an_installed_plugins_algorithm_and_reports_on_it(job, tmp_path):
    site, options = tmp_path / "site", ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "-q"]
    sources = [runs.ROOT, runs.ROOT / "examples/package"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", site, *sources], check=True)

    def run(*command):
        env = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert run(sys.executable, "-c", "import rlkit; print(rlkit.__file__)").startswith(str(site))
    assert (site / "rlkit/py.typed").exists()
    shown = run(site / "bin/rlkit", *job, "algorithm=ranked", "trainer.steps=1")
    assert all(name in shown for name in ("unoriginal", "spread", "rank", "root_length"))
    for group in runs.groups(row for row in runs.rollouts(tmp_path / "run", 1) if row["kept"]):
        rewards = np.array([row["reward"] for row in group])
        expected = [((rewards < own).sum() - (rewards > own).sum()) / 4 for own in rewards]
        assert [row["advantage"] for row in group] == pytest.approx(expected) and any(expected)
    run(sys.executable, "-m", "rlkit.report", "run")
    assert "showBrowser" in (tmp_path / "run/report.html").read_text()
