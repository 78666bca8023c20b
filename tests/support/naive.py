"""GRPO as the papers write it: one padded batch, full logits, no packing. It shares no code with rlkit."""

import statistics
from dataclasses import dataclass

import torch


@dataclass
class Row:
    prompt: list
    response: list
    advantage: float = 0.0
    old: list | None = None  # None is on-policy
    weights: torch.Tensor | float = 1.0  # of the policy term, for what another policy sampled


def advantages(rewards):
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    return [(reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6) for reward in rewards]


def distributions(model, rows, temperature):
    """For each row, [response tokens, vocabulary] log-probs."""
    width = max(len(row.prompt) + len(row.response) for row in rows)
    ids, mask = torch.zeros(2, len(rows), width, dtype=torch.long)
    for i, row in enumerate(rows):
        tokens = [*row.prompt, *row.response]
        ids[i, : len(tokens)], mask[i, : len(tokens)] = torch.tensor(tokens), 1
    everything = (model(input_ids=ids, attention_mask=mask).logits / temperature).log_softmax(-1)
    return [everything[i, len(row.prompt) - 1 :][: len(row.response)] for i, row in enumerate(rows)]


def logprobs(model, rows, temperature=1.0):
    pairs = zip(distributions(model, rows, temperature), rows, strict=True)
    return [each[range(len(row.response)), [int(token) for token in row.response]] for each, row in pairs]


def loss(model, rows, aggregator, *, temperature=1.0, clip=(0.2, 0.28), dual=10.0, reference=None, beta=0.0, limit=0):
    by_row = []
    references = logprobs(reference, rows, temperature) if beta else [None] * len(rows)
    for row, new, ref in zip(rows, logprobs(model, rows, temperature), references, strict=True):
        ratio = torch.exp(new - (new.detach() if row.old is None else torch.tensor(row.old)))
        objective = torch.min(ratio * row.advantage, ratio.clip(1 - clip[0], 1 + clip[1]) * row.advantage)
        if dual and row.advantage < 0:
            objective = objective.clip(min=dual * row.advantage)
        objective = objective * row.weights
        if beta:
            objective = objective - beta * (torch.exp(ref.detach() - new) - (ref.detach() - new) - 1)
        by_row.append(-objective)
    return {
        "token_mean": lambda: torch.cat(by_row).mean(),
        "sequence_mean": lambda: torch.stack([row.mean() for row in by_row]).mean(),
        "sequence_sum": lambda: torch.stack([row.sum() for row in by_row]).mean(),
        "constant": lambda: torch.stack([row.sum() / limit for row in by_row]).mean(),
    }[aggregator]()


def gradient(model, total):
    names, parameters = zip(*((n, p) for n, p in model.named_parameters() if p.requires_grad), strict=True)
    return dict(zip(names, torch.autograd.grad(total, parameters), strict=True))


def norm(gradients):
    return torch.cat([grad.double().flatten() for grad in gradients.values()]).norm().item()


def assert_same_gradient(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    assert norm(expected) > 0
    for name, grad in expected.items():
        error = (found[name].cpu() - grad).abs().max()
        assert error <= tolerance * grad.abs().max() + 1e-7 * norm(expected), f"{name} is off by {error}"
