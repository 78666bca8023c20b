"""`rlkit.score`, and the audit of a dry run and of `rlkit.check`."""

import re
import sqlite3
import subprocess

import httpx
import pytest

import rlkit
from rlkit.check import check
from tests.support import runs
from tests.support.judging import serving

SUMS = [{"prompt": f"What is {n} + {n}?", "answer": 2 * n} for n in range(11, 31)]
LABELS = [{"prompt": f"Message {n}", "answer": ["spam", "not_spam", "urgent"][n % 3]} for n in range(9)]
CHOICES = [{"prompt": f"Q{n}", "options": ["red", "round", "rough"], "answer": "round"} for n in range(3)]
CODE = [{"text": "Write it.", "test_list": [f"assert f() == {n}"], "code": f"def f(): return {n}"} for n in range(3)]


@pytest.fixture
def audited(llama, capsys):
    def shown(rows, *rewards, overrides=()):
        rlkit.train([f"model.path={llama}", "dry_run=true", *overrides], data=rows, rewards=list(rewards) or None)
        return capsys.readouterr().out.partition("Reward audit")[2]

    return shown


def test_score_gives_each_reward_of_each_row_in_the_files_order_and_opens_no_model(tmp_path):
    job = ["task=custom", f"task.train={runs.write_lines(tmp_path / 'q.jsonl', SUMS[:3])}", "model.path=absent/model/x"]
    found = rlkit.score([*job, "task.rewards=[math,format]", "task.eval=0.5"], ["Answer: 22", "24", "\\boxed{1}"])
    assert found == [{"math": 1, "format": 1}, {"math": 0, "format": 0}, {"math": 0, "format": 1}]
    for replies, reason in ((["1"], "got 1 for 3 rows"), ("abc", "a list of texts")):
        with pytest.raises(rlkit.ConfigError, match=reason):
            rlkit.score(job, replies)


def test_score_counts_tokens_with_the_policys_tokenizer_and_keeps_sources_apart(llama):
    def by_trl(completions, completion_ids, **_):
        return [len(ids) for ids in completion_ids]

    overrides = {"model.path": llama, "task.train.b.rewards": "label"}
    found = rlkit.score(overrides, ["xyz", "spam"], data={"a": SUMS[:1], "b": LABELS[:1]}, rewards=["length", by_trl])
    assert found == [{"length": -4 / 256, "by_trl": 4}, {"label": 1}]


def test_the_audit_flags_gold_in_reply_as_fooled_by_a_list(audited):
    def contains(trace):
        return float(trace.task.answer in trace.response)

    shown = audited(SUMS, contains)
    assert re.search(r"contains +1.00 +0.00 +0.00 +0.00 +1.00", shown)
    assert "'contains' can be fooled: a list of several answers scores as much as the gold on 5 of 5 rows" in shown


@pytest.mark.parametrize(
    ("reward", "said"),
    [
        (lambda trace: float(trace.response == trace.task.answer + "!"), "the gold loses"),
        (lambda trace: float(trace.response in trace.task.answer), "fooled: an empty reply"),
        (lambda completions, **_: [float(text.isdigit()) for text in completions], "fooled: another row's gold"),
        (lambda trace: float(trace.response.split()[-1] == trace.task.answer), "failed on a made-up reply.*IndexError"),
    ],
)
def test_the_audit_says_when_the_gold_loses_or_a_cheat_wins(audited, reward, said):
    assert re.search(said, audited(SUMS, reward))


@pytest.mark.parametrize(
    ("rows", "rewards"),
    [
        (SUMS, ["math", "last_number", "exact", "format", "length"]),
        (LABELS, ["label"]),
        (CHOICES, ["choice", "math"]),
        pytest.param(CODE, ["python_tests"], marks=pytest.mark.sandbox),
        ([{"prompt": f"Q{n}", "answer": f"SELECT {n}", "database": "empty.sqlite"} for n in range(3)], ["sql"]),
    ],
)
def test_the_built_in_rewards_pass(audited, rows, rewards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sqlite3.connect("empty.sqlite").close()
    shown = audited(rows, *rewards)
    assert (
        "warning" not in shown
        and f"found no fault in {rewards[0]}" in shown
        and re.search(rf"{rewards[0]} +1.00 +0.00 +0.00 +0.00 +(0.00|-)", shown)
    )


def test_the_audit_judges_a_later_reward_too_and_claims_nothing_where_it_has_no_gold(audited):
    def boxed(trace):
        return float(f"\\boxed{{{trace.task.answer}}}" in trace.response)

    shown = audited(SUMS, "math", boxed, "format")
    assert "'boxed' can be fooled: a list" in shown and "format was not judged" in shown and "fault in math." in shown
    shown = audited([{"prompt": "Hi"}], lambda trace: 1)
    assert "was not judged: it scored no gold" in shown and "no fault" not in shown


def test_a_judge_or_a_function_that_uses_the_network_is_called_only_on_request(audited):
    def remote(trace):
        try:
            return httpx.post(f"http://127.0.0.1:{server.server_port}", json={}).status_code
        except Exception:
            return 0

    async def awaiting(trace):
        async with httpx.AsyncClient() as client:
            return (await client.post(f"http://127.0.0.1:{server.server_port}", json={})).status_code

    def by_program(trace):
        return subprocess.run(["true"], check=False).returncode

    with serving("Score: 5") as server:
        assert audited(SUMS, awaiting, by_program).count("was not audited: it uses the network") == 2
        assert "judge was not audited: it uses the network" in audited(SUMS, overrides=server.overrides)
        assert "remote was not audited: it uses the network" in audited(SUMS, remote) and not server.requests
        assert (
            "the gold loses" in audited(SUMS, overrides=[*server.overrides, "audit=all"]) and len(server.requests) == 25
        )
        assert audited(SUMS, remote, overrides=["audit=none"]) == ""


@pytest.mark.slow
def test_the_check_audits_a_local_judge_which_a_dry_run_does_not_load(
    job, judge, audited, tmp_path, monkeypatch, capsys
):
    local = [f"+models.judge.path={judge}", "task.rewards=judge", "task.rewards.judge.rubric=Be kind."]
    assert "it needs a model's weights" in audited(SUMS, overrides=local)
    monkeypatch.chdir(tmp_path)
    assert all(verdict.holds for verdict in check([*job, *local]))
    assert re.search(r"judge +0.70 +0.70", capsys.readouterr().out)
