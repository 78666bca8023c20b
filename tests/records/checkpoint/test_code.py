import shutil
import sys
import types
from pathlib import Path

import pytest

import rlkit
from rlkit.config.components import Component
from rlkit.records.checkpoint.code import UserCode
from tests.support import runs

REWARD = """
import rlkit
SCALE = 0.5

def judge(trace):
    from judges_helper import parity
    return SCALE * parity(trace.response)

def compute_score(solution_str):
    return SCALE

rlkit.reward("registered")(judge)
"""
HELPER = "def parity(text):\n    return len(text) % 2\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "judges.py").write_text(REWARD)
    (tmp_path / "judges_helper.py").write_text(HELPER)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in ("judges", "judges_helper"):
        sys.modules.pop(name, None)
        rlkit.reward.forget(name)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("naming", "file", "old", "new"),
    [
        (["task.rewards=judges.py:judge"], "judges_helper.py", "% 2", "% 3"),
        (["task.rewards=judges:compute_score"], "judges.py", "0.5", "0.7"),
        (["plugins=[judges.py]", "task.rewards=registered"], "judges.py", "SCALE *", "SCALE +"),
    ],
)
def test_edited_code_is_refused_like_edited_data_and_comments_are_no_edit(job, folder, naming, file, old, new):
    job = [*job, *naming]
    rlkit.train([*job, "trainer.steps=1"])
    edit(folder / "judges.py", "def judge(trace):", "# Why.\ndef judge(\n    trace,\n):  # noqa\n    '''What.'''")
    edit(folder / "judges_helper.py", "len(text)", "(len( text ))")
    assert len(rlkit.train(job).metrics) == 2
    edit(folder / file, old, new)
    before = runs.contents(folder / "run")
    for steps in (2, 3):
        with pytest.raises(rlkit.ConfigError, match=r"the code of the reward '\w+', in judges.py"):
            rlkit.train([*job, f"trainer.steps={steps}"])
    assert runs.contents(folder / "run") == before
    assert len(rlkit.train([*job, "trainer.steps=3", "resume.allow_changes=true"]).metrics) == 3


@pytest.mark.slow
def test_an_evaluation_is_done_again_after_an_edit_or_in_another_precision(job, digits, folder, capsys):
    job = [*job, "task.rewards=judges.py:judge", f"task.eval={digits}", "trainer.steps=0"]
    edit(folder / "judges_helper.py", "len(text) % 2", "1")
    assert rlkit.train(job).final == 0.5
    edit(folder / "judges_helper.py", "1", "2")
    result = rlkit.train(job)
    assert [line["eval/accuracy"] for line in result.metrics] == [1] and result.model is None
    capsys.readouterr()
    rlkit.train([*job, "model.dtype=bf16"])
    assert "eval at step 0" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_stored_without_a_record_of_its_code_resumes_and_then_has_one(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(runs.ROOT / "tests/records/checkpoint/stored/format_1", tmp_path / "copy"))
    command = ["--config-dir", "run", "output_dir=run"]
    rlkit.train([*command, "trainer.steps=3"])
    edit(Path("plugin.py"), "% 3", "% 4")
    with pytest.raises(rlkit.ConfigError, match="the code of the reward 'tally'"):
        rlkit.train([*command, "trainer.steps=4"])


SCRIPT = '''
LIMITS = {"short": 5}
BONUS = 1
STEPS = 20

def is_short(text):
    return len(text) < LIMITS["short"]

def brief(trace):
    """Why."""
    return is_short(trace.response) + BONUS

if __name__ == "__main__":
    overrides = [f"trainer.steps={STEPS}", "seed=1"]
'''


@pytest.mark.parametrize("has_a_file", [True, False], ids=["script", "notebook"])
def test_in_the_launching_program_only_what_a_component_uses_counts(tmp_path, monkeypatch, has_a_file):
    def fingerprint(text, kind="reward"):
        monkeypatch.setitem(sys.modules, "__main__", module := types.ModuleType("__main__"))
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.py").write_text(text)
        if has_a_file:
            module.__file__ = str(path)
        exec(compile(text, path, "exec"), vars(module))
        (found,) = UserCode([Component(kind, "brief", {}, {}, module.brief, 1)], []).fingerprints.values()
        return found["content"]

    harmless = [("20", "40"), ("seed=1", "seed=2"), ("Why.", "How."), ("    return len", "    # So.\n    return len")]
    edits = [(" < ", " <= "), ("BONUS = 1", "BONUS = 2"), (" + ", " * "), (": 5", ": 6")]
    assert {fingerprint(SCRIPT.replace(*pair)) for pair in harmless} == {fingerprint(SCRIPT)}
    assert len({fingerprint(SCRIPT), *(fingerprint(SCRIPT.replace(*pair)) for pair in edits)}) == 5
    assert fingerprint(SCRIPT, "tool") != fingerprint(SCRIPT.replace("Why.", "How."), "tool")
