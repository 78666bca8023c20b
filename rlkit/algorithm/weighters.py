"""Weighters: a factor on the credit of each token."""

from typing import Annotated

import numpy as np
from pydantic import Field

from rlkit.core import registry
from rlkit.core.trace import Floats, Trace


@registry.weighter("overlong_filter", masks=True)
def overlong_filter(trace: Trace) -> list[Floats]:
    """No loss on a trace that was cut off at the length limit. Its reward still counts in its group's baseline."""
    return [np.full(len(branch.tokens), float(trace.stop != "length")) for branch in trace.branches]


@registry.weighter("top_entropy", scope="batch", needs=["entropy"])
def top_entropy(traces: list[Trace], *, fraction: Annotated[float, Field(gt=0, le=1)] = 0.2) -> list[list[Floats]]:
    """Keep the advantage of this fraction of the batch's tokens, those of highest entropy. Counts do not change."""
    least = np.quantile(np.concatenate([trace.sampled("entropy") for trace in traces]), 1 - fraction)
    return [trace.spread(trace.sampled("entropy") >= least) for trace in traces]


@registry.weighter("entropy", needs=["entropy"], source=True)
def entropy(trace: Trace) -> list[Floats]:
    """Weigh each token by the policy's entropy there."""
    return [branch.measured["entropy"].clip(min=0) for branch in trace.branches]


@registry.weighter("image_attention", needs=["image_attention"], source=True, bounds=(0.2, 3.0))
def image_attention(trace: Trace) -> list[Floats]:
    """1 / (VGR + 1e-6), where VGR is a token's attention on text over that on the image. With no image, 1."""
    if not any(branch.images for branch in trace.branches):
        return [np.ones(len(branch.tokens)) for branch in trace.branches]
    measured = [branch.measured for branch in trace.branches]
    return [
        own["image_attention"] / (own["text_attention"] + 1e-6 * own["image_attention"] + 1e-30) for own in measured
    ]
