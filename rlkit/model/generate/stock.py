"""Sampling with transformers' `generate`, for a model that cannot be packed."""

from collections.abc import Generator
from itertools import groupby

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor
from transformers import GenerationConfig

from rlkit.core.memory import oom_guard
from rlkit.core.protocols import Sampling
from rlkit.model.generate import draws
from rlkit.model.generate.draws import SamplingState
from rlkit.model.policy import Policy


def decode_with_generate(
    policy: Policy, replies: list[SamplingState], sampling: Sampling, max_sequences: int
) -> Generator[list[SamplingState], None, None]:
    """One prompt at a time, so that none is padded. After each token it yields the replies that have just finished.

    `generate` would not return before the longest reply had ended, and an `async` reward's own time limit could run
    out meanwhile. So it runs in a greenlet, which can be left and entered again.
    """
    for _, run in groupby(replies, lambda reply: reply.request):
        group = [reply for reply in run if not reply.aborted]
        for start in range(0, len(group), max_sequences):
            running = batch = group[start : start + max_sequences]
            generating = greenlet(_generate)
            try:
                while not generating.dead:
                    with oom_guard(len(batch)):
                        generating.switch(policy, batch, sampling)
                    finished, running = [r for r in running if r.finished], [r for r in running if not r.finished]
                    yield finished
            finally:
                generating.throw()


def _generate(policy: Policy, replies: list[SamplingState], sampling: Sampling) -> None:
    """Let transformers run the model and its cache, while rlkit dictates every token."""
    model, rows = policy.model, policy.tensor(range(len(replies)))

    def dictate(_: Tensor, logits: Tensor) -> Tensor:
        drawn = draws.draw(logits, rows, draws.next_uniforms(replies, 1, logits.device)[0], sampling)
        draws.record(replies, [drawn])
        return torch.zeros_like(logits).scatter_(1, drawn[0][:, None], 1)

    def ended(*_: Tensor, **__: object) -> Tensor:
        getcurrent().parent.switch()
        return torch.full_like(rows, all(reply.finished for reply in replies), dtype=torch.bool)

    prompts = policy.tensor(replies[0].request.prompt).repeat(len(replies), 1)
    # transformers fills the gaps in a generation config from the model's, so that one is set aside.
    saved, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=replies[0].limit,
            logits_processor=[dictate],
            stopping_criteria=[ended],
        )
    finally:
        model.generation_config = saved
