"""A model's or a user's text stays text."""

import io

import markdown
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rlkit.records.folder import RunFolder
from rlkit.records.terminal import Terminal
from tests.support import build, runs

HOSTILE = "[bold]a[/nope] :smile: \x1b]0;title\x07\x9b2J\r```\n\n<img src=x> # **b**\u2028c"


def test_on_the_terminal(capsys):
    Terminal().table([("after", HOSTILE)])
    shown = capsys.readouterr().out
    assert r"[bold]a[/nope] :smile: \x1b]0;title\x07\x9b2J\r```" in shown


def test_on_a_terminal_that_has_only_ascii(monkeypatch):
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    Terminal().say("café")
    assert stdout.buffer.getvalue() == b"caf\\xe9\n"


def test_in_the_rollout_log_and_tensorboard(tmp_path):
    with (folder := RunFolder(tmp_path)).opened(0, "", {}):
        folder.write_rollouts(1, [[build.trace(text=HOSTILE)]], {})
    assert [row["response"] for row in runs.rollouts(tmp_path, 1)] == [HOSTILE]
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("samples/rollouts/text_summary")
    html = markdown.markdown(event.tensor_proto.string_val[0].decode(), extensions=["fenced_code"])
    assert "&lt;img src=x&gt; # **b**" in html and html.count("<") == 4  # <pre><code> and their ends
