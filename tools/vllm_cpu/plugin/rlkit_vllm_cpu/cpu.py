"""vLLM's CPU platform, with kernels that were compiled on this machine."""

from importlib.resources import files

import torch
from vllm.platforms import cpu, interface


class CompiledCpuPlatform(cpu.CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        torch.ops.load_library(str(files(__package__) / "kernels.so"))

    @classmethod
    def get_cpu_architecture(cls) -> interface.CpuArchEnum:
        """On x86 vLLM would choose a model runner that needs Triton for CPUs, so this does not admit to x86."""
        return interface.CpuArchEnum.OTHER
