"""Starts the tests' processes with PyTorch and transformers already imported, which saves each about ten seconds.

Ray, vLLM and the tests start a Python as usual. It hands its arguments, environment and files to the server, which
forks a process to do the work. The first process stays as its stand-in: it passes signals on, it exits with the same
status, and killing it kills the other. rlkit, Ray, DeepSpeed and vLLM are imported afresh in every process.

A process starts cold, as a user's does, if its environment lacks `ADDRESS` or has other settings for the hub.
"""

import contextlib
import fcntl
import gc
import importlib.util
import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

ADDRESS = "RLKIT_TEST_FORK_SERVER"
IMPORTS = [
    "torch._inductor.compile_fx",
    "torch.utils.tensorboard",
    "transformers.models.auto.processing_auto",
    "transformers.models.llama.modeling_llama",
]
IMPORTS_FOR_VLLM = ["scipy.signal", "scipy.stats", "fastapi", "aiohttp"]
MAX_BYTES, MAX_FILES = 1 << 17, 200
_servers = []


def start():
    """Unless there is one that suits the environment. It ends with this process."""
    has_a_gpu = Path("/dev/nvidiactl").exists()  # which a library may open as it loads, and no fork can then use
    if _address() or has_a_gpu or sys.platform != "linux":
        return
    folder = tempfile.mkdtemp(prefix="rlkit-fork-")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen(64)
        command = [sys.executable, __file__, str(listener.fileno())]
        _servers.append(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], cwd=folder))
    os.environ[ADDRESS] = json.dumps([address, _read_on_import()])


def cold(environment):
    return {name: value for name, value in environment.items() if name != ADDRESS}


def hand_over():
    """It returns only if this process is to start cold."""
    arguments = [each for each in sys.orig_argv[1:] if each not in ("-B", "-u")]
    if not (_needs_torch(arguments) and (address := _address())):
        return
    files = [number for number in range(MAX_FILES) if os.path.lexists(f"/proc/self/fd/{number}")]
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    request = [arguments, dict(os.environ), str(Path.cwd()), sys.path, files]
    socket.send_fds(server, [json.dumps(request).encode()], files)
    for number in files:  # whoever reads a pipe must see it end when the real process closes it
        os.close(number)
    pid = int(server.recv(16))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os.kill(pid, number))
    if (status := int(server.recv(16))) < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def _address():
    address, settings = json.loads(os.environ.get(ADDRESS, "[null, null]"))
    return address if settings == _read_on_import() else None


def _needs_torch(arguments):
    first, second, *_ = [*arguments, "", ""]
    is_from_vllm = "spawn_main" in second and os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "spawn"
    is_ours = first == "-m" and second.startswith(("rlkit", "tools.gpu_check.parts", "pytest"))
    is_script = first.endswith(("/default_worker.py", "/vllm", "/on_two_nodes.py", "/chaos.py"))
    return is_from_vllm or is_ours or is_script or "multiprocessing.forkserver" in second


def _read_on_import():
    return {name: value for name, value in os.environ.items() if name.startswith("HF_")}


def _serve(listener):
    """It returns only in a forked process, with the arguments that this is to run."""
    for module in IMPORTS:
        importlib.import_module(module)
    for module in IMPORTS_FOR_VLLM if importlib.util.find_spec("vllm") else ():
        importlib.import_module(module)
    gc.freeze()
    if not os.fork():  # this one waits for the tests' process to end, and then ends the server
        os.read(0, 1)
        os.kill(os.getppid(), signal.SIGKILL)
        shutil.rmtree(Path.cwd())
        os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        stand_in, _ = listener.accept()
        with stand_in:
            if not os.fork():
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return _fork_for(stand_in)


def _fork_for(stand_in):
    request, received, *_ = socket.recv_fds(stand_in, MAX_BYTES, MAX_FILES)
    arguments, environment, folder, path, files = json.loads(request)
    if pid := os.fork():
        for number in received:
            os.close(number)
        _watch(pid, stand_in)
    stand_in.close()
    out_of_the_way = [fcntl.fcntl(number, fcntl.F_DUPFD, MAX_FILES) for number in received]
    for number in received:
        os.close(number)
    for number, target in zip(out_of_the_way, files, strict=True):
        os.dup2(number, target)
        os.close(number)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path[:] = path
    return arguments


def _watch(pid, stand_in):
    def kill_with_the_stand_in():
        with contextlib.suppress(OSError):
            stand_in.recv(1)
        os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_with_the_stand_in).start()
    with contextlib.suppress(OSError):
        stand_in.send(b"%d" % pid)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        stand_in.send(b"%d" % status)
    os._exit(0)


def _run(first, *rest):
    if first == "-m":
        sys.argv, sys.path[:0] = list(rest), [str(Path.cwd())]
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv, sys.path[:0] = ["-c", *rest[1:]], [""]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[:0] = [first, *rest], [str(Path(first).parent)]
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    _run(*_serve(socket.socket(fileno=int(sys.argv[1]))))
