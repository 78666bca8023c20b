"""The learner's engine on DeepSpeed, at ZeRO stage 0 to 3."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils
from deepspeed.runtime.zero import parameter_offload
from torch import Tensor, nn

from rlkit.cluster.agreement import Agreement, VotingBackend
from rlkit.core.protocols import Sample
from rlkit.model.optimizer import ClippedAdamW, adam_state, adamw_arguments
from rlkit.model.policy import Policy
from rlkit.model.spec import PolicySpec

PERSISTENT_ELEMENTS = 1e-4  # ZeRO-3 keeps a tensor whole if it has less than this share of the model's parameters

Share = list[tuple[Tensor, dict[str, Tensor]]]  # one rank's master weights, each with Adam's state for it


def join(rendezvous: str, rank: int, world_size: int, timeout: timedelta) -> Agreement:
    # DeepSpeed would compile this shared-memory op on a CPU. Gloo does its work, and needs no compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=world_size, timeout=timeout)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    agreement = Agreement(timeout)
    deepspeed.comm.comm.cdb = VotingBackend(deepspeed.comm.comm.cdb, agreement.most)
    return agreement


class DeepSpeedEngine:
    def __init__(self, policy: Policy, spec: PolicySpec, zero_stage: int, agreement: Agreement) -> None:
        self.rank, self.ranks, self.stage, self.most = (
            dist.get_rank(),
            dist.get_world_size(),
            zero_stage,
            agreement.most,
        )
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
        self.optimizer.state.clear()  # at stage 0 in bf16, DeepSpeed has taken a step that Adam would count

    def forward(self, samples: list[Sample]) -> tuple[Tensor, Tensor]:
        return self.engine(samples)

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over ranks, and the weights are already those of the whole update.
        self.engine.backward(loss * self.ranks, scale_wrt_gas=False)

    def step(self, lr: float) -> float:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.engine.step()
        if isinstance(self.optimizer, ClippedAdamW):
            return self.optimizer.grad_norm
        return float(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else math.inf

    def read(self, parameter: nn.Parameter, key: str) -> Tensor:
        if key == "step" or self.stage == 0:
            return self._unsharded(parameter, key).detach().clone()
        if key == "weight":
            return utils.safe_get_full_fp32_param(parameter).detach()
        self._link_adam()
        return utils.safe_get_full_optimizer_state(parameter, key).detach()

    @torch.no_grad()
    def write(self, parameter: Any, key: str, value: Tensor) -> None:
        if key == "weight":
            with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
                parameter.copy_(value)
        else:
            self._link_adam()
        if self.stage == 0:
            self._unsharded(parameter, key).copy_(value)
        elif key == "step":  # one count serves many parameters, and one that never had a gradient has none
            for master in self._masters if value else ():
                adam_state(self.optimizer, master)[key].copy_(value)
        elif self.stage < 3:
            parameter.set_full_hp_param(value, None if key == "weight" else key)
        else:  # DeepSpeed's own setter for a whole tensor fails where the ranks do not divide its size
            size = parameter.ds_tensor.numel()
            part = value.flatten()[self.rank * size : (self.rank + 1) * size]
            part = nn.functional.pad(part, (0, size - len(part)))
            self.engine.optimizer.set_local_hp_param(part, parameter, None if key == "weight" else key)

    def dismantle(self) -> Share:
        """After a failure in a pass, DeepSpeed's buckets, hooks and traces are in no state that it can go on from."""
        share = [(master.detach(), dict(self.optimizer.state[master])) for master in self._masters]
        self.engine.destroy()
        parameter_offload.FWD_MODULE_STACK.clear()
        return share

    @torch.no_grad()
    def take_over(self, share: Share) -> None:
        """From a dismantled engine of the same model, stage and rank."""
        for master, (weights, state) in zip(self._masters, share, strict=True):
            master.copy_(weights)
            self.optimizer.state[master] = state
        for parameter in self.engine.module.parameters():
            self.write(parameter, "weight", self.read(parameter, "weight"))

    @property
    def _masters(self) -> list[Tensor]:
        if self.stage == 0:
            return self.optimizer.param_groups[0]["params"]
        zero = self.engine.optimizer
        return zero.fp32_partitioned_groups_flat if self.stage == 3 else zero.single_partition_of_fp32_groups

    @cached_property
    def _master_of(self) -> dict[Tensor, Tensor]:
        return dict(zip(self.engine.module.parameters(), self._masters, strict=True))

    def _unsharded(self, parameter: nn.Parameter, key: str) -> Tensor:
        master = self._masters[0] if self.stage else self._master_of[parameter]
        return master if key == "weight" else adam_state(self.optimizer, master)[key]

    def _link_adam(self) -> None:
        """ZeRO finds a parameter's part of Adam's state only once there is some."""
        for master in self._masters if self.stage else ():
            adam_state(self.optimizer, master)
        if self.stage in (1, 2):
            self.engine.optimizer._lazy_init_hp_params_optimizer_state()

    @contextmanager
    def gathered(self, parameters: list[nn.Parameter]) -> Iterator[None]:
        """Make these parameters whole on every rank. All ranks must enter together."""
        with deepspeed.zero.GatheredParameters(parameters):
            yield
