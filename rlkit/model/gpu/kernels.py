"""The innermost attention calls, in which a GPU differs from a CPU. `kernel_checks.py` tries each before it is used.

They call the operators beneath `torch.nn.attention.varlen`. That function takes neither grouped heads nor a partly
filled cache in PyTorch 2.11, and may choose cuDNN in 2.14. The operators are the same in all these versions.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
_CAUSAL_FROM_LOWER_RIGHT = 2  # the memory-efficient kernel's number for that mask


class Bounds(NamedTuple):
    """Where each sequence lies in a packed tensor: cumulative int32 lengths, and the longest."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class FlashKernel:
    """For bf16 from Ampere on, with heads of up to 256. It reads grouped keys where they are."""

    name = "FlashAttention"

    def forward(self, query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, scale: float) -> tuple[Tensor, ...]:
        return aten._flash_attention_forward(query, key, value, *bounds, 0.0, True, False, scale=scale)[:4]

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, kept: list[Tensor], bounds: Bounds, scale: float
    ) -> tuple[Tensor, ...]:
        output, logsumexp, *randomness = kept
        return aten._flash_attention_backward(
            grad, query, key, value, output, logsumexp, *bounds, 0.0, True, *randomness, scale=scale
        )


class EfficientKernel:
    """For fp32, and whatever else FlashAttention refuses. It needs a copy of the keys for each query head."""

    name = "memory-efficient attention"

    def forward(self, query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, scale: float) -> tuple[Tensor, ...]:
        output, logsumexp, seed, offset, *_ = aten._efficient_attention_forward(
            *self._ungrouped(query, key, value), None, *bounds, 0.0, _CAUSAL_FROM_LOWER_RIGHT, True, scale=scale
        )
        return output[0], logsumexp, seed, offset

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, kept: list[Tensor], bounds: Bounds, scale: float
    ) -> tuple[Tensor, ...]:
        output, logsumexp, seed, offset = kept
        tensors = grad[None], *self._ungrouped(query, key, value), None, output[None]
        d_query, d_key, d_value, _ = aten._efficient_attention_backward(
            *tensors, *bounds, logsumexp, 0.0, seed, offset, _CAUSAL_FROM_LOWER_RIGHT, False, scale=scale
        )
        return d_query[0], *(d[0].unflatten(1, (key.shape[1], -1)).sum(2) for d in (d_key, d_value))

    def _ungrouped(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        copies = query.shape[1] // key.shape[1]
        return query[None], *(x.repeat_interleave(copies, dim=1)[None] for x in (key, value))


# Causal attention in which each sequence's last query sees all its keys. Tensors are [tokens, heads, size]. `forward`
# returns the output and then whatever else `backward` needs. `backward` returns the gradients of query, key and value.
VarlenKernel = FlashKernel | EfficientKernel

# Attention of [slots, queries, size] to the start of each slot of [slots, room, size] keys and values, with fp32
# scores: (query, key, value, scale) -> the output, and the scores' log-sum-exp as [slots, queries, 1].
SlotAttention = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
# Makes one from the number of tokens in each slot, which is at least 1, and the room.
SlotKernel = Callable[[Tensor, int], SlotAttention]


def plain_slots(used: Tensor, room: int) -> SlotAttention:
    """On any device. It reads the whole room, so what lies beyond a slot's tokens must be finite."""
    unused = torch.arange(room, device=used.device) >= used[None, :, None, None]
    bias = torch.zeros_like(unused, dtype=torch.float32).masked_fill_(unused, -torch.inf)

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        if query.is_cpu and key.shape == value.shape:  # the same in one call
            output, logsumexp = torch._scaled_dot_product_flash_attention_for_cpu(
                query.contiguous()[None], key[None], value[None], attn_mask=bias, scale=scale
            )
            return output[0], logsumexp[0, :, :, None]
        scores = torch.baddbmm(bias[0], query.float(), key.float().mT, alpha=scale)
        weights = scores.softmax(-1)
        logsumexp = scores.amax(-1, keepdim=True).sub_(weights.amax(-1, keepdim=True).log_())
        return weights.to(value.dtype).bmm(value), logsumexp

    return attend


def flash_slots(used: Tensor, room: int) -> SlotAttention:
    """A slot is a sequence of one token, whose query heads share one key head.

    The kernel then divides a long slot among its processors, and reads only the tokens that are in use.
    """
    starts = torch.arange(len(used) + 1, dtype=torch.int32, device=used.device)
    bounds, used = Bounds(starts, starts * room, 1, room), used.int()

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        key, value = (x.view(-1, 1, x.shape[2]) for x in (key, value))
        output, logsumexp, *_ = aten._flash_attention_forward(
            query, key, value, *bounds, 0.0, False, False, scale=scale, seqused_k=used
        )
        return output, logsumexp.T[..., None]

    return attend
