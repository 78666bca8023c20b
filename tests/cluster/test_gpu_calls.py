"""The calls that only a GPU can carry out, held against the installed vLLM and DeepSpeed.

vLLM's real trainer engines run, and its real workers' records parse what they are sent. Only what touches a device is
replaced, by stand-ins with the same signatures.
"""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

from rlkit.cluster.embedded import EmbeddedCluster
from rlkit.cluster.placement import Placement
from rlkit.cluster.process import environment
from rlkit.config.settings import LoraSettings
from tests.support import build
from tests.support.models import tiny

pytestmark = pytest.mark.cluster


class Engine:
    """An actor's handle. It keeps what the actor asks of vLLM, once that has been through vLLM's own messages."""

    def __init__(self):
        self.calls, self.transfer = [], SimpleNamespace(remote=self._transfer)

    def _transfer(self, step, info):
        from vllm.v1.engine.async_llm import AsyncLLM
        from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

        from rlkit.cluster.vllm.actor import VllmActor

        actor = VllmActor()
        actor.engine = create_autospec(AsyncLLM, instance=True)
        build.wait(actor.transfer(step, info))
        field = "update_info" if step == "update_weights" else "init_info"
        sent = [getattr(request, field) for request in getattr(actor.engine, step).await_args.args]
        self.calls.append((step, *MsgpackDecoder().decode(MsgpackEncoder().encode(sent))))


@pytest.fixture
def send(llama, monkeypatch):
    """Sends a bf16 policy to two engines of two workers, and returns their calls."""
    from rlkit.cluster.vllm.gpu_transfer import gpu_sender
    from rlkit.cluster.vllm.weight_sync import EngineClient, PolicyWeights

    policy = EmbeddedCluster(build.spec(llama, precision="bf16"), "cpu").learners.policy.policy
    monkeypatch.setattr("ray.get", lambda result: result)
    monkeypatch.setattr("rlkit.cluster.vllm.gpu_transfer.get_open_port", lambda: 29500)

    def sent(transport, rank=0):
        from vllm.distributed.weight_transfer.base import VLLMWeightSyncClient

        client = EngineClient([Engine(), Engine()], 2)
        assert isinstance(client, VLLMWeightSyncClient)
        gpu_sender(transport, PolicyWeights(policy, lambda _: nullcontext()), client, rank, "127.0.0.1").send_weights()
        return [engine.calls for engine in client.engines]

    return sent


def replace_in(monkeypatch, module, name, **behaviour):
    monkeypatch.setattr(module, name, create_autospec(getattr(module, name), **behaviour))


def assert_whole(calls, update, streamed, folder):
    order = ["init_weight_transfer_engine", "start_weight_update", "update_weights", "finish_weight_update"]
    expected = {name: weight.bfloat16() for name, weight in tiny.load(folder).named_parameters()}
    assert [call[0] for call in calls] == order and update.names == list(expected)
    assert set(update.dtype_names) == {"bfloat16"} and update.shapes == [list(x.shape) for x in expected.values()]
    assert all(torch.equal(streamed[name], weight) for name, weight in expected.items())


def test_by_nccl_every_worker_has_a_rank_of_its_own_and_gets_every_weight(send, llama, monkeypatch):
    from vllm.distributed.weight_transfer import nccl_engine as nccl

    streamed = {}
    replace_in(monkeypatch, nccl, "open_trainer_endpoint", return_value=SimpleNamespace(rank=0))
    replace_in(
        monkeypatch, nccl, "packed_nccl_broadcast_producer", side_effect=lambda iterator, **_: streamed.update(iterator)
    )
    engines = send("nccl")
    joined = [nccl.NCCLWeightTransferEngine.init_info_cls(**calls[0][1]) for calls in engines]
    assert [(own.rank_offset, own.world_size, own.packed) for own in joined] == [(1, 5, True), (3, 5, True)]
    for calls in engines:
        assert_whole(calls, nccl.NCCLWeightTransferEngine.update_info_cls(**calls[2][1]), streamed, llama)
    assert send("nccl", rank=1) == [[], []]


def test_by_ipc_the_handles_reach_the_workers(send, llama, monkeypatch):
    from vllm.distributed.weight_transfer import ipc_engine as ipc
    from vllm.distributed.weight_transfer.packed_tensor import PackedIpcChunk

    from rlkit.cluster.vllm.actor import EngineOptions, engine_environment

    streamed, handle = {}, {"uuid": (torch.Tensor, torch.Size([4]), torch.uint8)}

    def one_chunk(iterator, **_):
        streamed.update(iterator)
        shapes, dtypes = zip(*((list(x.shape), str(x.dtype)[6:]) for x in streamed.values()), strict=True)
        yield PackedIpcChunk(
            names=list(streamed),
            shapes=list(shapes),
            dtype_names=list(dtypes),
            ipc_handle=handle,
            chunk_capacity=8,
            last=True,
        )

    replace_in(monkeypatch, ipc, "packed_ipc_producer", side_effect=one_chunk)
    replace_in(monkeypatch, torch.accelerator, "current_device_index", return_value=0)
    replace_in(monkeypatch, torch.cuda, "get_device_properties", return_value=SimpleNamespace(uuid="uuid"))
    replace_in(monkeypatch, torch.cuda, "ipc_collect")
    engines = send("ipc")
    variables = engine_environment(EngineOptions(True, 2, "ipc", gpus=("4", "5")))
    assert variables.pop("CUDA_VISIBLE_DEVICES") == "4,5"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for calls in engines:
        assert ipc.IPCWeightTransferEngine.init_info_cls(**calls[0][1]).packed
        assert_whole(calls, update := ipc.IPCWeightTransferEngine.update_info_cls(**calls[2][1]), streamed, llama)
        assert update.ipc_handles == handle


@pytest.mark.parametrize("colocated", [False, True])
def test_vllm_takes_the_arguments_of_an_engine_on_gpus(llama, colocated):
    from vllm import envs
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    from rlkit.cluster.vllm.actor import EngineOptions, VllmActor, engine_arguments, engine_environment

    transport = Placement("ray", "cuda", "bf16", colocated=colocated).transport
    options = EngineOptions(True, 2, transport, colocated, 0.6)
    spec = build.spec(llama, precision="bf16", batched_tokens=8192).for_sampler()
    found = engine_arguments(spec, options, VllmActor.extension)
    assert (found.max_num_seqs, found.max_num_batched_tokens) == (64, 8192)
    assert envs.VLLM_USE_FLASHINFER_SAMPLER
    with environment(engine_environment(options)):
        assert not envs.VLLM_USE_FLASHINFER_SAMPLER
    assert (found.enable_sleep_mode, found.gpu_memory_utilization, found.enforce_eager) == (colocated, 0.6, False)
    engine = WeightTransferEngineFactory._resolve_engine(found.weight_transfer_config.backend)
    assert engine.__name__ == ("IPCWeightTransferEngine" if colocated else "NCCLWeightTransferEngine")


def test_an_engine_on_gpus_makes_room_for_an_adapter_in_bf16_and_keeps_its_weights_asleep(llama):
    from vllm.v1.engine.async_llm import AsyncLLM

    from rlkit.cluster.vllm.actor import EngineOptions, VllmActor, engine_arguments
    from rlkit.cluster.vllm.adapter import engine_adapter

    lora = LoraSettings(rank=24, alpha=None, targets=["q_proj", "down_proj"])
    assert engine_adapter(build.spec(llama, lora=lora)) is None
    spec = build.spec(llama, precision="bf16", lora=lora)
    options = EngineOptions(True, 1, "ipc", True, adapter=engine_adapter(spec))
    found = engine_arguments(spec.for_sampler(), options, VllmActor.extension)
    assert (found.enable_lora, found.max_lora_rank, found.lora_target_modules) == (True, 32, lora.targets)
    for keeps_weights, level in ((True, 1), (False, 2)):
        actor = VllmActor()
        actor.engine, actor.asleep, actor.keeps_weights = create_autospec(AsyncLLM, instance=True), False, keeps_weights
        build.wait(actor.sleep())
        actor.engine.sleep.assert_awaited_once_with(level=level)


def test_the_gpu_runner_holds_adapters_as_the_cpu_runner_does():
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    assert issubclass(GPUModelRunner, LoRAModelRunnerMixin)
    assert callable(Worker.add_lora) and not hasattr(Worker, "replace_adapter")


def test_the_gpu_worker_has_the_methods_that_the_extension_wraps():
    from vllm.v1.worker.gpu_worker import Worker

    from rlkit.cluster.vllm.worker_extension import WorkerExtension

    worker = create_autospec(Worker, instance=True)
    WorkerExtension.report_lack_of_memory(worker, "unused")
    assert worker.execute_model.args[0].called is False and not hasattr(Worker, "report_lack_of_memory")


def test_zero_2_reduces_during_the_backward_pass(two_ranks, llama):
    from tests.cluster.ranks import on_ranks

    build.wait(two_ranks.load(build.spec(llama), 2))
    assert on_ranks(two_ranks, lambda actor: actor.engines[0].engine.optimizer.overlap_comm) == [True, True]


def test_deepspeed_takes_the_config_of_learners_on_gpus(two_ranks, llama):
    from tests.cluster.ranks import on_ranks

    def parsed(actor):
        from deepspeed.runtime.config import DeepSpeedConfig

        from rlkit.cluster.deepspeed.engine import DeepSpeedHost

        placement = Placement("ray", "cuda", "bf16", zero_stage=3, offload="all")
        found = DeepSpeedConfig(DeepSpeedHost(spec, placement, None).config(actor.learners.policy.policy))
        zero = found.zero_config
        return (
            found.bfloat16_config.enabled,
            found.grad_accum_dtype,
            zero.offload_param.pin_memory,
            zero.offload_optimizer.pin_memory,
        )

    build.wait(two_ranks.load(spec := build.spec(llama, precision="bf16"), 0))
    assert on_ranks(two_ranks, parsed)[0] == (True, "fp32", True, True)
