"""A transport for vLLM's weight-transfer API that reads each bucket from a safetensors file."""

from dataclasses import dataclass

from safetensors.torch import load_file
from vllm.distributed.weight_transfer import WeightTransferEngineFactory, base
from vllm.model_executor.model_loader import reload

BACKEND = "rlkit_file"


@dataclass
class Bucket(base.WeightTransferUpdateInfo):
    path: str


class FileTransfer(base.WeightTransferEngine):
    init_info_cls = base.WeightTransferInitInfo
    update_info_cls = Bucket

    def init_transfer_engine(self, init_info: base.WeightTransferInitInfo) -> None:
        """Files need no connection."""

    def start_weight_update(self) -> None:
        reload.start_reload(self.model)

    def receive_weights(self, update_info: Bucket) -> None:
        self.model.load_weights(load_file(update_info.path).items())

    def finish_weight_update(self) -> None:
        """Raises if any weight has not arrived."""
        reload.finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """Files need no connection."""


class WorkerExtension:
    """Naming this class to vLLM makes each of its workers import this module, which registers the transport."""


WeightTransferEngineFactory.register_engine(BACKEND, FileTransfer)
