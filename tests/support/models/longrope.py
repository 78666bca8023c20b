"""A tiny Phi-3 with LongRoPE, and its log-probs by plain transformers, one sequence at a time."""

import torch

from tests.support import naive
from tests.support.models import tiny

SWITCH = 24
LONG_FACTORS = [1 + index / 2 for index in range(16)]


def make_model(folder, short_factors=(1.0,) * 16, **config):
    rope = {"rope_type": "longrope", "short_factor": list(short_factors), "long_factor": LONG_FACTORS}
    own = {"original_max_position_embeddings": SWITCH, "num_attention_heads": 2, "pad_token_id": tiny.EOS}
    return tiny.make_model(folder, "phi3", rope_parameters=rope | {"rope_theta": 100.0}, **own, **config)


def logprobs(model, row, temperature=1.0):
    """Each token from a forward pass over its own context and nothing else."""
    tokens = [*row.prompt, *row.response]
    logits = [model(torch.tensor([tokens[:end]])).logits[0, -1] for end in range(len(row.prompt), len(tokens))]
    return (torch.stack(logits) / temperature).log_softmax(-1)[range(len(row.response)), row.response]


# Short throughout, crossing the switch, beginning at it, and long throughout. All begin alike.
PROMPTS = [list(range(10, 10 + length)) for length in (3, SWITCH - 5, SWITCH, SWITCH + 1, SWITCH + 9)]
ROWS = [naive.Row(prompt, [first, *range(100, 109)]) for prompt in PROMPTS for first in (7, 8)]
