"""An adapter that changes what a model says, and no weight of it once that is merged and rounded to bf16.

The model's first v_proj has inputs in equal pairs, and weights of 1 and -1 for each pair, so it puts out exactly 0.
The adapter adds 0.001 to these weights, where bf16's steps are 0.004 and 0.008.
"""

import numpy as np
import torch

from rlkit.config.settings import LoraSettings
from rlkit.core.protocols import Sampling
from tests.support import build, naive
from tests.support.build import wait
from tests.support.models import tiny

LORA = LoraSettings(rank=4, alpha=8, targets="all-linear")
LAYER = "model.layers.0.self_attn.v_proj"
PROMPT = list(range(10, 80))  # longer than a block of vLLM's prefix cache


def make_model(folder):
    model = tiny.load(tiny.make_model(folder))
    embeddings = model.get_input_embeddings().weight.data
    embeddings[:, 1::2] = embeddings[:, ::2]
    model.get_submodule(LAYER).weight.data[:] = torch.tensor([1.0, -1.0]).repeat(32)
    model.model.layers[0].self_attn.o_proj.weight.data *= 100
    model.generation_config = type(model.generation_config)()
    model.bfloat16().save_pretrained(folder)
    return folder


def adapter(sign):
    """lora_A and lora_B. With alpha / rank = 2, each weight changes by 2**-10 one way or the other."""
    generator, down, up = torch.Generator().manual_seed(0), torch.zeros(4, 64), torch.zeros(64, 4)
    down[0], up[:, 0] = (torch.randn(64, generator=generator).sign() for _ in range(2))
    return down, sign * 2**-11 * up


def set_adapter(learner, sign):
    for name, value in zip(("lora_A", "lora_B"), adapter(sign), strict=True):
        learner.engine.write(learner.policy.model.get_parameter(f"{LAYER}.{name}.default.weight"), "weight", value)


def adapted(folder, sign):
    """In fp32, which keeps the change."""
    model, (down, up) = tiny.load(folder), adapter(sign)
    weight = model.get_submodule(LAYER).weight.data
    assert torch.equal((weight + 2 * up @ down).bfloat16(), weight.bfloat16())
    weight += 2 * up @ down
    return model


def assert_is_adapted(cluster, folder, sign):
    (group,) = wait(cluster.generate([build.request(PROMPT, range(4))], Sampling(8, 1.0)))
    rows, found = [naive.Row(PROMPT, each.tokens.tolist()) for each in group], [each.logprobs for each in group]
    gaps = {
        own: np.abs(np.concatenate(found) - torch.cat(naive.logprobs(adapted(folder, own), rows)).detach().numpy())
        for own in (-1, 0, 1)
    }
    assert gaps.pop(sign).mean() < 0.02 and min(gap.mean() for gap in gaps.values()) > 0.15
