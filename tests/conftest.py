import os
import runpy
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.startup import fork_server  # noqa: E402

STARTUP = Path(__file__).parent / "support/startup"


def pytest_configure(config):
    """The process that only hands tests out to workers does not import PyTorch."""
    if config.getoption("numprocesses", None):
        return
    if "PYTEST_XDIST_WORKER" in os.environ:  # threads that wait by spinning would starve the other workers
        os.environ["OMP_NUM_THREADS"] = "1"
    sys.path.append(str(STARTUP))  # Ray's workers get this path, and other processes the variable
    runpy.run_path(str(STARTUP / "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP)]))
    config.pluginmanager.import_plugin("tests.support.fixtures")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes the tests that share ranks and engines, and another most of those that start their own."""
    for item in items:
        if item.get_closest_marker("cluster"):
            shares = item.path.parent.name == "cluster" and item.path.name != "test_adapters.py"
            item.add_marker(pytest.mark.xdist_group("shared" if shares else "own"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster"):
        if missing := [package for package in ("ray", "deepspeed", "vllm") if find_spec(package) is None]:
            reason = f"{', '.join(missing)} not installed (`make setup-all` needs x86-64 Linux with g++, or a GPU)"
            pytest.skip(reason)
    elif item.get_closest_marker("gpu"):
        import torch

        if not torch.accelerator.is_available():
            pytest.skip("PyTorch sees no accelerator")
    if item.get_closest_marker("sandbox") and not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed (`apt install bubblewrap`)")
    if item.get_closest_marker("cluster") or item.get_closest_marker("slow"):
        fork_server.start()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    lacks_its_sandbox = item.get_closest_marker("sandbox") and not shutil.which("bwrap")
    if report.skipped and (item.get_closest_marker("cluster") or lacks_its_sandbox) and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"In CI this test may not be skipped: {report.longrepr[2]}"
    return report
