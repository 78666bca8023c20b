"""A named model behind a server: the real `vllm serve`, and one of the test's own that fails as it is told to."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

import rlkit
from rlkit.cluster.endpoint import Endpoint
from rlkit.cluster.process import kill_all, with_descendants
from rlkit.config.settings import NamedModelSettings
from rlkit.core.protocols import Sampling
from tests.support import build, runs
from tests.support.distilling import assert_advantages_are_teacher_less_student, logprobs
from tests.support.models import tiny

KEY = "sk-not-for-the-logs"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", KEY)


@pytest.fixture(scope="module")
def vllm_serve(teacher, tmp_path_factory):
    with serving(teacher, 128, tmp_path_factory.mktemp("serve") / "log") as url:
        yield url


@contextmanager
def serving(model, length, log):
    from rlkit.cluster.ray.local import PRIVATE
    from rlkit.cluster.vllm.actor import cpu_environment

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --dtype float32 --enforce-eager --block-size 32 --max-model-len {length}"
    options += f" --port {port} --kv-cache-memory-bytes {1 << 24}"
    env = {**os.environ, **PRIVATE, **cpu_environment(1), "HF_HUB_OFFLINE": "1", "VLLM_API_KEY": KEY}
    with log.open("w") as output:
        command = [Path(sys.executable).with_name("vllm"), "serve", model, *options.split()]
        server = subprocess.Popen(command, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 300
        while True:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            try:
                httpx.get(f"http://127.0.0.1:{port}/health").raise_for_status()
                break
            except httpx.HTTPError:
                time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        if server.poll() is None:
            kill_all(with_descendants([psutil.Process(server.pid)]))
        server.wait()


def served(teacher, url):
    return [f"+models.teacher={{path:{teacher},url:'{url}',key_env:TEACHER_KEY}}", "log.tokens=true"]


def client(url, path="m", **settings):
    given = NamedModelSettings(path=str(path), url=url, key_env="TEACHER_KEY", **settings)
    return Endpoint("teacher", given, frozenset({tiny.EOS, tiny.END}))


@pytest.mark.cluster
def test_opd_from_vllm_serve_and_the_key_is_written_nowhere(job, vllm_serve, teacher, toy, tmp_path, capsys):
    rlkit.train([*job, "algorithm=opd", *served(teacher, vllm_serve), "task.environment=tree"])
    assert_advantages_are_teacher_less_student(tmp_path / "run", teacher, toy)
    assert KEY not in str(capsys.readouterr())
    assert not any(KEY.encode() in data for data in runs.contents(tmp_path / "run").values())


@pytest.mark.cluster
def test_a_judge_on_vllm_serve_gives_scores(judge, tmp_path):
    with serving(judge, 2048, tmp_path / "log") as url:
        overrides = {"models.judge": {"url": url, "served_name": judge, "key_env": "TEACHER_KEY"}}
        overrides["task.rewards"] = {"judge": {"rubric": "Be kind."}}
        assert rlkit.score(overrides, ["x", "xxx"], data=[{"prompt": "1"}] * 2) == [{"judge": 0.7}] * 2


@pytest.mark.cluster
def test_vllm_serve_samples_its_softmax_although_the_checkpoint_says_top_k_1(vllm_serve, teacher):
    request, model = build.request([0, 5, 6], range(24)), tiny.load(teacher)
    (group,) = build.wait(client(vllm_serve, teacher).generate([request], Sampling(6, 1.0)))
    assert len({int(each.tokens[0]) for each in group}) > 3 and {each.stopped for each in group} == {True, False}
    for each in group:
        assert each.logprobs == pytest.approx(logprobs(model, [0, 5, 6, *each.tokens.tolist()])[3:], abs=1e-4)
        assert np.isin(each.tokens, [tiny.EOS, tiny.END]).tolist() == [False] * (len(each.tokens) - 1) + [each.stopped]


@pytest.mark.cluster
def test_sft_from_vllm_serve_needs_no_log_probs(job, vllm_serve, teacher):
    overrides = ["algorithm=sft", *served(teacher, vllm_serve), "+models.teacher.logprobs=false"]
    assert all(line["grad_norm"] > 0 for line in rlkit.train([*job, *overrides]).metrics)


@pytest.mark.cluster
def test_a_wrong_name_tokenizer_or_key_is_refused_before_launch(job, vllm_serve, teacher, llama, monkeypatch):
    job = [*job, "algorithm=opd", *served(llama, vllm_serve), f"model.path={llama}", "dry_run=true"]
    with pytest.raises(rlkit.ConfigError, match="the server has no"):
        rlkit.train(job)
    with pytest.raises(rlkit.ConfigError, match="the server's tokenizer differs"):
        rlkit.train([*job, f"+models.teacher.served_name={teacher}"])
    monkeypatch.setenv("TEACHER_KEY", "another")
    with pytest.raises(rlkit.ConfigError, match="answered 401"):
        rlkit.train(job)


@pytest.fixture
def unreliable(monkeypatch):
    """Its URL, and the list of what it will do at each request."""
    monkeypatch.setattr("rlkit.cluster.server.FIRST_PAUSE_SECONDS", 0)
    script, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if (step := script.pop(0)) in ("hang", "drop"):
                over.wait(30 * (step == "hang"))
                return
            good = {"token_ids": [7], "finish_reason": "length", "logprobs": {"token_logprobs": [-1.0]}}
            bodies = {"good": good, "text": {"text": "a"}, "bare": {**good, "logprobs": None}}
            bodies["aborted"] = {**good, "finish_reason": "abort"}
            self.send_response(200 if step in bodies else step)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [bodies.get(step, self.headers["Authorization"])]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", script
        over.set()
        server.shutdown()


def sample_from(url):
    return build.wait(client(url, timeout=1).generate([build.request([5], [0])], Sampling(1, 1.0)))[0][0]


def test_a_passing_failure_is_tried_again(unreliable):
    url, script = unreliable
    script += [503, "hang", "drop", "good"]
    assert sample_from(url).tokens.tolist() == [7]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([500] * 4, r"at try 4.*answered 500.*Bearer \[key\]"),
        ([400], "at try 1.*answered 400"),
        (["text"], "did not return `token_ids`"),
        (["bare"], "did not return log-probs"),
        (["aborted"], "ended a request early"),
    ],
)
def test_tries_are_bounded_and_the_failure_is_named_without_the_key(unreliable, steps, message):
    url, script = unreliable
    script += [*steps, "good"]
    with pytest.raises(rlkit.RunError, match=message) as raised:
        sample_from(url)
    assert script == ["good"] and KEY not in str(raised.value)
