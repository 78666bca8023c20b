"""Judges: a chat server that answers as it is told to, and a tiny model that has learnt to give a score."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import rlkit
from tests.support.models import tiny

RUBRIC = "Be kind."


class Handler(BaseHTTPRequestHandler):
    """The server's `script` has a text, a status, (status, headers) or "hang" for each request. The last repeats."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            step = server.script[min(len(server.requests), len(server.script) - 1)]
            server.requests.append(
                body | {"at": time.monotonic(), "key": self.headers["Authorization"], "path": self.path}
            )
            server.running += 1
            server.most_running = max(server.most_running, server.running)
        server.closing.wait(None if step == "hang" else server.pause)
        step = step(body) if callable(step) else step
        status, headers = (200, {}) if isinstance(step, str) else (step, {}) if isinstance(step, int) else step
        answer = {"choices": [{"message": {"content": step}, "finish_reason": "stop"}], "usage": {"total_tokens": 50}}
        data = json.dumps(answer if status == 200 else {"error": f"no, {self.headers['Authorization']}"}).encode()
        with server.lock:
            server.running -= 1
        if step != "hang":
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def serving(*script, pause=0):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(script=script, pause=pause, requests=[], running=0, most_running=0)
        server.lock, server.closing = threading.Lock(), threading.Event()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.overrides = [f"+models.judge.url={url}", "+models.judge.served_name=big"]
        server.overrides += ["task.rewards=judge", f"task.rewards.judge.rubric={RUBRIC}"]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def make_judge(folder):
    """It answers `Score: 7` to any request of a judge's."""
    start = tiny.make_model(folder / "start", max_position_embeddings=2048)
    with serving("Score: 7") as server:
        rlkit.score(server.overrides, ["x" * n for n in range(8)], data=[{"prompt": str(n)} for n in range(8)])
    rows = [{"prompt": request["messages"], "completion": "Score: 7"} for request in server.requests]
    settings = {"algorithm": "sft", "model.path": start, "cluster.device": "cpu", "output_dir": folder / "run"}
    return rlkit.train(settings | {"trainer": {"steps": 40, "prompts_per_step": 2, "lr": 5e-3}}, data=rows).model
