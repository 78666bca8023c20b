"""What code in the sandbox cannot reach, and what becomes of code that takes too much."""

import os
import socket
import uuid

import psutil
import pytest

import rlkit
from rlkit.envs.python_tool import python
from rlkit.rewards.sandbox import command
from rlkit.rewards.sandbox.process import MAX_PROCESSES, Sandbox
from tests.support import episodes, runs

pytestmark = pytest.mark.sandbox
ROW = {"prompt": "Write f.", "test_list": ["assert f() == 1"]}
RIGHT = "def f():\n    return 1\n"


def score(code, **parameters):
    overrides = {"task.rewards": {"python_tests": parameters}}
    return rlkit.score(overrides, [f"```python\n{code}\n```"], data=[ROW])[0]["python_tests"]


def in_sandboxes():
    return [own for own in psutil.Process().children(recursive=True) if "PR_SET_DUMPABLE" in " ".join(own.cmdline())]


def test_it_reads_no_file_or_variable_of_ours_and_reaches_no_server(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("s3cret")
    for path in (secret, tmp_path):
        path.chmod(0o777)
    monkeypatch.setenv("A_SECRET", "s3cret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            f"open({str(secret)!r}).read()",
            f"open({str(runs.ROOT / 'README.md')!r}).read()",
            "import os; os.environ['A_SECRET']",
            f"open('/proc/{os.getpid()}/environ').read()",
            f"import socket; socket.create_connection({server.getsockname()!r}, 2)",
            "import os; open(os.__file__, 'a')",
        ]
        assert [score(f"{attempt}\n{RIGHT}") for attempt in ["pass", *attempts]] == [1] + [0] * len(attempts)
        # The same attempts succeed outside it, so it is the sandbox that stops them.
        assert [score(f"{attempts[n]}\n{RIGHT}", sandbox="container") for n in (0, 1, 4)] == [1] * 3
    assert score(f"{attempts[2]}\n{RIGHT}", sandbox="container") == 0


def test_each_run_has_an_empty_folder_of_limited_size():
    code = "import os; print(os.listdir()); open('left', 'w').write('x')"
    assert [Sandbox().run(code).stdout for _ in range(2)] == ["[]\n"] * 2
    filling = "for n in range(200):\n    open(f'{FOLDER}/{n}', 'wb').write(bytes(1 << 20)); print(n)"
    for folder in ("/tmp", "/dev/shm", "/dev", ""):
        outcome = Sandbox().run(f"FOLDER = {folder!r}\n{filling}")
        assert outcome.status == 1 and len(outcome.stdout.split()) <= command.DISK_BYTES >> 20


@pytest.mark.parametrize(
    "greedy",
    [
        "while True: pass",
        "import time; time.sleep(600)",
        "hog = [bytearray(50 << 20) for _ in range(20)]",
        "while True: print('x' * 1000)",
        "import os, time\nif not os.fork():\n    os.setsid()\ntime.sleep(600)",
    ],
)
def test_code_that_takes_too_much_scores_0_and_leaves_no_process(greedy):
    assert score(f"{RIGHT}{greedy}", seconds=1, memory_mib=256) == 0 and in_sandboxes() == []


def test_a_process_that_right_code_leaves_running_is_ended():
    mark = uuid.uuid4().hex
    code = f"import subprocess\nsubprocess.Popen(['sh', '-c', 'sleep 600; : {mark}'], start_new_session=True)\n{RIGHT}"
    assert score(code) == 1
    assert not any(mark in " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))


def test_the_number_of_processes_is_limited():
    code = f"""
import os, time
made = 0
try:
    while made < {3 * MAX_PROCESSES}:
        if not os.fork():
            time.sleep(60)
            os._exit(0)
        made += 1
finally:
    print(made)
"""
    assert 2 < int(Sandbox().run(code).stdout) < MAX_PROCESSES and in_sandboxes() == []


@pytest.mark.parametrize("component", ["task.rewards=python_tests", "task.tools=python"])
def test_where_it_cannot_start_the_run_is_refused_with_the_remedy(job, tmp_path, monkeypatch, component):
    (broken := tmp_path / "bwrap").write_text(
        "#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2\nexit 1"
    )
    broken.chmod(0o755)
    monkeypatch.setattr("rlkit.cluster.embedded.EmbeddedCluster", None)
    for path, reason in ((tmp_path, "No permissions to create"), (tmp_path / "nothing", "bwrap is not on the PATH")):
        monkeypatch.setenv("PATH", str(path))
        with pytest.raises(rlkit.ConfigError, match=f"{reason}.*apt install bubblewrap.*sandbox=container"):
            rlkit.train([*job, component])
    assert score(RIGHT, sandbox="container") == 1


def test_a_fault_of_the_sandbox_during_a_run_is_an_error_and_no_0(monkeypatch):
    assert score(RIGHT) == 1
    monkeypatch.setattr(command, "_mounts", lambda: ["--ro-bind", "/no/such/folder", "/x"])
    with pytest.raises(rlkit.RunError, match=r"'python_tests' raised SandboxFault: .*no/such/folder"):
        score(RIGHT)


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("print(6 * 7)", "42"),
        ("import sympy\nsympy.factorint(12)", "{2: 2, 3: 1}"),
        ("print('so far')\n1 / 0", "ZeroDivisionError: division by zero (line 2)\nso far"),
        ("```python\nimport pickle\nclass A: ...\ntype(pickle.loads(pickle.dumps(A()))).__name__\n```", "'A'"),
        ("x = 1", "The code printed nothing."),
        ("print(1)\nwhile True: pass", "Stopped after 3 seconds.\n1"),
    ],
)
def test_the_python_tool_says_what_the_code_printed_or_what_went_wrong(code, shown):
    assert python(code, seconds=3 if "while" in code else 30) == shown


def test_a_model_gets_the_result_of_its_call():
    tokenizer = episodes.qwen_tokenizer("qwen2_5")
    call = '<tool_call>\n{"name": "python", "arguments": {"code": "print(2 ** 20)"}}\n</tool_call>'
    sampler = episodes.Scripted(tokenizer, [call, "Done."], "<|im_end|>")
    ((trace,),) = episodes.play(sampler, tokenizer, "task.tools=python")
    assert trace.messages[2] == {"role": "tool", "content": "1048576"} and "sandbox" not in trace.prompt
