"""From a learner's shards to an ordinary Hugging Face folder."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from rlkit.core.files import as_os_error
from rlkit.model.shards import INDEX


def export_model(shards: Path, target: Path, dtype: torch.dtype = torch.float32) -> None:
    """The shards name tensors as the running model does; transformers knows how each family's files name them."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(shards), dtype=dtype)
    files = sorted(set(json.loads((shards / INDEX).read_text())["weight_map"].values()))
    weights = {name: tensor for file in files for name, tensor in load_file(shards / file).items()}  # mapped, not read
    weights |= {name: weights[name].to(dtype) for name, _ in model.named_parameters()}  # not the buffers
    # transformers loads a generation config that it would refuse to save (top_k without do_sample, say).
    model.generation_config = GenerationConfig()
    try:
        model.save_pretrained(target, state_dict=weights)
        AutoTokenizer.from_pretrained(shards).save_pretrained(target)
    except Exception as error:
        raise as_os_error(error, target) from None
    (target / "generation_config.json").write_bytes((shards / "generation_config.json").read_bytes())
