"""A sequence-classification model, as a judge of conversations."""

from collections.abc import Callable

from rlkit.core.errors import ConfigError, RunError, suggest
from rlkit.core.trace import Message, NamedModel
from rlkit.model.pretrained import Pretrained


def label_index(pretrained: Pretrained, label: str | int | None) -> int:
    labels = [pretrained.config.id2label[index] for index in range(pretrained.config.num_labels)]
    if label is None and len(labels) == 1:
        return 0
    if label in labels or label in range(len(labels)):
        return label if isinstance(label, int) else labels.index(label)
    raise ConfigError(
        f"{pretrained.key}: {pretrained.name} has {len(labels)} labels, so the reward's `label` must name the good "
        f"one. {suggest(str(label), labels)}"
    )


class Classifier(NamedModel):
    """It reads text through its own tokenizer, so it need share nothing with the policy."""

    def __init__(self, pretrained: Pretrained, device: str, encode: Callable[[list[Message]], list[int]]) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification

        from rlkit.model.reading import load_weights

        self.pretrained, self.encode = pretrained, encode
        dtype = torch.float32 if device == "cpu" else "auto"
        self.model = load_weights(AutoModelForSequenceClassification, pretrained.folder, dtype, pretrained.key)
        self.model.to(device).requires_grad_(False)

    def classify(self, conversations: list[list[Message]], label: str | int | None) -> list[float]:
        """One at a time: with padding, a decoder finds its last token by the pad id, which may be a real token."""
        import torch

        index, limit = label_index(self.pretrained, label), self.pretrained.max_positions
        scores = []
        for tokens in map(self.encode, conversations):
            if limit and len(tokens) > limit:
                raise RunError(f"the conversation has {len(tokens)} tokens, and {self.pretrained.name} reads {limit}")
            inputs = torch.tensor([tokens], device=self.model.device)
            scores.append(self.model(input_ids=inputs).logits[0, index].item())
        return scores
