"""LoRA through peft. The adapters go into the model in place, so all else treats it as the model that it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlkit.config.settings import LoraSettings
from rlkit.core.errors import ConfigError
from rlkit.model.vision.processing import TOWER, in_tower

ADAPTER = "default"


@dataclass(frozen=True)
class Weight:
    """One tensor of the model as it is without adapters, with what they add to it."""

    parts: list[nn.Parameter]  # the base weight, then its adapter's
    delta: Callable[[str], Tensor] | None = None

    def merged(self, dtype: torch.dtype) -> Tensor:
        base = self.parts[0].detach()
        return (base.float() + self.delta(ADAPTER).detach() if self.delta else base).to(dtype, copy=True)


def add_adapters(model: Any, lora: LoraSettings, seed: int = 0) -> None:
    """They depend on the seed alone, so every rank and back end starts from the same ones. All else is frozen."""
    import peft

    config = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha or lora.rank, target_modules=target_names(model, lora), task_type="CAUSAL_LM"
    )
    if any(in_tower(name) for name, _ in model.named_parameters()):
        config.exclude_modules = rf".*\b({'|'.join(TOWER)})\..*"
    config.fan_in_fan_out = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config.base_model_name_or_path = model.name_or_path
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(config, model, ADAPTER)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    layers = _adapted(model).values()
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def weights_of(model: nn.Module) -> dict[str, Weight]:
    """By the names that they have without adapters. A tied output layer is not among them."""
    adapted, found = _adapted(model), {}
    for name, parameter in model.named_parameters():
        owner, _, kind = name.rpartition(".base_layer.")
        if owner and kind == "weight":
            layer = adapted[owner]
            parts = [parameter, layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight]
            found[f"{owner}.weight"] = Weight(parts, layer.get_delta_weight)
        elif ".lora_" not in name:
            found[name.replace(".base_layer.", ".")] = Weight([parameter])
    return found


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "base_layer")}


def target_names(model: Any, lora: LoraSettings) -> list[str]:
    """peft passes over a name that matches nothing, so long as another does.

    In a mixture of experts only attention is adapted: peft would take a feed-forward layer's name for the experts' too.
    """
    mixture = any(".experts." in name for name, _ in model.named_parameters())
    linear = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        and module is not model.get_output_embeddings()
        and not in_tower(name)
        and (not mixture or "attn" in name or "attention" in name)
    }
    if lora.targets == "all-linear":
        return sorted(linear)
    if unknown := sorted(set(lora.targets) - linear):
        raise ConfigError(
            f"model.lora.targets: '{unknown[0]}' is not one of the layers that can be adapted. "
            f"Choose from: {', '.join(sorted(linear))}."
        )
    return lora.targets
