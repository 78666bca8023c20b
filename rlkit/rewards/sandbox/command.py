"""The command that starts a sandbox, and what it may see."""

import os
import shutil
import site
import sys
import sysconfig
from functools import cache
from importlib.resources import files
from pathlib import Path
from types import CodeType

_INSIDE = "rlkit.rewards.sandbox.inside"
NOBODY = 65534
DISK_BYTES = 64 << 20  # of the temporary folder, which is in memory
# Not all of /usr, in whose src and local folders people keep their own work.
_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo", "/etc/ld.so.cache")
_LINKS = ("/bin", "/lib", "/lib64")  # into /usr, on most systems
ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # so that the order of a set, and so a score, repeats
    "PYTHONDONTWRITEBYTECODE": "1",
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
}


@cache
def program(*names: str) -> dict[str, CodeType]:
    """Modules of `inside/`, the last of which has the `main`."""
    return {f"{_INSIDE}.{name}": compile(_source(name), f"{name}.py", "exec") for name in names}


@cache
def _source(name: str) -> str:
    return (files(_INSIDE) / f"{name}.py").read_text("utf-8")


def python(channel: int) -> list[str]:
    """This interpreter, without what its environment would import as it starts."""
    return [str(Path(sys.executable).resolve()), "-S", "-P", "-c", _source("start"), str(channel)]


@cache
def packages() -> list[str]:
    """The installed packages, which the code may import."""
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [str(Path(folder).resolve()) for folder in (*own, *site.getsitepackages()) if Path(folder).is_dir()]


@cache
def is_root() -> bool:
    """Of the machine itself. No limit on processes applies to that user, so the sandbox then changes to another."""
    return os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]


def bubblewrap(info: int, block: int | None) -> list[str]:
    """It reports the first process's id on `info`. With `block`, it waits on that for the caller to map its users.

    There is no /proc, through which code could look into the other processes, or make namespaces of its own usable.
    """
    if not (found := shutil.which("bwrap")):
        raise FileNotFoundError("bwrap is not on the PATH")
    command = [found, "--unshare-all", "--unshare-user", "--die-with-parent", "--new-session", "--as-pid-1"]
    command += ["--info-fd", str(info), "--hostname", "sandbox", "--cap-drop", "ALL"]
    if block is not None:
        command += ["--userns-block-fd", str(block), "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    return [*command, *_mounts(), "--chdir", "/tmp", "--"]


@cache
def _mounts() -> list[str]:
    def writable(folder: str) -> list[str]:
        return ["--size", str(DISK_BYTES), "--perms", "1777", "--tmpfs", folder]

    mounts = ["--dev", "/dev", *writable("/dev/shm"), "--remount-ro", "/dev", *writable("/tmp")]
    own = [sys.executable, sysconfig.get_path("stdlib"), f"{sys.base_prefix}/lib", *packages()]
    bound: list[Path] = []
    for path in sorted({Path(each).resolve() for each in (*_SYSTEM, *_LINKS, *own) if Path(each).exists()}):
        if not any(path.is_relative_to(other) for other in bound):
            bound.append(path)
    for folder in sorted({parent for path in bound for parent in path.parents} - {Path("/"), Path("/tmp")}):
        mounts += ["--perms", "0755", "--dir", str(folder)]
    for path in bound:
        mounts += ["--ro-bind", str(path), str(path)]
    for link in (link for link in map(Path, _LINKS) if link.is_symlink()):
        mounts += ["--symlink", str(link.resolve()), str(link)]
    return [*mounts, "--remount-ro", "/"]
