"""The environment of a process that runs a model, and the ending of others."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def with_descendants(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process, *process.children(recursive=True)]
    return found


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def network_environment(address: str) -> dict[str, str]:
    """For a worker on the node with this address. Unasked, gloo goes by the host's name, which is often loopback."""
    interfaces = [name for name, own in psutil.net_if_addrs().items() if any(each.address == address for each in own)]
    wanted = {"VLLM_HOST_IP": address, "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    wanted |= {"GLOO_SOCKET_IFNAME": interfaces[0]} if interfaces else {}
    return {name: value for name, value in wanted.items() if name not in os.environ}


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of a block."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
