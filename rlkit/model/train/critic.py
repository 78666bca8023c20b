"""A language model whose output layer gives one number: the value of a context."""

import torch
from torch import Tensor, nn

from rlkit.core.protocols import Sample
from rlkit.model.policy import BatchLayout, Policy


class Critic(Policy):
    def __init__(self, policy: Policy) -> None:
        """It takes the policy's model for its own. The head starts at 0, so every rank has the same one."""
        model = policy.model
        head = nn.utils.skip_init(nn.Linear, model.get_output_embeddings().in_features, 1, device=policy.device)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        model.set_output_embeddings(head)
        model.config.tie_word_embeddings = False
        layout = BatchLayout.PACKED if policy.layout is BatchLayout.PACKED else BatchLayout.PADDED
        super().__init__(model, layout, 1.0, policy.dtype, policy.vision, policy.kernel, policy.rope_switch)
        del self.head

    def forward(self, samples: list[Sample]) -> tuple[Tensor, Tensor]:
        """The value before every target, and zeros in place of an entropy."""
        states, rows = self._predictors(samples)
        head = self.model.get_output_embeddings()
        values = head(states.to(head.weight.dtype))[rows, 0].float()
        return values, torch.zeros_like(values)
