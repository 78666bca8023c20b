"""Moving arrays to a device, and the switches of PyTorch that a run must not inherit."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """On CUDA the host does not wait for the copy. The driver has taken the values by the time that this returns."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def kernel_settings() -> ExitStack:
    """Turn off TF32 and cuDNN's attention, for the whole process, until the result is closed.

    NVIDIA's containers turn TF32 on. It rounds fp32 products to 10 bits, those of the rotary angles too, so sampler
    and learner would differ by about 1e-2. cuDNN's attention builds a plan for every new length.
    """
    cuda, undo = torch.backends.cuda, ExitStack()
    undo.callback(setattr, cuda.matmul, "allow_tf32", cuda.matmul.fp32_precision == "tf32")
    undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
    cuda.matmul.allow_tf32 = False
    cuda.enable_cudnn_sdp(False)
    return undo
