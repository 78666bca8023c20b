"""The command line."""

import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import psutil

from rlkit.cluster.process import kill_all
from rlkit.core.errors import Interrupted
from rlkit.launch.entry import launch
from rlkit.records.terminal import exit_on_error

SHOW_CURSOR = b"\x1b[?25h\n"


def main() -> None:
    signal.signal(signal.SIGINT, lambda number, _: _exit_at_once(128 + number))
    try:
        with exit_on_error():
            sys.exit(launch(sys.argv[1:]))
    except Interrupted as interruption:
        _exit_at_once(interruption.exit_status)


def _exit_at_once(status: int) -> NoReturn:
    """Python's own exit would wait for a reward's threads, and leave their processes."""
    kill_all(psutil.Process().children(recursive=True))
    with suppress(OSError, RuntimeError):
        if sys.stdout.isatty():
            os.write(1, SHOW_CURSOR)
        sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
