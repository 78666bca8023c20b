"""One learner rank, as a Ray actor. The driver calls every rank with the same method at the same time."""

import gc
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist

from rlkit.cluster.placement import Placement
from rlkit.cluster.process import network_environment, usable_cores
from rlkit.cluster.ray.shipping import unpickle
from rlkit.cluster.vllm.weight_sync import EngineClient, FileSender, PolicyWeights
from rlkit.core.errors import RunError, WorkerLost
from rlkit.core.memory import first_sentences
from rlkit.core.protocols import BatchLimits
from rlkit.model import cpu
from rlkit.model.device import kernel_settings
from rlkit.model.train.learners import Learners


class LearnerActor:
    sender: Any = None
    client = EngineClient([], 1)

    def gpu(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]

    def listen(self) -> tuple[str, int]:
        """Rank 0 of a cluster. A store's own socket would listen on every interface."""
        self._socket = socket.create_server((ray.util.get_node_ip_address(), 0))
        return self._socket.getsockname()[:2]

    def join(self, rendezvous: Path | tuple[str, int], rank: int, placement: Placement, timeout: timedelta) -> None:
        size = placement.learners
        # Ray shows an actor only its own GPU, so that is the first.
        os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(size), DS_ACCELERATOR=placement.device)
        os.environ.update(network_environment(ray.util.get_node_ip_address()))
        torch.set_num_threads(max(1, usable_cores() // size))
        if not placement.on_gpus:
            cpu.keep_freed_memory()
        kernel_settings()  # for the life of the process
        from rlkit.cluster.deepspeed import engine  # DeepSpeed picks its accelerator as it is imported

        store: dist.Store
        if isinstance(rendezvous, Path):
            store = dist.FileStore(str(rendezvous), size)
        else:
            listening = None if rank else self._socket.detach()
            store = dist.TCPStore(*rendezvous, size, rank == 0, timeout, master_listen_fd=listening)
        self.rank, self.failure_sync = rank, engine.join(store, rank, size, placement.on_gpus, timeout)

    def is_waiting(self) -> bool:
        """For other ranks. This is called from a thread of its own."""
        return hasattr(self, "failure_sync") and self.failure_sync.waiting

    def load(self, spec: bytes, placement: Placement) -> tuple[list[str], float]:
        """What to tell the user, and the policy's `attention_cost`."""
        with self.failure_sync.together():
            self.spec, self.placement, self._tangled = unpickle(spec), placement, False
            self._build()
        return self.learners.notes, self.learners.policy.policy.dimensions.attention_cost

    def run(self, method: str, limits: BatchLimits, *arguments: Any) -> Any:
        """One of the methods of `Learners`: `score`, `update`, `save` or `restore`."""
        with self._together():
            self.learners.resize(limits)
            return getattr(self.learners, method)(*arguments)

    def make_room(self) -> None:
        """Give the GPU back what the allocator holds in reserve, for an engine that shares it."""
        gc.collect()
        torch.cuda.empty_cache()

    def send_weights(self, engines: list[Any], scratch: Path) -> dict[int, Exception]:
        """By their places in the list, what became of the engines that did not get them."""
        with self._together():
            if not self.sender or engines != self.client.engines:
                self._connect(engines, scratch)
            self.sender.send_weights()
        return self.client.failures

    def _connect(self, engines: list[Any], scratch: Path) -> None:
        import deepspeed

        self._disconnect()
        self.client, transport = EngineClient(engines, self.placement.tensor_parallel), self.placement.transport
        weights = PolicyWeights(self.learners.policy.policy, deepspeed.zero.GatheredParameters)
        if transport == "rlkit_file":
            self.sender = FileSender(weights, EngineClient([], 1) if self.rank else self.client, scratch)
        else:
            from rlkit.cluster.vllm.gpu_transfer import gpu_sender

            self.sender = gpu_sender(transport, weights, self.client, self.rank, ray.util.get_node_ip_address())

    def _disconnect(self) -> None:
        if self.sender:
            self.sender.shutdown()
        self.sender = None

    @contextmanager
    def _together(self) -> Iterator[None]:
        """The engine is renewed at the call after a failure, when the exception no longer holds the pass's tensors."""
        with self.failure_sync.together():
            if self._tangled:
                self._renew()
            self._tangled = True
            yield
        self._tangled = False

    def _renew(self) -> None:
        try:
            shares = [engine.dismantle() for engine in self.engines]
            digests = self.learners.digests
            self._disconnect()
            del self.engines, self.learners
            self.make_room()
            self._build()
            if self.learners.digests != digests:
                raise RunError("a model's files have changed since the run loaded them")
            for engine, share in zip(self.engines, shares, strict=True):
                engine.take_over(share)
        except Exception as error:
            raise WorkerLost(f"A learner could not recover from a failure ({first_sentences(error)})") from error

    def _build(self) -> None:
        from rlkit.cluster.deepspeed.engine import DeepSpeedHost

        self._disconnect()
        host = DeepSpeedHost(self.spec, self.placement, self.failure_sync)
        self.learners = Learners(self.spec, torch.device(self.placement.device), host)
        self.engines = host.engines  # the policy's, then the critic's
