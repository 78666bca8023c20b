"""The first code in a sandbox. It gives up its rights, sets the limits, and runs the program that it is sent."""

import _ctypes
import builtins
import io
import marshal
import os
import resource
import sys

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, SIGKILL = 1, 4, 9
STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}


def start(channel: int) -> None:
    def receive() -> object:
        """Never more than one message, so a process that is forked now has seen none of the later ones."""
        return marshal.loads(exactly(int.from_bytes(exactly(8), "big")))

    def exactly(size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (piece := os.read(channel, size - len(data))):
                os._exit(0)
            data += piece
        return bytes(data)

    given = receive()
    assert isinstance(given, dict)
    if user := given["user"]:
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    if sys.platform == "linux":
        prctl = _ctypes.dlsym(_ctypes.dlopen(None), "prctl")  # type: ignore[attr-defined,arg-type]
        # A change of user undoes the first. The second keeps this process's memory from the ones that it starts.
        for option in ((PR_SET_PDEATHSIG, SIGKILL), (PR_SET_DUMPABLE, 0)):
            if _ctypes.call_function(prctl, (*option, 0, 0, 0)):
                raise OSError("prctl failed")
    for name, most in given["limits"].items():
        kind = getattr(resource, name)
        ceiling = resource.getrlimit(kind)[1]
        most = most if ceiling == resource.RLIM_INFINITY else min(most, ceiling)
        resource.setrlimit(kind, (most, most))
    sys.path += given["packages"]
    import site

    site.setquit()  # `exit` and `quit`
    os.write(channel, b"ready\n")
    sys.argv, sys.modules["starter"] = ["main.py"], sys.modules["__main__"]
    if isinstance(program := given["program"], str):  # the model's own
        os.close(channel)
        builtins.open = open_without_proc  # type: ignore[assignment]
        program = {"__main__": compile(program, "main.py", "exec")}
    for name, code in program.items():
        module = sys.modules[name] = type(sys)(name)
        exec(code, vars(module))
    if program is given["program"]:
        module.main(channel, receive)


def open_without_proc(file: object, *arguments: object, **keywords: object) -> object:
    """/dev/stdin and its like are links into /proc."""
    number = STREAMS.get(file) if isinstance(file, str) else None
    return io.open(file if number is None else os.dup(number), *arguments, **keywords)  # type: ignore[call-overload]  # noqa: UP020


if __name__ == "__main__":
    start(int(sys.argv[1]))
