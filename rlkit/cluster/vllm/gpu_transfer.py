"""Sending weights between GPUs, through vLLM's trainer engines."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import Tensor
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory, base
from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
from vllm.utils.network_utils import get_open_port

from rlkit.cluster.placement import Transport
from rlkit.cluster.vllm.weight_sync import EngineClient, PolicyWeights

BUFFER_BYTES = 512 << 20


class PolicyWeightSource(base.WeightSource):
    def __init__(self, weights: PolicyWeights) -> None:
        self.weights = weights

    @cached_property
    def metadata(self) -> list[base.ParamMeta]:
        return [base.ParamMeta(name, self.weights.dtype, tuple(shape)) for name, shape in self.weights.shapes.items()]

    def iter_full(self) -> Iterator[tuple[str, Tensor]]:
        for bucket in self.weights.buckets():
            yield from bucket.items()


def gpu_sender(transport: Transport, weights: PolicyWeights, client: EngineClient, rank: int, host: str) -> Any:
    """Packed, so that no more than a buffer is in flight. With NCCL, rank 0 is the only learner in the group."""
    packing = {"rank": rank, "packed": True, "packed_buffer_size_bytes": BUFFER_BYTES}
    if transport == "ipc":
        info = IPCTrainerInitInfo(**packing)
    else:
        size = 1 + len(client.engines) * client.tensor_parallel
        info = NCCLTrainerInitInfo(master_address=host, master_port=get_open_port(), world_size=size, **packing)
    return WeightTransferTrainerFactory.trainer_init(info, client=client, source=PolicyWeightSource(weights))
