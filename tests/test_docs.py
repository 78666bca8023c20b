"""The examples of these pages run as written, on a tiny model.

A block below a file name and a colon is that file, and any other `sh` or `python` block is run.
"""

import re
import shlex

import pytest

import rlkit
from rlkit.check import check
from rlkit.launch.entry import launch
from rlkit.report import main as report
from tests.support import runs

pytestmark = pytest.mark.slow
BLOCK = re.compile(r"^(?:`(?P<file>[\w./]+)`:\n\n)?```(?P<language>\w+)\n(?P<text>.*?)^```", re.DOTALL | re.MULTILINE)
SMALL = ["trainer.steps=1", "rollout.max_refills=0", "cluster.device=cpu"]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page.name, marks=[pytest.mark.sandbox] if page.stem in ("code", "data") else [])
        for page in sorted(runs.ROOT.glob("docs/*.md"))
        if re.search("```sh|rlkit.train\\(o", page.read_text())
    ],
)
def test_the_examples_run(page, llama, seer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands, train = 0, rlkit.train
    small = {"model.path": llama, "cluster.device": "cpu", "rollout.max_response_tokens": 4}
    monkeypatch.setattr(rlkit, "train", lambda overrides, **passed: train(small | overrides, **passed))
    for block in BLOCK.finditer((runs.ROOT / "docs" / page).read_text()):
        if block["file"]:
            (tmp_path / block["file"]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / block["file"]).write_text(block["text"])
        elif block["language"] == "python":
            commands += 1
            exec(block["text"], {"__name__": "example"})
        elif block["language"] == "sh":
            for command in block["text"].replace("\\\n", " ").splitlines():
                python, _, module, *arguments = shlex.split(command, comments=True)
                assert python == "python"
                commands += 1
                defaults = [
                    f"model.path={seer if 'smolvlm' in command else llama}",
                    f"output_dir={tmp_path / str(commands)}",
                    *SMALL,
                    "eval.max_prompts=2",
                    "eval.max_response_tokens=4",
                    "trainer.prompts_per_step=2",
                ]
                defaults += [] if re.search("algorithm=(sft|dpo)", command) else ["rollout.max_response_tokens=4"]
                defaults += ["model.processor_kwargs={}"] * ("smolvlm" in command)
                if module == "rlkit.report":
                    report(arguments)
                elif module == "rlkit.check":
                    assert all(verdict.holds for verdict in check([*defaults, *arguments])), command
                else:
                    assert module == "rlkit" and launch([*defaults, *arguments]) == 0, command
    assert commands


@pytest.mark.parametrize(
    "page", sorted([*runs.ROOT.glob("*.md"), *runs.ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]
