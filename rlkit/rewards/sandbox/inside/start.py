"""The first code in a sandbox. It gives up its rights, sets the limits, and runs the program that it is sent."""

import ctypes
import marshal
import os
import resource
import sys

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, SIGKILL = 1, 4, 9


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
        libc = ctypes.CDLL(None)
        # A change of user undoes the first. The second keeps this process's memory from the ones that it starts.
        if libc.prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0) or libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0):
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
    main = type(sys)("__main__")
    if not given["trusted"]:
        os.close(channel)
    sys.argv, sys.modules["starter"], sys.modules["__main__"] = ["main.py"], sys.modules["__main__"], main
    exec(compile(given["program"], "main.py", "exec"), vars(main))
    if given["trusted"]:
        main.main(channel, receive)


if __name__ == "__main__":
    start(int(sys.argv[1]))
