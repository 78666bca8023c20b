"""From a learner's shards to an ordinary Hugging Face folder, or to a peft adapter."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from rlkit.core.errors import ConfigError
from rlkit.core.files import as_os_error
from rlkit.model.loading import load_model
from rlkit.model.lora import ADAPTER, CONFIG
from rlkit.model.processing import FILES, model_class
from rlkit.model.shards import INDEX, write_tensors


def export_model(shards: Path, target: Path, dtype: torch.dtype = torch.float32, base: Path | None = None) -> None:
    """The shards name tensors as the running model does; transformers knows how each family's files name them.

    Adapters are merged into `base`, which by default is the folder that they were trained on.
    """
    if (shards / CONFIG).exists():
        model = _merged(shards, base, dtype)
        weights = None
    else:
        config = AutoConfig.from_pretrained(shards)
        with torch.device("meta"):
            model = model_class(config).from_config(config, dtype=dtype)
        weights = _mapped(shards)
        weights |= {name: weights[name].to(dtype) for name, _ in model.named_parameters()}  # not the buffers
    # transformers loads a generation config that it would refuse to save (top_k without do_sample, say).
    model.generation_config = GenerationConfig()
    with _writing(target):
        model.save_pretrained(target, state_dict=weights)
        _copy_inputs(shards, target)
    (target / "generation_config.json").write_bytes((shards / "generation_config.json").read_bytes())


def export_adapter(shards: Path, target: Path, dtype: torch.dtype = torch.float32) -> None:
    """In the form that peft and vLLM load."""
    if not (shards / CONFIG).exists():
        raise ConfigError(f"{shards} was trained without LoRA, so it has no adapter. Export it whole.")
    adapters = {name: tensor for name, tensor in _mapped(shards).items() if ".lora_" in name}
    named = {f"base_model.model.{name}".replace(f".{ADAPTER}.", "."): x.to(dtype) for name, x in adapters.items()}
    target.mkdir()
    write_tensors(named, target / "adapter_model.safetensors")
    (target / CONFIG).write_bytes((shards / CONFIG).read_bytes())
    with _writing(target):
        _copy_inputs(shards, target)


def _copy_inputs(shards: Path, target: Path) -> None:
    AutoTokenizer.from_pretrained(shards).save_pretrained(target)
    for name in (name for name in FILES if (shards / name).is_file()):
        (target / name).write_bytes((shards / name).read_bytes())


def _merged(shards: Path, base: Path | None, dtype: torch.dtype) -> Any:
    import peft

    config = peft.LoraConfig.from_pretrained(shards)
    base = base or Path(config.base_model_name_or_path)
    if not (base / "config.json").is_file():
        raise ConfigError(f"The adapters' model is not in {base}. Name its folder with --base.")
    config.base_model_name_or_path = str(base)
    model = peft.get_peft_model(load_model(base, torch.float32, "--base"), config, ADAPTER)
    adapters = _mapped(shards)
    for name, parameter in model.get_base_model().named_parameters():
        if parameter.requires_grad:
            if name not in adapters or adapters[name].shape != parameter.shape:
                raise ConfigError(f"The adapters in {shards} do not fit {base}, at {name}.")
            parameter.data = adapters[name]
    return model.merge_and_unload().to(dtype)


def _mapped(shards: Path) -> dict[str, Tensor]:
    files = sorted(set(json.loads((shards / INDEX).read_text())["weight_map"].values()))
    return {name: tensor for file in files for name, tensor in load_file(shards / file).items()}


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise as_os_error(error, target) from None
