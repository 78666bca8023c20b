"""One process to a run's folder."""

import errno
import fcntl
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlkit.core.errors import ConfigError

NAME = ".rlkit.lock"


@contextmanager
def locked(folder: Path, warn: Callable[[str], None]) -> Iterator[None]:
    """A POSIX lock: it ends with its process however that ends, no forked child inherits it, and NFS honours it."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / NAME
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                holder = file.read().decode(errors="replace").strip() or "another process"
                raise ConfigError(
                    f"output_dir: {folder} is in use by {holder}. Wait, or name another folder."
                ) from None
            warn(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")
        if os.fstat(file.fileno()).st_nlink:
            with suppress(OSError):  # a full disk must not keep anyone from a finished run
                file.write(f"process {os.getpid()} on {socket.gethostname()}".ljust(100).encode())
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return
    with locked(folder, warn):  # its last holder has just removed that file
        yield
