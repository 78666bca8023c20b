import socket
import subprocess
import sys
import time
from contextlib import contextmanager


@contextmanager
def started(script, *arguments, env=None):
    """A Python server on loopback, which takes its port as its first argument. Gives its URL once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, "-P", script, str(port), *arguments], env=env) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()
