"""A back end's gradient on traces that branch, against one plain pass for each branch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from rlkit import Role
from rlkit.cluster.embedded import EmbeddedCluster
from tests.support import build, episodes, gradients, naive

PRESETS = ["dapo", "gspo", "echo"]  # a mean over tokens, a ratio for the whole trace, and a second term


def played(folder):
    cluster, tokenizer = EmbeddedCluster(build.spec(folder), "cpu"), transformers.AutoTokenizer.from_pretrained(folder)
    common, rng = (
        [f"rollout.temperature={gradients.TEMPERATURE}", "rollout.max_response_tokens=80"],
        np.random.default_rng(0),
    )
    groups = [
        episodes.play(cluster, tokenizer, f"task.environment={slot}", *common, questions=["1ab2"], samples=4)[0]
        for slot in ("tree", "{interview:{forgets:true}}")
    ]
    for branch in (branch for group in groups for trace in group for branch in trace.branches):
        # These leave no ratio at the edge of a clip range, where the loss has no gradient to compare.
        branch.logprobs[branch.mask] += rng.choice([-0.47, -0.21, -0.11, 0.05, 0.16, 0.42], branch.mask.sum())
    assert all(max(len(trace.branches) for trace in group) > 1 for group in groups)
    return groups


def naive_loss(model, groups, preset):
    terms, observed = [], []
    low, high = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4), "echo": (0.2, 0.2)}[preset]
    for group in groups:
        for trace, advantage in zip(group, naive.advantages([trace.reward for trace in group]), strict=True):
            log_ratios = []
            for branch in trace.branches:
                row = naive.Row(branch.tokens[:1].tolist(), branch.tokens[1:].tolist())
                (new,) = naive.logprobs(model, [row], gradients.TEMPERATURE)
                log_ratios.append((new - torch.tensor(branch.logprobs[1:]))[branch.mask[1:]])
                observed.append(new[(branch.observed & (branch.roles == Role.TOOL))[1:]])
            ratio = torch.cat(log_ratios).mean()[None].exp() if preset == "gspo" else torch.cat(log_ratios).exp()
            terms.append(-torch.min(ratio * advantage, ratio.clip(1 - low, 1 + high) * advantage))
    return torch.cat(terms).mean() - (0.1 * torch.cat(observed).mean() if preset == "echo" else 0)


def assert_naive(check, folder, preset):
    groups = played(folder)
    update = build.updates(None, groups, f"algorithm={preset}", "trainer.minibatches=1", "trainer.epochs=2")[1]
    outcome, found = check.apply(replace(update, lr=0))
    loss = naive_loss(check.model, groups, preset)
    assert outcome.totals.loss == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    naive.assert_same_gradient(found, naive.gradient(check.model, loss), 1e-4)
