"""The parts of a Llama-style layer as single functions that keep little for the backward pass.

They are for fp32 on a CPU. Each adds its weights' gradients into `.grad` by itself, without a copy in between and
without calling a parameter's hooks, so DeepSpeed cannot use them. Activations are [tokens, features].
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlkit.model.linear import accumulated, plain_product, product


class Affine(NamedTuple):
    weight: nn.Parameter
    bias: nn.Parameter | None


class Norm(NamedTuple):
    weight: nn.Parameter
    epsilon: Tensor


def look_up(embeddings: nn.Embedding, tokens: Tensor) -> Tensor:
    return _LookUp.apply(embeddings.weight, embeddings, tokens)


def normed_products(x: Tensor, norm: Norm, layers: tuple[Affine, ...]) -> tuple[Tensor, ...]:
    """Each layer of RMSNorm(x). It keeps x alone."""
    if torch.is_grad_enabled():
        return _NormedProducts.apply(x, norm, layers, norm.weight)
    return _normed_products(x, norm, layers, None)


def added_product(residual: Tensor, x: Tensor, gate: Tensor | None, layer: Affine) -> Tensor:
    """residual + layer(x * silu(gate)), or without a gate, residual + layer(x). It keeps x and the gate."""
    if torch.is_grad_enabled():
        return _AddedProduct.apply(residual, x, gate, layer)
    return plain_product(x if gate is None else F.silu(gate).mul_(x), *layer).add_(residual)


def _normed_products(x: Tensor, norm: Norm, layers: tuple[Affine, ...], spare: Tensor | None) -> tuple[Tensor, ...]:
    normed = torch.mul(x, _inverse_rms(x, norm), out=spare).mul_(norm.weight)
    return tuple(plain_product(normed, *layer) for layer in layers)


def _spare(like: Tensor) -> Tensor:
    """A little too large: glibc cannot fit an aligned block into the hole that one of the same size has left."""
    return like.new_empty(like.shape[0] + 1, like.shape[1])[:-1]


def _inverse_rms(x: Tensor, norm: Norm) -> Tensor:
    size = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    return torch.addcmul(norm.epsilon, size, size, value=1 / x.shape[1]).rsqrt_()


def _add_gradient(parameter: nn.Parameter, gradient: Tensor) -> None:
    parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)


def _add_gradients(layer: Affine, x: Tensor, grad: Tensor) -> None:
    layer.weight.grad = accumulated(layer.weight.grad, grad.T, x.T)
    if layer.bias is not None:
        _add_gradient(layer.bias, grad.sum(0))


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


class _NormedProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, layers: tuple[Affine, ...], _: Tensor) -> tuple[Tensor, ...]:
        ctx.norm, ctx.layers = norm, layers
        ctx.save_for_backward(x)
        return tuple(found.contiguous() for found in _normed_products(x, norm, layers, _spare(x)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weight = ctx.saved_tensors, ctx.norm.weight
        unit = x * (inverse := _inverse_rms(x, ctx.norm))
        normed, d_normed = unit * weight, None
        for layer, grad in zip(ctx.layers, grads, strict=True):
            _add_gradients(layer, normed, grad)
            d_normed = accumulated(d_normed, grad, layer.weight.T)
        assert d_normed is not None
        # With u = x / rms(x) and g its gradient, that of x is (g - u * mean(g * u)) / rms(x).
        both = torch.mul(d_normed, unit, out=normed)
        _add_gradient(weight, both.sum(0))
        d_x = d_normed.mul_(weight).addcmul_(unit, (both @ weight)[:, None], value=-1 / x.shape[1]).mul_(inverse)
        return d_x, None, None, None


class _AddedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor, gate: Tensor | None, layer: Affine) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x, gate)
        gated = x if gate is None else torch.ops.aten.silu.out(gate, out=_spare(gate)).mul_(x)
        return added_product(residual, gated, None, layer).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate = ctx.saved_tensors
        d_input = product(grad, ctx.layer.weight.T)
        if gate is None:
            _add_gradients(ctx.layer, x, grad)
            return grad, d_input, None, None
        opened = F.silu(gate)
        _add_gradients(ctx.layer, spare := opened * x, grad)
        d_gate = torch.ops.aten.silu_backward.grad_input(torch.mul(d_input, x, out=spare), gate, grad_input=spare)
        return grad, d_input.mul_(opened), d_gate, None
