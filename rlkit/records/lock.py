"""One process to a run's folder."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rlkit.core.errors import ConfigError


@contextmanager
def locked(folder: Path, warn: Callable[[str], None]) -> Iterator[None]:
    """The lock is the kernel's, so it ends with its process however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / ".rlkit.lock").touch()
    lock = FileLock(path, fallback_to_soft=False)  # a soft lock would outlive a process that is killed
    try:
        lock.acquire(blocking=False)
    except Timeout:
        holder = path.read_text(errors="replace").strip() or "another process"
        raise ConfigError(f"output_dir: {folder} is in use by {holder}. Wait, or name another folder.") from None
    except OSError as error:
        warn(f"{folder} cannot be locked ({error.strerror}), so nothing keeps a second run out of it.")
    with suppress(OSError):  # a full disk must not keep anyone from a finished run
        path.write_text(f"process {os.getpid()} on {socket.gethostname()}")
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        lock.release()
