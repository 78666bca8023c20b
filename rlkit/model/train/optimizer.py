"""AdamW for gradients that lie whole in one process."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

BETAS, EPSILON = (0.9, 0.999), 1e-8
MOMENTS = ("exp_avg", "exp_avg_sq")


class ClippedAdamW(torch.optim.AdamW):
    """Clips by the global norm, keeps that norm, and skips a step whose gradient is not finite."""

    def __init__(self, parameters: Iterable[nn.Parameter], weight_decay: float, max_grad_norm: float) -> None:
        super().__init__(**adamw_arguments(parameters, weight_decay))
        self.max_grad_norm = max_grad_norm
        self.grad_norm = math.nan

    def step(self, closure: Any = None) -> Any:
        grads = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        self.grad_norm = math.sqrt(torch.stack([_squared_norm(grad) for grad in grads]).sum().item())
        if not math.isfinite(self.grad_norm):
            return
        if 0 < self.max_grad_norm < self.grad_norm:
            torch._foreach_mul_(grads, self.max_grad_norm / (self.grad_norm + 1e-6))
        super().step()


def adamw_arguments(parameters: Iterable[nn.Parameter], weight_decay: float) -> dict[str, Any]:
    """The same optimizer on every back end. The learning rate comes with each update."""
    params = [parameter for parameter in parameters if parameter.requires_grad]
    fused = params[0].device.type in ("cpu", "cuda", "mps", "xpu")
    return {"params": params, "lr": 0.0, "betas": BETAS, "eps": EPSILON, "weight_decay": weight_decay, "fused": fused}


def adam_state(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """Before the first step there is none, so it is made as that step would make it."""
    if not (state := optimizer.state[parameter]):
        state["step"] = torch.zeros((), device=parameter.device if optimizer.defaults["fused"] else "cpu")
        state.update({key: torch.zeros_like(parameter) for key in MOMENTS})
    return state


def _squared_norm(grad: Tensor) -> Tensor:
    # Row by row: on a CPU, one fp32 norm over a whole embedding matrix is off in the third digit.
    return torch.linalg.vector_norm(grad, dim=-1).square().sum()
