"""fp32 matrix products through oneDNN, on CPUs where it beats PyTorch's default.

With AVX-512 the default, MKL, runs at half of oneDNN's rate on an AMD core. On an Intel core it is the slower only for
the few rows of a decoding step. Everywhere else nothing changes.
"""

import sys
import time
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INTEL_ROWS = range(8, 49)


@cache
def onednn_rows() -> range:
    """The numbers of rows for which oneDNN is used."""
    cpu = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    if not (cpu.get("avx512_f") and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return range(0)
    return range(1, sys.maxsize) if "AMD" in cpu.get("cpu_name", "") else INTEL_ROWS


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, for use outside autograd."""
    if _applies(x, weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


@cache
def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s of a few large matrix products."""
    size, times = 512 if device.type == "cpu" else 4096, []
    x = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    for _ in range(6):
        began = time.perf_counter()
        product(x, x)[0, 0].item()  # which waits for the device
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def use_fast_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu and onednn_rows():
            module.__class__ = _FastLinear


def _applies(x: Tensor, weight: Tensor) -> bool:
    plain_fp32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and plain_fp32 and x.numel() // x.shape[-1] in onednn_rows()


class _FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return (_Product.apply if _applies(input, self.weight) else F.linear)(input, self.weight, self.bias)
        return product(input, self.weight, self.bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            product(rows.contiguous(), weight.T).view(x.shape) if needs_x else None,
            product(rows.T, x.reshape(-1, x.shape[-1]).contiguous().T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )
