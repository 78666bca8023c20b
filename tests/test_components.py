"""The contract of each slot, and the list of components."""

import random
import subprocess
import sys

import pytest

import rlkit
from rlkit.config.registry import BY_SLOT
from rlkit.testing import check
from tests.support import runs

MARKS = {"generator": [pytest.mark.slow]} | {
    name: [pytest.mark.sandbox] for name in ("python", "python_tests", "reasoning_gym")
}
BUILT_IN = [
    pytest.param(registry.kind, name, marks=MARKS.get(registry.kind, []) + MARKS.get(name, []))
    for registry in BY_SLOT.values()
    for name, entry in registry.entries.items()
    if entry.source.__module__.startswith("rlkit.") and name not in ("mcp", "openenv")  # which need their servers
]
QUESTION = [{"role": "user", "content": "What is 2 + 2?"}]
REQUIRED = {
    "agent": {"function": "tests.support.agents:with_calculator"},
    "regex": {"pattern": "4"},
    "judge": {"rubric": "Be right."},
    "python_tests": {"task": rlkit.Task(QUESTION, "", {"test_list": ["assert f() == 4"]})},
    "sql": {"task": rlkit.Task(QUESTION, "SELECT 4", {"database": "empty.sqlite"})},
}


@pytest.mark.parametrize(("kind", "name"), BUILT_IN)
def test_every_component_keeps_the_contract_of_its_slot(kind, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.sqlite").touch()
    assert check(kind, name, **REQUIRED.get(name, {})) is None


async def trusting(task, chat):
    chat.info["guess"] = int(await chat.reply())


class Forgetful:
    calls = 0

    def __call__(self, trace):
        self.calls += 1
        return self.calls


@pytest.mark.parametrize(
    ("kind", "source", "duty"),
    [
        ("reward", lambda trace: 1 / len(trace.response), "ZeroDivisionError"),
        ("reward", lambda trace: random.random(), "context.rng alone"),
        ("reward", Forgetful, "state_dict"),
        ("shaper", lambda group: [setattr(trace, "reward", 7) or 7 for trace in group], "must not change"),
        ("filter", lambda group: 1, "True or False"),
        ("advantage", lambda group: [t.reward / (group[0].reward or float("nan")) for t in group], "finite"),
        ("weighter", lambda trace: [[1.0] * trace.length], "token of the branch"),
        ("aggregator", lambda counts: counts.cumsum(), "order of the traces"),
        ("loss", lambda tokens: tokens.advantages * tokens.ratio, "the way of the advantage"),
        ("loss", lambda tokens: -tokens.advantages * (tokens.logprobs - tokens.old_logprobs).exp(), "finite"),
        ("loss", lambda tokens: -tokens.advantages * tokens.ratio / len(tokens.ratio), "share a batch"),
        ("loss", lambda tokens: -tokens.advantages, "have a gradient"),
        ("tool", lambda text: text, "docstring"),
        ("environment", trusting, "must take any reply.*ValueError"),
        ("generator", lambda split: ["What is 2 + 2?"], "Tasks"),
        ("generator", lambda split: [rlkit.Task([{"role": "user", "content": "2 + 2?"}], 4)], "task 1: .* not text"),
    ],
)
def test_a_breach_is_named(monkeypatch, kind, source, duty):
    registry = getattr(rlkit, kind)
    monkeypatch.setattr(registry, "entries", {})
    registry("careless")(source)
    with pytest.raises(AssertionError, match=f"'careless'.*{duty}"):
        check(kind, "careless")


def listed(*arguments):
    command = [sys.executable, "-m", "rlkit.components", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_reference_page_is_current():
    page = (runs.ROOT / "docs/components.md").read_text()
    assert listed("--markdown").stdout == page, "python -m rlkit.components --markdown > docs/components.md"
    assert "|  |\n" not in page, "a component has no docstring"


@pytest.mark.slow
def test_the_list_has_a_plugins_components_with_their_defaults_and_summaries():
    shown = " ".join(listed(runs.PLUGINS).stdout.split())
    assert "checksum Differs between almost any two responses." in shown and "fails_at step=???" in shown
    assert "tau_positive=1.0 tau_negative=1.05" in shown
    missing = listed("nowhere.py")
    assert missing.returncode == 2 and "nowhere.py" in missing.stderr and "Traceback" not in missing.stderr
