"""One sandbox, from its start to the end of its last process, with the limits that are watched from outside."""

import json
import marshal
import math
import os
import selectors
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, Literal

import psutil

from rlkit.rewards.sandbox import command

Kind = Literal["bubblewrap", "container"]
Program = str | dict[str, CodeType]  # a model's text, or trusted modules from `command.program`
MAX_PROCESSES = 32  # threads included
MAX_OUTPUT = 4 << 20  # bytes, of standard output and error together
START_SECONDS = 60
MOST_DELAY = 4  # times its limit, for which a process may have waited for a core without that counting
_places = threading.Semaphore(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


class SandboxFault(Exception):
    """The sandbox has failed, and not the code in it."""


@dataclass(frozen=True)
class Outcome:
    stdout: str
    stderr: str
    status: int | None  # None if it was stopped
    exceeded: Literal["time", "output"] | None


class Process:
    """A trusted program has a `main(channel, receive)`. It writes lines to `channel`, and receives messages."""

    def __init__(self, child: subprocess.Popen[bytes], channel: socket.socket) -> None:
        self.child, self.channel, self.first = child, channel, child.pid
        self.exceeded: Literal["time", "output"] | None = None
        self._read: dict[Any, bytearray] = {each: bytearray() for each in (channel, child.stdout, child.stderr)}
        self._open = set(self._read)

    def send(self, message: object) -> None:
        data = marshal.dumps(message)  # type: ignore[arg-type]
        with suppress(ConnectionError):  # it has ended, which the next read shows
            self.channel.sendall(len(data).to_bytes(8, "big") + data)

    def line(self, seconds: float) -> str | None:
        """The program's next one. None if it has ended or exceeded a limit."""
        received = self._read[self.channel]
        self._wait(lambda: b"\n" in received or self.channel not in self._open, seconds)
        line, ended, received[:] = received.partition(b"\n")
        return line.decode(errors="replace") if ended else None

    def outcome(self, seconds: float) -> Outcome:
        self._wait(lambda: not self._open and self.child.poll() is not None, seconds)
        stdout, stderr = (self._read[each].decode(errors="replace") for each in (self.child.stdout, self.child.stderr))
        return Outcome(stdout, stderr, self.child.poll(), self.exceeded)

    def forget_output(self) -> None:
        """So that it no longer counts against the limit."""
        for stream in (self.child.stdout, self.child.stderr):
            self._read[stream].clear()

    def fault(self, what: str) -> SandboxFault:
        lines = self.outcome(1).stderr.strip().splitlines()
        return SandboxFault(f"{what} ({lines[-1][:300] if lines else 'it gave no reason'})")

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> None:
        """The time for which it has waited for a core does not count, or a busy machine would fail right code."""
        began, limit = time.monotonic(), seconds
        with selectors.DefaultSelector() as selector:
            for stream in self._open:
                selector.register(stream, selectors.EVENT_READ)
            while not (is_done() or self.exceeded):
                if (left := began + limit - time.monotonic()) <= 0:
                    limit = seconds + min(self._delay(), MOST_DELAY * seconds)
                    left = began + limit - time.monotonic()
                # After the limit too, since this thread may itself have been kept from reading.
                ready = selector.select(min(max(left, 0), 1 if self._open else 0.001))
                for key, _ in ready:
                    if not self._take(key.fileobj):
                        selector.unregister(key.fileobj)
                if sum(map(len, self._read.values())) > MAX_OUTPUT:
                    self.exceeded = "output"
                elif left <= 0 and not is_done() and (not ready or left < -seconds):
                    self.exceeded = "time"

    def _take(self, stream: Any) -> bool:
        with suppress(ConnectionError):
            if data := os.read(stream.fileno(), 1 << 16):
                self._read[stream] += data
                return True
        self._open.remove(stream)
        return False

    def _delay(self) -> float:
        delays = [0.0]
        with suppress(psutil.Error):
            for each in (first := psutil.Process(self.first), *first.children()):
                with suppress(OSError):
                    delays.append(int(Path(f"/proc/{each.pid}/schedstat").read_text().split()[1]) / 1e9)
        return sum(delays)


@dataclass(frozen=True)
class Sandbox:
    """`container` is for a user who has isolated the whole run. It keeps the limits on time, memory and output."""

    kind: Kind = "bubblewrap"
    seconds: float = 10
    memory_mib: int = 1024  # for each process

    def check(self) -> None:
        """Raise `ValueError`, with the remedy, unless it can run code."""
        if problem := _problem(self.kind, os.environ.get("PATH")):
            raise ValueError(
                f"the sandbox for the model's code cannot start: {problem}. It needs Linux, bubblewrap 0.7 or later "
                "(`apt install bubblewrap`, or conda-forge's), and user namespaces, which Docker denies by default. "
                "If the whole run is already in a container that the code may do anything to, set this component's "
                "parameter sandbox=container."
            )

    def run(self, program: str, stdin: str = "") -> Outcome:
        with self.alone(program, stdin) as process:
            return process.outcome(self.seconds)

    @contextmanager
    def alone(self, program: Program, stdin: str = "") -> Iterator[Process]:
        """No more of these run at once than there are cores. One that is being ended only waits for the kernel."""
        with ExitStack() as stack, _places:
            yield stack.enter_context(self.started(program, stdin))

    @contextmanager
    def started(self, program: Program, stdin: str = "", *, lasting: bool = False) -> Iterator[Process]:
        """It ends with this block, and with the thread that has started it."""
        limits = {"RLIMIT_AS": self.memory_mib << 20, "RLIMIT_FSIZE": command.DISK_BYTES, "RLIMIT_CORE": 0}
        limits["RLIMIT_NOFILE"] = 64
        if not lasting:  # in case nobody is left to end it
            limits["RLIMIT_CPU"] = math.ceil(self.seconds) + 5
        if isolated := self.kind == "bubblewrap":
            limits["RLIMIT_NPROC"] = MAX_PROCESSES
        with ExitStack() as stack:
            try:
                process = self._launch(stack, stdin)
                user = command.NOBODY if isolated and command.is_root() else None
                given = {"program": program, "limits": limits, "user": user}
                process.send(given | {"packages": command.packages()})
            except OSError as error:
                raise SandboxFault(str(error)) from None
            if process.line(START_SECONDS) != "ready":
                raise process.fault("it did not start")
            yield process

    def _launch(self, stack: ExitStack, stdin: str) -> Process:
        ours, theirs = map(stack.enter_context, socket.socketpair())
        ours.settimeout(START_SECONDS)
        source = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        source.write(stdin.encode(errors="replace"))
        source.seek(0)

        def start(prefix: list[str], home: str, *descriptors: int) -> Process:
            child = subprocess.Popen(
                [*prefix, *command.python(theirs.fileno())],
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(theirs.fileno(), *descriptors),
                env=command.ENVIRONMENT | {"HOME": home, "TMPDIR": home},
                cwd="/" if prefix else home,
                start_new_session=True,  # so that Ctrl-C does not pass for the code's own failure
            )
            theirs.close()
            stack.enter_context(child)
            stack.callback(self._end, process := Process(child, ours))
            return process

        if self.kind == "container":
            return start([], stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (info, reporting), (unblock, blocking) = (map(stack.enter_context, socket.socketpair()) for _ in range(2))
        block = blocking.fileno() if command.is_root() else None
        process = start(
            command.bubblewrap(reporting.fileno(), block), "/tmp", *filter(None, [reporting.fileno(), block])
        )
        reporting.close()
        info.settimeout(START_SECONDS)
        with info.makefile("rb") as file:
            reported = file.read()
        if not reported:
            raise process.fault("it did not start")
        process.first = json.loads(reported)["child-pid"]
        if block is not None:
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{process.first}/{name}").write_text(f"0 0 1\n{command.NOBODY} {command.NOBODY} 1\n")
            unblock.send(b"1")
            unblock.close()
        return process

    def _end(self, process: Process) -> None:
        """With the first process of a namespace, the kernel ends all the others before bubblewrap returns."""
        with suppress(ProcessLookupError):
            if self.kind == "container":
                os.killpg(process.first, signal.SIGKILL)
            elif process.child.poll() is None:
                os.kill(process.first, signal.SIGKILL)
        try:
            process.child.communicate(timeout=5)  # which notices the end sooner than `wait`
        except subprocess.TimeoutExpired:  # bubblewrap itself is still waiting to be unblocked
            process.child.kill()


@cache
def _problem(kind: Kind, path: str | None) -> str | None:
    try:
        outcome = Sandbox(kind).run("import json; print(json.dumps(6 * 7))")
    except SandboxFault as fault:
        return str(fault)
    return None if outcome.stdout == "42\n" else f"Python fails in it ({outcome.stderr.strip()[-300:]})"
