"""Attention over a prefix tree, plugged into the stock model code through transformers' `AttentionInterface`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from rlkit.model.packing import PrefixTree, Segment

IMPLEMENTATION = "rlkit"
BLOCK_TOKENS = 192  # short segments share one masked call up to this size, since each call has a fixed cost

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


@dataclass(frozen=True)
class _Block:
    queries: int
    keys: int  # the ancestors of its first node, then its own nodes
    bias: Tensor | None  # [queries, keys]; None for a single chain, which is plain causal attention


class TreeAttention:
    """Attends block by block: a block's queries against its ancestors' keys and its own."""

    def __init__(self, tree: PrefixTree, device: torch.device, dtype: torch.dtype) -> None:
        self.blocks: list[_Block] = []
        keys = []
        for run in _runs(tree.segments):
            # In depth-first order, every earlier node that a block can see is an ancestor of its first node.
            own = np.arange(run[0].start, run[-1].stop)
            keys.append(seen := np.concatenate([run[0].ancestors, own]))
            bias = None
            if len(run) > 1 or len(seen) > 2 * len(own):
                hidden = torch.as_tensor((seen > own[:, None]) | (own[:, None] >= tree.ends[seen]), device=device)
                bias = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)
            self.blocks.append(_Block(len(own), len(seen), bias))
        self.keys = torch.as_tensor(np.concatenate(keys), device=device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # One gather and a split: a slice for each block would each cost a full-size gradient in the backward pass.
        queries = query.split([block.queries for block in self.blocks], dim=2)
        keys, values = (x.index_select(2, self.keys).split([b.keys for b in self.blocks], dim=2) for x in (key, value))
        parts = zip(self.blocks, queries, keys, values, strict=True)
        return torch.cat([_attend(block, q, k, v, scale) for block, q, k, v in parts], dim=2)


def _attend(block: _Block, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    if block.bias is None:
        # Idle queries in the ancestors' places make it square and causal, which needs no mask in memory.
        idle = block.keys - block.queries
        padded = F.pad(query, (0, 0, idle, 0))
        return F.scaled_dot_product_attention(padded, key, value, is_causal=True, scale=scale, enable_gqa=True)[
            :, :, idle:
        ]
    if query.device.type != "cpu":  # there, the fused kernels do not take a mask and grouped heads together
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    return F.scaled_dot_product_attention(query, key, value, attn_mask=block.bias, scale=scale, enable_gqa=True)


def _runs(segments: list[Segment]) -> list[list[Segment]]:
    runs: list[list[Segment]] = []
    for segment in segments:
        if runs and segment.stop - runs[-1][0].start <= BLOCK_TOKENS:
            runs[-1].append(segment)
        else:
            runs.append([segment])
    return runs
