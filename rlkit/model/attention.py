"""Attention over a prefix tree, plugged into the stock model code through transformers' `AttentionInterface`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from rlkit.model.packing import PrefixTree, Segment

IMPLEMENTATION = "rlkit"
BLOCK_TOKENS = 192  # short segments share one masked call up to this size, since each call has a fixed cost
SHORT_KEYS = 512  # up to here the CPU's causal kernel skips nothing
FUSED = ("cuda",)  # devices whose kernels take a causal mask that ends in the lower right corner, without building it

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
    bias: Tensor | None  # [queries, keys]; None for a single chain, which is causal attention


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
            mask_is_cheaper = len(seen) > 2 * len(own) or len(own) < len(seen) <= SHORT_KEYS  # than idle queries
            if len(run) > 1 or (mask_is_cheaper and device.type not in FUSED):
                hidden = torch.as_tensor((seen > own[:, None]) | (own[:, None] >= tree.ends[seen]), device=device)
                bias = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)
            self.blocks.append(_Block(len(own), len(seen), bias))
        self.keys = torch.as_tensor(np.concatenate(keys), device=device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # One gather and a split: a slice for each block would each cost a full-size gradient in the backward pass.
        queries = query.split([block.queries for block in self.blocks], dim=2)
        keys, values = (x.index_select(2, self.keys).split([b.keys for b in self.blocks], dim=2) for x in (key, value))
        parts = zip(self.blocks, queries, keys, values, strict=True)
        # Token by token in memory, as the next layer wants it.
        return torch.cat([_attend(*part, scale).transpose(1, 2) for part in parts], dim=1).transpose(1, 2)


def _attend(block: _Block, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    mask, idle = block.bias, 0
    if query.device.type in FUSED:  # those kernels do not take a mask and grouped heads together
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
        mask = _lower_right(block) if mask is None else mask
    elif mask is None:
        # Idle queries in the ancestors' places make it square and causal, which needs no mask in memory.
        query = F.pad(query, (0, 0, idle := block.keys - block.queries, 0))
    grouped = query.shape[1] != key.shape[1]
    output = F.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
    )
    return output[:, :, idle:] if idle else output


def _lower_right(block: _Block) -> Tensor:
    """Given its lengths at once, PyTorch would allocate a tensor of that size, and never use it."""
    mask = causal_lower_right(1, 1)
    mask.seq_len_q, mask.seq_len_kv = block.queries, block.keys
    return mask


def _runs(segments: list[Segment]) -> list[list[Segment]]:
    runs: list[list[Segment]] = []
    for segment in segments:
        if runs and segment.stop - runs[-1][0].start <= BLOCK_TOKENS:
            runs[-1].append(segment)
        else:
            runs.append([segment])
    return runs
