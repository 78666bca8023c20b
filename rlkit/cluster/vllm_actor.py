"""A vLLM engine, as a Ray actor. It has a process of its own because it patches torch and starts torch.distributed."""

import asyncio
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rlkit.core.errors import ConfigError, OutOfMemory, WorkerLost
from rlkit.core.protocols import Completion, Request, Sample, Sampling
from rlkit.core.trace import Floats
from rlkit.model.spec import SamplerSpec

BLOCK_TOKENS = 32
MAX_CACHE_BYTES = 2 << 30  # unless one sequence needs more


class VllmActor:
    extension = "rlkit.cluster.vllm_transfer.WorkerExtension"

    async def load(self, spec: SamplerSpec, threads: int, last_words: Path) -> None:
        os.environ.update(cpu_environment(threads))
        from vllm import AsyncEngineArgs
        from vllm.config import WeightTransferConfig
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest
        from vllm.platforms import current_platform
        from vllm.v1.engine.async_llm import AsyncLLM

        from rlkit.cluster import vllm_transfer

        if not current_platform.is_cpu():
            raise ConfigError(
                "cluster: the installed vLLM does not run on a CPU. On a machine without a GPU, `make setup-all` "
                "in a checkout builds one that does. Or use cluster=embedded."
            )
        arguments = AsyncEngineArgs(
            model=str(spec.folder),
            dtype={"fp32": "float32", "bf16": "bfloat16"}[spec.precision],
            skip_tokenizer_init=True,  # it only ever sees token ids
            generation_config="vllm",  # not the checkpoint's top_k and penalties
            logprobs_mode="processed_logprobs",  # of the distribution that is sampled
            enable_prefix_caching=True,
            max_model_len=spec.max_length,
            max_num_seqs=spec.max_sequences,
            block_size=BLOCK_TOKENS,
            kv_cache_memory_bytes=_cache_bytes(spec),
            enforce_eager=True,
            disable_log_stats=True,
            weight_transfer_config=WeightTransferConfig(backend=vllm_transfer.BACKEND),
            worker_extension_cls=self.extension,
        )
        self.stop_ids, self.last_words = spec.stop_ids, last_words
        self.engine = AsyncLLM.from_engine_args(arguments)
        await self.engine.init_weight_transfer_engine(WeightTransferInitRequest())
        await self.engine.collective_rpc("report_lack_of_memory", args=(str(last_words),))

    async def is_waiting(self) -> bool:
        """It has no other workers to wait for."""
        return False

    async def generate(self, requests: list[Request], sampling: Sampling, cap: int) -> list[list[Completion]]:
        places = asyncio.Semaphore(cap)

        async def complete(request: Request, seed: int) -> Completion:
            async with places:
                return await self._complete(request, seed, sampling)

        # One request for each sample: with n > 1 vLLM seeds sample i with seed + i, and neighbouring seeds overlap.
        with self._core(min(cap, sum(len(request.seeds) for request in requests))):
            return await asyncio.gather(*(asyncio.gather(*(complete(r, seed) for seed in r.seeds)) for r in requests))

    async def score(self, samples: list[Sample], cap: int) -> list[Floats]:
        from vllm.sampling_params import SamplingParams

        places, parameters = asyncio.Semaphore(cap), SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)

        async def scored(sample: Sample) -> Floats:
            tokens = sample.tokens[: sample.targets[-1] + 1].tolist()
            async with places:
                results = self.engine.generate({"prompt_token_ids": tokens}, parameters, uuid.uuid4().hex)
                (result,) = [each async for each in results]
            return np.array([result.prompt_logprobs[t][tokens[t]].logprob for t in sample.targets], np.float32)

        with self._core(min(cap, len(samples))):
            return await asyncio.gather(*map(scored, samples))

    async def start_update(self) -> None:
        with self._core():
            await self.engine.start_weight_update()

    async def receive(self, bucket: Path) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        with self._core():
            await self.engine.update_weights(WeightTransferUpdateRequest({"path": str(bucket)}))

    async def finish_update(self) -> None:
        with self._core():
            await self.engine.finish_weight_update()
            if not await self.engine.reset_prefix_cache():
                raise RuntimeError("vLLM kept its prefix cache, which holds keys and values of the old weights")

    async def shutdown(self) -> None:
        if hasattr(self, "engine"):
            self.engine.shutdown()

    @contextmanager
    def _core(self, sequences: int = 1) -> Iterator[None]:
        """The model runs in a child process, which any exception in a forward pass ends."""
        try:
            yield
        except Exception:
            if self.last_words.exists():
                cause = self.last_words.read_text()
                self.last_words.unlink()
                raise OutOfMemory(cause, sequences, sequences) from None
            if self.engine.errored:
                raise WorkerLost("The vLLM engine died (its core process ended)") from None
            raise

    async def _complete(self, request: Request, seed: int, sampling: Sampling) -> Completion:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        parameters = SamplingParams(
            max_tokens=request.limit(sampling),
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            seed=seed,
            stop_token_ids=sorted(self.stop_ids),
            ignore_eos=True,  # the stop ids above are the only ones
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt = {"prompt_token_ids": request.prompt.tolist()}
        ((output,),) = [result.outputs async for result in self.engine.generate(prompt, parameters, uuid.uuid4().hex)]
        tokens = list(output.token_ids)
        logprobs = [choices[token].logprob for token, choices in zip(tokens, output.logprobs, strict=True)]
        return Completion(np.array(tokens, np.int32), np.array(logprobs, np.float32), tokens[-1] in self.stop_ids)


def cpu_environment(threads: int) -> dict[str, str]:
    return {
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "OMP_NUM_THREADS": str(threads),
        "TORCHINDUCTOR_CACHE_DIR": _compile_cache(),
    }


def _compile_cache() -> str:
    """A folder for each instruction set, since torch.compile's cache does not tell them apart.

    With one that came from an AVX-512 machine, vLLM's log-softmax on an AVX2 one sums half the vocabulary.
    """
    import torch
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return str(Path(cache_dir(), torch.backends.cpu.get_cpu_capability()))


def _cache_bytes(spec: SamplerSpec) -> int:
    from transformers import AutoConfig

    config: Any = AutoConfig.from_pretrained(spec.folder).get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token = 2 * config.num_hidden_layers * heads * head_size * (4 if spec.precision == "fp32" else 2)
    sequence = token * (spec.max_length + 2 * BLOCK_TOKENS)
    return max(2 * sequence, min(spec.max_sequences * sequence, MAX_CACHE_BYTES))
