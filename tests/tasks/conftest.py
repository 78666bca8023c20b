import pytest

from rlkit.plan import Plan
from rlkit.records.terminal import Terminal
from tests.support import build


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def plan(job, llama):
    return lambda *overrides: Plan.make(build.settings(*job, f"model.path={llama}", *overrides), Terminal())
