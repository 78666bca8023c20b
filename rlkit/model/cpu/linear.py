"""fp32 matrix products on a CPU, where another way beats PyTorch's default.

With AVX-512 the default, MKL, runs at half of oneDNN's rate on an AMD core. On an Intel core it is slow only for the
few rows of a decoding step, since it copies the weights first. Given them in narrow panels, it reads them where they
are, up to three times as fast. Everywhere else nothing changes.
"""

import os
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlkit.core.memory import is_out_of_memory

FEW_ROWS = range(4, 97)
VERY_FEW_ROWS = 12  # above this, the weights are faster as the left operand
PANEL = 32
BAND = 1024  # rows of a product that are added at a time, since the output layer's would take as much memory as it


@cache
def vendor() -> str | None:
    """Of a CPU with AVX-512."""
    cpu = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    if not (cpu.get("avx512_f") and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return None
    return "AMD" if "AMD" in cpu.get("cpu_name", "") else "Intel"


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, for use outside autograd."""
    if not _is_plain(x, weight):
        return F.linear(x, weight, bias)
    return plain_product(x.reshape(-1, x.shape[-1]), weight, bias).contiguous().view(*x.shape[:-1], -1)


def plain_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same for an fp32 matrix on a CPU. The result may lie column by column in memory."""
    (rows, width), (count, rest) = x.shape, divmod(weight.shape[0], PANEL)
    few = rows in FEW_ROWS and weight.is_contiguous()
    if vendor() == "AMD":
        if not few or rows <= VERY_FEW_ROWS:
            return _by_onednn(x, weight, bias)
        found = _by_onednn(weight, x, None).t()
    elif rest or not (few and vendor()):
        return F.linear(x, weight, bias)
    elif rows <= VERY_FEW_ROWS:
        panels = weight.as_strided((count, width, PANEL), (PANEL * width, 1, width))
        found = torch.bmm(x.expand(count, -1, -1), panels).transpose(0, 1).reshape(rows, -1)
    else:
        found = torch.bmm(weight.view(count, PANEL, width), x.t().contiguous().expand(count, -1, -1))
        found = found.as_strided((rows, count * PANEL), (1, rows))
    return found if bias is None else found.add_(bias)


def accumulated(total: Tensor | None, x: Tensor, weight: Tensor) -> Tensor:
    """total + x @ weight.T in fp32. In place where it can be: so large a new tensor is slow to touch."""
    if total is None:
        return product(x, weight).float()
    if vendor() == "AMD" and _is_plain(x, weight):  # oneDNN cannot add in place
        for part, rows in zip(total.split(BAND), x.split(BAND), strict=True):
            part.add_(product(rows, weight))
        return total
    return total.addmm_(x, weight.T) if x.dtype == total.dtype else total.add_(product(x, weight))


@cache
def matrix_rate(device: torch.device, dtype: torch.dtype, seconds: float = 0.1) -> float:
    """The FLOP/s that large matrix products keep up for this long."""
    size, queued = (512, 1) if device.type == "cpu" else (4096, 16)
    x = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    product(x, x)[0, 0].item()  # which waits for the device
    began, count = time.perf_counter(), 0
    while (taken := time.perf_counter() - began) < seconds:
        for _ in range(queued):
            last = product(x, x)
        last[0, 0].item()
        count += queued
    return count * 2 * size**3 / taken


def use_fast_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu and vendor():
            module.__class__ = _FastLinear


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    try:
        return _onednn()(x, weight, bias, "none", [], "")
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return F.linear(x, weight, bias)  # once it has lacked the memory for a kernel, oneDNN makes no more


@cache
def _onednn() -> Callable[..., Tensor]:
    """Its linear layer. It keeps a kernel for each of the last 1,024 shapes, and few of them ever come again."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    return torch.ops.mkldnn._linear_pointwise


def _is_plain(x: Tensor, weight: Tensor) -> bool:
    return x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class _FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            own = vendor() == "AMD" and _is_plain(input, self.weight)
            return (_Product.apply if own else F.linear)(input, self.weight, self.bias)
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
