"""LongRoPE, whose factors change once a context is longer than the model's original length.

transformers takes one set for a whole call, by its largest position, so a sequence would depend on its batch. In one
process rlkit predicts each token with the factors of its own context, by keeping the two sides in separate calls.
vLLM takes the long factors throughout if its length limit is beyond the switch, so learners on Ray do the same.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from rlkit.core.protocols import Sample


def rope_switch(config: Any) -> int | None:
    """The longest context that has the short factors. None for a model without LongRoPE."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [own for own in parameters.values() if isinstance(own, dict)]
    for own in by_layer_type or [parameters]:
        if own.get("rope_type") == "longrope":
            return own["original_max_position_embeddings"]
    return None


def short_then_long(samples: list[Sample], switch: int) -> Iterator[list[Sample]]:
    """The samples with only their targets on one side of the switch, then the other. A side may have none."""
    for is_long in (False, True):
        parts = [replace(sample, targets=sample.targets[(sample.targets > switch) == is_long]) for sample in samples]
        yield [part for part in parts if len(part.targets)]


def always_use_long_factors(model: nn.Module, switch: int) -> None:
    for module in model.modules():
        if hasattr(module, "rope_type") and hasattr(module, "config") and rope_switch(module.config):
            module.forward = partial(_with_one_more_position, module.forward, switch)


def _with_one_more_position(
    rotary: Any, position: int, x: Tensor, position_ids: Tensor, *more: Any, **options: Any
) -> tuple[Tensor, Tensor]:
    """This leaves the choice of factors, and of any scale that goes with them, to the model's own code."""
    cos, sin = rotary(x, F.pad(position_ids, (0, 1), value=position), *more, **options)
    return cos[..., :-1, :], sin[..., :-1, :]
