"""Tiny models with a vision tower, of families to which rlkit gives only text."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import tiny

_LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GRID = {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4, "num_position_embeddings": 16}
FAMILIES = {
    "qwen3_5": (_LINEAR, _GRID),
    "qwen3_5_moe": (_LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 32}, _GRID),
    "gemma3": ({}, {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 2}),
}


def make_model(folder, family):
    """Qwen3.5's files also hold a head for multi-token prediction, which transformers does not load."""
    tokenizer, (text, vision) = tiny.make_tokenizer(list("abu:1234")), FAMILIES[family]
    config = transformers.AutoConfig.for_model(
        family,
        text_config=tiny.SHAPE | text | {"vocab_size": len(tokenizer)},
        vision_config=vision | {"hidden_size": 32, "intermediate_size": 32},
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"patch_size": vision["patch_size"]}))
    if family.startswith("qwen"):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        last = "model.language_model.layers.1."
        head = {name.replace(last, "mtp.layers.0."): x + 1 for name, x in tensors.items() if name.startswith(last)}
        save_file(tensors | head, folder / "model.safetensors", {"format": "pt"})
    return folder
