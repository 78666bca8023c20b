"""The model and the workloads of the GPU benchmark. Nothing is downloaded: weights and prompts are random."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from rlkit.cluster.hardware import best_precision, find_device, free_memory
from rlkit.cluster.memory_plan import MemoryPlan
from rlkit.cluster.placement import Placement
from rlkit.cluster.sizing import UserSizes, fit
from rlkit.core.trace import Tokens
from rlkit.model.dimensions import Dimensions
from tools.bench_trainers import GROUP_SIZE


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int
    limit: int
    mean_reply: int | None = None  # None runs every reply to the limit

    def prompt_ids(self, vocabulary: int) -> list[Tokens]:
        return list(np.random.default_rng(0).integers(1, vocabulary, (self.prompts, self.prompt_tokens), np.int32))

    def stop_ids(self, vocabulary: int) -> list[int]:
        """A random model samples nearly uniformly, so these give replies of geometric length with about that mean."""
        return list(range(vocabulary // self.mean_reply)) if self.mean_reply else []


WORKLOADS = {
    "short": Workload(32, 128, 128),
    "long_prompt": Workload(4, 4000, 64),
    "long_tail": Workload(8, 128, 4000, 800),
}
TINY_WORKLOADS = {"short": Workload(2, 8, 8), "long_prompt": Workload(1, 200, 4), "long_tail": Workload(2, 8, 64, 16)}

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_KEYS_OF_ALL = {"head_dim": 128, "vocab_size": 151936}
SHAPES = {
    "Qwen3-4B": dict(zip(_KEYS, (2560, 9728, 36, 32, 8), strict=True)) | _KEYS_OF_ALL,
    "Qwen3-1.7B": dict(zip(_KEYS, (2048, 6144, 28, 16, 8), strict=True)) | _KEYS_OF_ALL,
    "Qwen3-0.6B": dict(zip(_KEYS, (1024, 3072, 28, 16, 8), strict=True)) | _KEYS_OF_ALL,
}
TINY_SHAPES = {"tiny": dict(zip(_KEYS, (64, 96, 2, 4, 2), strict=True)) | {"head_dim": 32, "vocab_size": 512}}


def device() -> str:
    return "cuda" if find_device("auto", "") == "cuda" else "cpu"


def workloads() -> dict[str, Workload]:
    return WORKLOADS if device() == "cuda" else TINY_WORKLOADS


def plans(config: Any) -> dict[str, MemoryPlan]:
    """Of full training in one process, for each workload."""
    with torch.device("meta"):
        dimensions = Dimensions.of(transformers.AutoModelForCausalLM.from_config(config))
    placement = Placement("embedded", device(), best_precision(device()), free_memory(device()))
    return {
        name: fit(
            MemoryPlan(
                placement=placement,
                policy=dimensions,
                critic=None,
                frozen=(),
                training=True,
                copies_the_policy=False,
                overlap=False,
                prompt_tokens=own.prompt_tokens,
                response_tokens=own.limit,
                longest_reply=own.limit,
                group_size=GROUP_SIZE,
                minibatch_traces=own.prompts * GROUP_SIZE,
                most_samples=own.prompts * GROUP_SIZE,
                most_prompts=own.prompts,
            ),
            UserSizes(),
        )
        for name, own in workloads().items()
    }


def write_model(folder: Path) -> dict[str, Any]:
    """The largest shape that fits, with a tokenizer whose words are the ids."""
    for name, shape in (SHAPES if device() == "cuda" else TINY_SHAPES).items():
        config = transformers.Qwen3Config(**shape, tie_word_embeddings=True, max_position_embeddings=40960)
        if all(plan.fits for plan in plans(config).values()):
            torch.manual_seed(0)
            with torch.device(device()):
                model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(folder)
            _write_tokenizer(folder, config.vocab_size)
            return {"shape": name, "parameters": model.num_parameters()}
    raise RuntimeError(f"By the memory plan, not even {name} can be trained on this device.")


def _write_tokenizer(folder: Path, vocabulary: int) -> None:
    backend = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(vocabulary)}, "<0>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<0>", pad_token="<0>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
