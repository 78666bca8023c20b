"""The machines that a run may use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from rlkit.cluster.process import usable_cores
from rlkit.core.errors import ConfigError
from rlkit.core.memory import first_sentences


@dataclass(frozen=True)
class Node:
    name: str
    cores: int
    gpus: int
    gpu_bytes: int | None = None  # of each
    host_bytes: int | None = None  # that are free

    def __str__(self) -> str:
        return f"{self.name} with {self.cores} CPU cores and {self.gpus} GPUs"


def this_machine() -> Node:
    import torch

    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    memory = min((torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus), default=None)
    return Node("this machine", usable_cores(), len(gpus), memory, free_memory("cpu"))


def cuda_problem() -> str | None:
    """Why PyTorch cannot use GPUs that the driver lists. It then reports no GPU at all."""
    import torch

    if torch.cuda.is_available() or not torch.cuda.device_count():
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"This machine has a GPU, but PyTorch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use "
            f"it ({first_sentences(error)}). Update the NVIDIA driver, or install a PyTorch that is built for the CUDA "
            "version that nvidia-smi shows."
        )
    return None


def find_device(name: str, key: str) -> str:
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return "cpu" if accelerator is None else accelerator.type
    count = 0 if accelerator is None else torch.accelerator.device_count()
    known = ["cpu"] + ([accelerator.type, *(f"{accelerator.type}:{i}" for i in range(count))] if accelerator else [])
    if name not in known:
        problem = cuda_problem() if name.startswith("cuda") else None
        remedy = problem or f"Choose from: auto, {', '.join(known)}."
        raise ConfigError(f"{key}: PyTorch sees no '{name}' here. {remedy}")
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
