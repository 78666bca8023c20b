"""The learner's engine on DeepSpeed, at ZeRO stage 0 to 3."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlkit.core.protocols import Sample
from rlkit.model.optimizer import ClippedAdamW, adamw_arguments
from rlkit.model.policy import Policy
from rlkit.model.spec import PolicySpec

TIMEOUT = timedelta(minutes=30)
PERSISTENT_ELEMENTS = 1e-4  # ZeRO-3 keeps a tensor whole if it has less than this share of the model's parameters


def join(rendezvous: str, rank: int, world_size: int) -> None:
    # DeepSpeed would compile this shared-memory op on a CPU. Gloo does its work, and needs no compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=world_size, timeout=TIMEOUT)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


class DeepSpeedEngine:
    def __init__(self, policy: Policy, spec: PolicySpec, zero_stage: int) -> None:
        # In fp32 at stage 0 DeepSpeed wraps no optimizer: it neither reports the norm nor skips a non-finite step.
        bare = zero_stage == 0 and spec.precision == "fp32"
        self.optimizer = (
            ClippedAdamW(policy.parameters(), spec.weight_decay, spec.max_grad_norm)
            if bare
            else torch.optim.AdamW(**adamw_arguments(policy.parameters(), spec.weight_decay))
        )
        parameters = sum(parameter.numel() for parameter in policy.parameters())
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # the number of micro-batches differs from update to update
            "gradient_clipping": 0.0 if bare else spec.max_grad_norm,
            "bf16": {"enabled": spec.precision == "bf16"},
            "zero_optimization": {
                "stage": zero_stage,
                "reduce_bucket_size": min(parameters, 50_000_000),
                "stage3_param_persistence_threshold": int(PERSISTENT_ELEMENTS * parameters),
            },
        }
        self.engine, *_ = deepspeed.initialize(model=policy, optimizer=self.optimizer, config=config)

    def forward(self, samples: list[Sample]) -> tuple[Tensor, Tensor]:
        return self.engine(samples)

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over ranks, and the weights are already those of the whole update.
        self.engine.backward(loss * dist.get_world_size(), scale_wrt_gas=False)

    def step(self, lr: float) -> float:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.engine.step()
        if isinstance(self.optimizer, ClippedAdamW):
            return self.optimizer.grad_norm
        return float(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else math.inf

    def most(self, count: int) -> int:
        counts = torch.tensor(count, device=self.engine.device)
        dist.all_reduce(counts, dist.ReduceOp.MAX)
        return int(counts)

    @contextmanager
    def gathered(self, parameters: list[nn.Parameter]) -> Iterator[None]:
        """Make these parameters whole on every rank. All ranks must enter together."""
        with deepspeed.zero.GatheredParameters(parameters):
            yield
