"""From a learner's shards to an ordinary Hugging Face folder, or to a peft adapter."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from rlkit.core.errors import ConfigError
from rlkit.core.files import writing
from rlkit.core.state import Snapshot
from rlkit.model import weight_files
from rlkit.model.lora import ADAPTER, weights_of
from rlkit.model.pretrained import Pretrained, empty_model
from rlkit.model.reading import load_model
from rlkit.model.train.adapter_records import LEAST_KEPT, record_kept_share, recorded_base, wrong_base
from rlkit.model.train.shards import stored_name, write_tensors
from rlkit.model.vision.processing import copy_processor_files, in_tower
from rlkit.model.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, UNUSED, has_adapter, unused_tensors


def export_model(shards: Path, target: Path, dtype: torch.dtype = torch.float32, base: Path | None = None) -> None:
    """The shards name tensors as the running model does; transformers knows how each family's files name them.

    Adapters are merged into `base`, which by default is the folder that they were trained on.
    """
    if has_adapter(shards):
        _export_merged(shards, target, dtype, base or _named_base(shards))
        return
    model = empty_model(shards, dtype=dtype)
    weights = (load_file(shards / UNUSED) if (shards / UNUSED).exists() else {}) | _mapped(shards)
    weights |= {name: weights[name].to(dtype) for name, _ in model.named_parameters()}  # not the buffers
    _save(model, weights, shards, target)


def export_adapter(shards: Path, target: Path, dtype: torch.dtype = torch.float32, base: Path | None = None) -> None:
    """peft loads the model that the adapter's config names, so that folder must not hold another one by now."""
    if not has_adapter(shards):
        raise ConfigError(f"{shards} was trained without LoRA, so it has no adapter. Export it whole.")
    named = base or _named_base(shards)
    if base or (named / "config.json").is_file():
        _check_base(shards, named)
    write_adapter(shards, target, dtype)
    config = json.loads((shards / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": str(named.absolute())}
    (target / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
    with writing(target):
        _copy_inputs(shards, target)


def write_adapter(shards: Path, target: Path, dtype: torch.dtype) -> None:
    """In the form that peft and vLLM load."""
    adapters = {name: tensor for name, tensor in _mapped(shards).items() if ".lora_" in name}
    named = {f"base_model.model.{name}".replace(f".{ADAPTER}.", "."): x.to(dtype) for name, x in adapters.items()}
    target.mkdir()
    write_tensors(named, target / ADAPTER_WEIGHTS)
    (target / ADAPTER_CONFIG).write_bytes((shards / ADAPTER_CONFIG).read_bytes())


def write_merged_copy(folder: Path, target: Path) -> None:
    """Of a model that has an adapter beside its weights, which vLLM cannot read."""
    model = load_model(folder, torch.float32, "model.path")
    _save(model, model.state_dict(), folder, target)


def _save(model: Any, weights: dict[str, Tensor], source: Path, target: Path) -> None:
    # transformers loads a generation config that it would refuse to save (top_k without do_sample, say).
    model.generation_config = GenerationConfig()
    with writing(target):
        model.save_pretrained(target, state_dict=weights)
        _copy_inputs(source, target)
    if (generation := source / "generation_config.json").is_file():
        (target / generation.name).write_bytes(generation.read_bytes())


def _copy_inputs(source: Path, target: Path) -> None:
    AutoTokenizer.from_pretrained(source).save_pretrained(target)
    copy_processor_files(source, target, {})


def _named_base(shards: Path) -> Path:
    return Path(json.loads((shards / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"])


def _check_base(shards: Path, base: Path) -> None:
    """A checkpoint with no record of its base still has that model's fingerprint, in its run's experiment."""
    if not (base / "config.json").is_file():
        raise ConfigError(f"The adapters' model is not in {base}. Name its folder with --base.")
    if digest := recorded_base(shards):
        fits = digest == weight_files.weights_digest(base, "--base")
    else:
        model = Pretrained(str(base), "--base")
        model.fetch_weights()
        fits = Snapshot.read(shards, "state")["run"]["experiment"]["model.path"]["content"] == model.fingerprint()
    if not fits:
        raise ConfigError(wrong_base(base, "name that folder with --base in `python -m rlkit.export`"))


def _export_merged(shards: Path, target: Path, dtype: torch.dtype, base: Path) -> None:
    _check_base(shards, base)
    adapted = _adapted(shards, base)
    kept = _kept_in_bf16(adapted)
    if dtype == torch.bfloat16 and kept < LEAST_KEPT:
        raise ConfigError(
            f"--dtype: the adapters add so little to each weight that the merged model would keep only {kept:.0%} of "
            "it in bf16. Export with --dtype fp32, or the adapter alone with --adapter."
        )
    model = adapted.merge_and_unload().to(dtype)
    _save(model, unused_tensors(base, model, "--base") | model.state_dict(), shards, target)
    record_kept_share(target, kept)


def _adapted(shards: Path, base: Path) -> Any:
    import peft

    config = peft.LoraConfig.from_pretrained(shards)
    config.base_model_name_or_path = str(base)
    model = peft.get_peft_model(load_model(base, torch.float32, "--base"), config, ADAPTER)
    adapters = _mapped(shards)
    for name, parameter in model.get_base_model().named_parameters():
        stored = adapters.get(stored_name(name, adapters))
        if parameter.requires_grad and not in_tower(name):
            if stored is None or stored.shape != parameter.shape:
                raise ConfigError(f"The adapters in {shards} do not fit {base}, at {name}.")
            parameter.data = stored
    return model


def _kept_in_bf16(model: Any) -> float:
    """The share of the adapters' change that the rounded weights have, as a projection. Noise alone leaves it at 1."""
    kept = whole = 0.0
    for weight in weights_of(model).values():
        if weight.delta:
            base, delta = weight.parts[0].detach(), weight.delta(ADAPTER).detach()
            kept += (((base + delta).bfloat16().float() - base.bfloat16().float()) * delta).sum().item()
            whole += delta.square().sum().item()
    return kept / whole if whole else 1.0


def _mapped(shards: Path) -> dict[str, Tensor]:
    return weight_files.mapped(shards, weight_files.shard_files(shards), "the checkpoint")
