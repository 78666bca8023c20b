"""Log-probs and entropy from hidden states, without ever holding tokens x vocabulary logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.model.dimensions import ACCELERATOR_FACTOR, CHUNK_LOGITS, KEPT_CHUNKS
from rlkit.model.linear import accumulated, product

CACHED_ROWS = 4


class LogprobHead(nn.Module):
    """Stands in for the output layer. Its parameters are that layer's, so ZeRO-3 gathers them around its call."""

    def __init__(self, output_layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = output_layer.weight, output_layer.bias

    def forward(
        self,
        hidden: Tensor,
        rows: Tensor,
        tokens: Tensor,
        temperature: float,
        dtype: torch.dtype,
        *,
        in_place: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """For each target i, log p(tokens[i]) and the entropy at hidden[rows[i]]. Targets may share a row.

        With `in_place`, the weight's gradient goes straight into its `.grad`.
        """
        bias, kept = None if self.bias is None else self.bias.to(dtype), KEPT_CHUNKS * torch.is_grad_enabled()
        return _Logprobs.apply(hidden.to(dtype), self.weight.to(dtype), bias, rows, tokens, temperature, kept, in_place)


def entropy_of(logprobs: Tensor) -> Tensor:
    """On a CPU a few rows at a time, which stay in its cache."""
    parts = logprobs.split(CACHED_ROWS) if logprobs.is_cpu else [logprobs]
    return -torch.cat([part.exp().mul_(part).sum(-1) for part in parts])


class _Logprobs(torch.autograd.Function):
    """The backward pass makes the logits again, but for those of the first few chunks."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        tokens: Tensor,
        temperature: float,
        kept: int,
        in_place: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.kept, ctx.owner = [], weight if in_place else None
        picked, entropy = (torch.empty(len(rows), dtype=torch.float32, device=hidden.device) for _ in range(2))
        for chunk, targets, logprobs in _chunks(hidden, weight, bias, rows, temperature, []):
            if len(ctx.kept) < kept:
                ctx.kept.append(logprobs)
            picked[targets] = logprobs[rows[targets] - chunk.start, tokens[targets]]
            entropy[targets] = entropy_of(logprobs)[rows[targets] - chunk.start]
        ctx.save_for_backward(hidden, weight, bias, rows, tokens)
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)  # the entropy usually has none
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, tokens = ctx.saved_tensors
        grad = rows.new_zeros(len(rows), dtype=torch.float32) if grad is None else grad / ctx.temperature
        if entropy_grad is not None:
            entropy_grad = grad.new_zeros(len(hidden)).index_add_(0, rows, entropy_grad / ctx.temperature)
        row_grad = grad.new_zeros(len(hidden)).index_add_(0, rows, grad)
        d_hidden, d_weight, d_bias = (
            torch.empty_like(hidden),
            None if ctx.owner is None else ctx.owner.grad,
            grad.new_zeros(len(weight)),
        )
        for chunk, targets, logprobs in _chunks(hidden, weight, bias, rows, ctx.temperature, ctx.kept):
            # d log p(y) / d logits = onehot(y) - p, and d H / d logits = -p (log p + H)
            factor = row_grad[chunk, None]
            if entropy_grad is not None:
                factor = (logprobs + entropy_of(logprobs)[:, None]).mul_(entropy_grad[chunk, None]).add_(factor)
            d_logits = logprobs.exp_().mul_(-factor)
            d_logits.index_put_((rows[targets] - chunk.start, tokens[targets]), grad[targets], accumulate=True)
            if bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = d_logits.to(weight.dtype)
            d_hidden[chunk] = product(d_logits, weight.T)
            if ctx.needs_input_grad[1]:
                d_weight = accumulated(d_weight, d_logits.T, hidden[chunk].T)
        if ctx.owner is not None:
            ctx.owner.grad, d_weight = d_weight, None
        d_weight = None if d_weight is None else d_weight.to(weight.dtype)
        return d_hidden, d_weight, None if bias is None else d_bias.to(bias.dtype), None, None, None, None, None


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, temperature: float, known: list[Tensor]
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each chunk of rows: its slice, the targets that read from it, and its [rows, vocabulary] log-probs."""
    size = max(1, CHUNK_LOGITS * (1 if hidden.is_cpu else ACCELERATOR_FACTOR) // len(weight))
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        if known:
            logprobs = known.pop(0)
        else:
            logits = product(hidden[chunk], weight, bias).float()
            logits = logits if temperature == 1 else logits.div_(temperature)
            logprobs = torch.log_softmax(logits, -1, out=logits if logits.is_cpu else None)
        yield chunk, ((rows >= start) & (rows < chunk.stop)).nonzero()[:, 0], logprobs
