"""A vLLM platform plugin that runs the standard wheel on a CPU. vLLM's makers do not support this combination."""


def platform() -> str | None:
    """vLLM asks each plugin for a platform. This one steps aside where there is a GPU."""
    import torch

    return None if torch.cuda.is_available() else "rlkit_vllm_cpu.cpu.CompiledCpuPlatform"
