"""A probe of the attention on images, and the metrics, reward and weighter that read it."""

from typing import Any

import numpy as np

from rlkit.config import registry
from rlkit.core.batching import all_of
from rlkit.core.probes import PROBES, Probe
from rlkit.core.trace import Floats, Group, Trace

MEASURES = ("text_attention", "image_attention")


def attention_of(trace: Trace) -> tuple[float, float] | None:
    """Its sampled tokens' mean attention on one text token and on one image token of the prompt, if measured."""
    seeing = [b for b in trace.branches if b.images and b.mask.any() and "image_attention" in b.measured]
    if not seeing:
        return None
    text, image = (np.concatenate([b.measured[name][b.mask] for b in seeing]).mean(dtype=float) for name in MEASURES)
    return text, max(image, 1e-30)


def metrics(traces: list[Trace]) -> dict[str, float | None]:
    found = [(*pair, pair[0] / pair[1]) for trace in traces if (pair := attention_of(trace))]
    names = [f"grounding/{name}" for name in (*MEASURES, "ratio")]
    return dict(zip(names, np.mean(found, axis=0).tolist(), strict=True)) if found else dict.fromkeys(names)


def recorder(*arguments: Any) -> Any:
    from rlkit.grounding.recorder import AttentionRecorder  # it imports PyTorch

    return AttentionRecorder(*arguments)


PROBES.append(Probe(MEASURES, recorder, metrics))


@registry.reward("image_grounding", gold=False, by_group=True, negative=True, follows=True, needs=["image_attention"])
async def image_grounding(group: Group, *, correct_only: bool = False) -> list[float]:
    """0.5 tanh((median - VGR) / (1.4826 MAD)) within the group, where VGR is attention on text over that on the image.

    With `correct_only`, a wrong answer gets 0.
    """
    if len(group) > 1:
        await all_of(trace.models["policy"].measure(trace, "image_attention") for trace in group)
    ratios = {trace: found[0] / found[1] for trace in group if (found := attention_of(trace))}
    if len(ratios) < 2:
        return [0.0] * len(group)
    median = np.median(values := np.array(list(ratios.values())))
    spread = 1.4826 * np.median(np.abs(values - median))
    if spread <= 1e-5 * median:  # equal replies differ by as much through rounding
        return [0.0] * len(group)
    paid = {trace for trace in ratios if not correct_only or (trace.correctness or 0) > 0}
    return [float(np.tanh((median - ratios[trace]) / spread)) / 2 if trace in paid else 0.0 for trace in group]


@registry.weighter("image_attention", needs=["image_attention"], source=True, bounds=(0.2, 3.0))
def image_attention(trace: Trace) -> list[Floats]:
    """1 / (VGR + 1e-6), where VGR is a token's attention on text over that on the image. With no image, 1."""
    if not any(branch.images for branch in trace.branches):
        return [np.ones(len(branch.tokens)) for branch in trace.branches]
    pairs = [(branch.measured["text_attention"], branch.measured["image_attention"]) for branch in trace.branches]
    return [image / (text + 1e-6 * image + 1e-30) for text, image in pairs]
