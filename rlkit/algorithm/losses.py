"""Policy losses, for each token."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from rlkit.algorithm.objective import ClipRange, LossInputs
from rlkit.core import registry

if TYPE_CHECKING:
    from torch import Tensor


@registry.loss("ppo")
def ppo(tokens: LossInputs, clip: ClipRange, *, dual_clip: Annotated[float, Field(gt=1)] | None = None) -> Tensor:
    """-min(r A, clip(r, 1 - low, 1 + high) A) (PPO, arXiv 1707.06347). DAPO's clip-higher is high > low.

    With `dual_clip` = c, the loss is at most -c A where A < 0.
    """
    r, a = tokens.ratio, tokens.advantages
    loss = -(r * a).minimum(r.clamp(1 - clip.low, 1 + clip.high) * a)
    return loss if dual_clip is None else loss.minimum(-dual_clip * a).where(a < 0, loss)
