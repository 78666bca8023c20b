"""A reward for looking at the picture."""

import numpy as np

from rlkit.core import registry
from rlkit.core.batching import all_of
from rlkit.core.trace import Group, attention_of


@registry.reward("image_grounding", gold=False, by_group=True, negative=True, follows=True, needs=["image_attention"])
async def image_grounding(group: Group, *, correct_only: bool = False) -> list[float]:
    """0.5 tanh((median - VGR) / (1.4826 MAD)) within the group, where VGR is attention on text over that on the image.

    With `correct_only`, a wrong answer gets 0.
    """
    if len(group) > 1:
        await all_of(trace.models["policy"].measure_attention(trace) for trace in group)
    ratios = {trace: found[0] / found[1] for trace in group if (found := attention_of(trace))}
    if len(ratios) < 2:
        return [0.0] * len(group)
    median = np.median(values := np.array(list(ratios.values())))
    spread = 1.4826 * np.median(np.abs(values - median))
    if spread <= 1e-5 * median:  # equal replies differ by as much through rounding
        return [0.0] * len(group)
    paid = {trace for trace in ratios if not correct_only or (trace.correctness or 0) > 0}
    return [float(np.tanh((median - ratios[trace]) / spread)) / 2 if trace in paid else 0.0 for trace in group]
