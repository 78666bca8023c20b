"""The parts of a Llama-style layer as single functions that keep little for the backward pass.

They are for fp32 on a CPU. Each adds its weights' gradients into `.grad` by itself, without a copy in between and
without calling a parameter's hooks, so DeepSpeed cannot use them. Activations are [tokens, features].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlkit.model.cpu.linear import accumulated, plain_product, product


class Affine:
    """Linear layers with one input, as one. Their weights become parts of one tensor, and so do their gradients."""

    def __init__(self, *parts: nn.Linear) -> None:
        self.weights, self.biases = [part.weight for part in parts], [p.bias for p in parts if p.bias is not None]
        self.weight, self.bias = _joined(self.weights), _joined(self.biases) if self.biases else None

    def add_gradients(self, x: Tensor, grad: Tensor) -> None:
        sizes, earlier = [len(weight) for weight in self.weights], self.weights[0].grad
        total = None if earlier is None else earlier.as_strided(self.weight.shape, self.weight.stride())
        for weight, part in zip(self.weights, accumulated(total, grad.T, x.T).split(sizes), strict=True):
            weight.grad = part
        for bias, part in zip(self.biases, grad.sum(0).split(sizes), strict=True) if self.biases else ():
            _add_gradient(bias, part)


class Norm(NamedTuple):
    weight: nn.Parameter
    epsilon: Tensor


def look_up(embeddings: nn.Embedding, tokens: Tensor) -> Tensor:
    return _LookUp.apply(embeddings.weight, embeddings, tokens)


def normed_product(x: Tensor, norm: Norm, layer: Affine) -> Tensor:
    """layer(RMSNorm(x)). It keeps x alone."""
    if torch.is_grad_enabled():
        return _NormedProduct.apply(x, norm, layer, norm.weight)
    return plain_product((x * _inverse_rms(x, norm)).mul_(norm.weight), layer.weight, layer.bias)


def added_product(residual: Tensor, x: Tensor, layer: Affine, *, gated: bool = False) -> Tensor:
    """residual + layer(x). If it is `gated`, x's halves are g and u, and the layer gets silu(g) * u. It keeps x."""
    if torch.is_grad_enabled():
        return _AddedProduct.apply(residual, x, layer, gated)
    if gated:
        gate, up = x.chunk(2, 1)
        x = F.silu(gate, inplace=True).mul_(up)
    return plain_product(x, layer.weight, layer.bias).add_(residual)


def _joined(parameters: Sequence[Tensor]) -> Tensor:
    whole = torch.cat([each.data for each in parameters]) if len(parameters) > 1 else parameters[0].data
    for parameter, part in zip(parameters, whole.split([len(each) for each in parameters]), strict=True):
        parameter.data = part
    return whole


def _inverse_rms(x: Tensor, norm: Norm) -> Tensor:
    size = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    return torch.addcmul(norm.epsilon, size, size, value=1 / x.shape[1]).rsqrt_()


def _add_gradient(parameter: nn.Parameter, gradient: Tensor) -> None:
    parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)


class _LookUp(torch.autograd.Function):
    """PyTorch's own makes a gradient the size of the whole table for each micro-batch."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, embeddings: nn.Embedding, tokens: Tensor) -> Tensor:
        ctx.weight, ctx.tokens, ctx.padding = weight, tokens.flatten(), embeddings.padding_idx
        return embeddings(tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        if ctx.weight.grad is None:
            ctx.weight.grad = torch.zeros_like(ctx.weight)
        learnt = slice(None) if ctx.padding is None else ctx.tokens != ctx.padding  # as in nn.Embedding
        ctx.weight.grad.index_add_(0, ctx.tokens[learnt], grad.flatten(0, -2)[learnt])
        return None, None, None


class _NormedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, layer: Affine, _: Tensor) -> Tensor:
        ctx.norm, ctx.layer = norm, layer
        ctx.save_for_backward(x)
        return normed_product(x, norm, layer).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weight = ctx.saved_tensors, ctx.norm.weight
        unit = x * (inverse := _inverse_rms(x, ctx.norm))
        ctx.layer.add_gradients(normed := unit * weight, grad)
        d_normed = product(grad, ctx.layer.weight.T)
        # With u = x / rms(x) and g its gradient, that of x is (g - u * mean(g * u)) / rms(x).
        both = torch.mul(d_normed, unit, out=normed)
        _add_gradient(weight, both.sum(0))
        d_x = d_normed.mul_(weight).addcmul_(unit, (both @ weight)[:, None], value=-1 / x.shape[1]).mul_(inverse)
        return d_x, None, None, None


class _AddedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor, layer: Affine, gated: bool) -> Tensor:
        ctx.layer, ctx.gated = layer, gated
        ctx.save_for_backward(x)
        if gated:
            gate, up = x.chunk(2, 1)
            x = F.silu(gate).mul_(up)
        return added_product(residual, x, layer).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        d_input = product(grad, ctx.layer.weight.T)
        if not ctx.gated:
            ctx.layer.add_gradients(x, grad)
            return grad, d_input, None, None
        (gate, up), (d_gate, d_up) = x.chunk(2, 1), (d_x := torch.empty_like(x)).chunk(2, 1)
        torch.mul(d_input, opened := F.silu(gate), out=d_up)
        ctx.layer.add_gradients(opened.mul_(up), grad)
        torch.ops.aten.silu_backward.grad_input(d_input.mul_(up), gate, grad_input=d_gate)
        return grad, d_x, None, None
