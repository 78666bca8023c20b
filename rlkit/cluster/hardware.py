"""The machines that a run may use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from rlkit.cluster.process import usable_cores
from rlkit.core.errors import ConfigError


@dataclass(frozen=True)
class Node:
    name: str
    cores: int
    gpus: int
    gpu_bytes: int | None = None  # of each

    def __str__(self) -> str:
        return f"{self.name} with {self.cores} CPU cores and {self.gpus} GPUs"


def this_machine() -> Node:
    import torch

    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    memory = min((torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus), default=None)
    return Node("this machine", usable_cores(), len(gpus), memory)


def find_device(name: str, key: str) -> str:
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return "cpu" if accelerator is None else accelerator.type
    count = 0 if accelerator is None else torch.accelerator.device_count()
    known = ["cpu"] + ([accelerator.type, *(f"{accelerator.type}:{i}" for i in range(count))] if accelerator else [])
    if name not in known:
        raise ConfigError(f"{key}: PyTorch sees no '{name}' here. Choose from: auto, {', '.join(known)}.")
    return name


def best_precision(device: str) -> Literal["fp32", "bf16"]:
    import torch

    return "bf16" if device.startswith("cuda") and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def free_memory(device: str) -> int | None:
    """Bytes that are free on one of this machine's devices, if it says."""
    import torch

    kind = torch.device(device).type
    if kind in ("cuda", "xpu"):
        return torch.get_device_module(kind).mem_get_info(device)[0]
    if kind not in ("cpu", "mps"):
        return None
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    available = psutil.virtual_memory().available
    return available if limit == "max" else min(available, int(limit))
