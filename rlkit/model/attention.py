"""Attention over a prefix tree, plugged into the stock model code through transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from rlkit.model.device import upload
from rlkit.model.gpu.kernels import Bounds, VarlenKernel
from rlkit.model.packing import Indices, NodeMask, PrefixTree, Segment

IMPLEMENTATION = "rlkit"
BLOCK_TOKENS = 192  # short segments share one masked call up to this size, since each call has a fixed cost
SHORT_KEYS = 512  # up to here the CPU's causal kernel skips nothing

# (layer, query, key, value, scale) -> output. Tensors are [batch, heads, tokens, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def _delegate(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    """The model hands each layer's attention to the `attend` that its forward was given."""
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise NotImplementedError("its attention has a soft cap or sinks")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    output = attend(module.layer_idx, query.to(value.dtype), key.to(value.dtype), value, scale)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _delegate)


def tree_attention(
    tree: PrefixTree,
    device: torch.device,
    dtype: torch.dtype,
    kernel: VarlenKernel | None = None,
    queried: NodeMask | None = None,
) -> Attend:
    """It takes keys and values for every node, and queries for the `queried` ones, which end their segments."""
    queried = np.ones(len(tree.tokens), dtype=bool) if queried is None else queried
    return VarlenAttention(tree, queried, device, kernel) if kernel else BlockAttention(tree, queried, device, dtype)


class VarlenAttention:
    """One call for the whole tree. Each segment is a sequence, whose keys are its ancestors' and then its own."""

    def __init__(self, tree: PrefixTree, queried: NodeMask, device: torch.device, kernel: VarlenKernel) -> None:
        queries, keys = zip(*_nodes([[segment] for segment in tree.segments], queried), strict=True)
        lengths = np.array([[0, *map(len, queries)], [0, *map(len, keys)]])
        self.bounds = Bounds(*upload(lengths.cumsum(1), device, torch.int32), *lengths.max(1).tolist())
        self.keys, self.kernel = upload(np.concatenate(keys), device), kernel

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        by_token = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        return _Gathered.apply(*by_token, self, scale).transpose(0, 1)[None]

    def gathered(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.keys)


class _Gathered(torch.autograd.Function):
    """A prompt's keys are gathered once for each reply. These copies are made again in the backward pass, not kept."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: VarlenAttention, scale: float) -> Tensor:
        query = query.contiguous()
        output, *kept = tree.kernel.forward(query, tree.gathered(key), tree.gathered(value), tree.bounds, scale)
        ctx.tree, ctx.scale = tree, scale
        ctx.save_for_backward(query, key, value, output, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tree, (query, key, value, *kept) = ctx.tree, ctx.saved_tensors
        d_query, d_key, d_value = tree.kernel.backward(
            grad.contiguous(), query, tree.gathered(key), tree.gathered(value), kept, tree.bounds, ctx.scale
        )

        def summed(copies: Tensor, like: Tensor) -> Tensor:
            """In fp32, since bf16 would lose the later replies' share of a prompt's gradient."""
            return like.new_zeros(like.shape, dtype=torch.float32).index_add_(0, tree.keys, copies.float())

        return d_query, summed(d_key, key).to(key.dtype), summed(d_value, value).to(value.dtype), None, None


@dataclass(frozen=True)
class _Block:
    queries: int
    keys: int  # the ancestors of its first node, then its own nodes
    bias: Tensor | None  # [queries, keys]; None for a single chain, which is causal attention


class BlockAttention:
    """For a device with no variable-length kernel: a call for each block of segments."""

    def __init__(self, tree: PrefixTree, queried: NodeMask, device: torch.device, dtype: torch.dtype) -> None:
        self.blocks: list[_Block] = []
        keys = []
        for own, seen in _nodes(_runs(tree.segments), queried):
            keys.append(seen)
            is_chain = own[-1] == seen[-1] and own[-1] - own[0] < len(own) and tree.ends[seen].min() > own[-1]
            mask_is_cheaper = len(seen) > 2 * len(own) or len(own) < len(seen) <= SHORT_KEYS  # than idle queries
            bias = None
            if mask_is_cheaper or not is_chain:
                hidden = upload((seen > own[:, None]) | (own[:, None] >= tree.ends[seen]), device, torch.bool)
                bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self.blocks.append(_Block(len(own), len(seen), bias))
        self.keys = upload(np.concatenate(keys), device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # One gather and a split: a slice for each block would each cost a full-size gradient in the backward pass.
        queries = query.split([block.queries for block in self.blocks], dim=2)
        keys, values = (x.index_select(2, self.keys).split([b.keys for b in self.blocks], dim=2) for x in (key, value))
        parts = zip(self.blocks, queries, keys, values, strict=True)
        # Token by token in memory, as the next layer wants it.
        return torch.cat([_attend(*part, scale).transpose(1, 2) for part in parts], dim=1).transpose(1, 2)


def _attend(block: _Block, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    idle = 0
    if block.bias is None:
        # Idle queries in the ancestors' places make it square and causal, which needs no mask in memory.
        query = F.pad(query, (0, 0, idle := block.keys - block.queries, 0))
    if not query.is_cpu:  # there, grouped heads with a mask or in fp32 would hold all the scores in memory
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    grouped = query.shape[1] != key.shape[1]
    output = F.scaled_dot_product_attention(
        query, key, value, attn_mask=block.bias, is_causal=block.bias is None, scale=scale, enable_gqa=grouped
    )
    return output[:, :, idle:] if idle else output


def _nodes(runs: list[list[Segment]], queried: NodeMask) -> Iterator[tuple[Indices, Indices]]:
    """For each run of segments that has queries: their nodes, and the nodes that they may see."""
    for run in runs:
        # In depth-first order, every earlier node that a run can see is an ancestor of its first node.
        own = np.arange(run[0].start, run[-1].stop)
        if queried[own].any():
            yield own[queried[own]], np.concatenate([run[0].ancestors, own])


def _runs(segments: list[Segment]) -> list[list[Segment]]:
    runs: list[list[Segment]] = []
    for segment in segments:
        if runs and segment.stop - runs[-1][0].start <= BLOCK_TOKENS:
            runs[-1].append(segment)
        else:
            runs.append([segment])
    return runs
