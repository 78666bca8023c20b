"""A Llama-style decoder on its own weights, with a third of the stock code's operations and half of its activations."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlkit.model.attention import Attend
from rlkit.model.fused import Affine, Norm, added_product, normed_products


class _Layer(NamedTuple):
    attention_norm: Norm
    attention_in: tuple[Affine, ...]
    head_norms: list[nn.Module]  # of the queries and the keys, in Qwen3
    attention_out: Affine
    mlp_norm: Norm
    mlp_in: tuple[Affine, ...]
    mlp_out: Affine


class LeanDecoder:
    def __init__(self, decoder: Any) -> None:
        self.decoder, self.layers = decoder, [_parts(layer) for layer in decoder.layers]
        self.head_size, self.scale = decoder.layers[0].self_attn.head_dim, decoder.layers[0].self_attn.scaling

    def __call__(self, embedded: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """From [batch, tokens, width] to the last hidden states."""
        half, by_head = self.head_size // 2, (*positions.shape, -1, self.head_size)
        cos, sin = (x[:, :, None] for x in self.decoder.rotary_emb(embedded, positions))
        sin = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)
        x = embedded.flatten(0, 1)
        for index, layer in enumerate(self.layers):
            *turned, value = (y.view(by_head) for y in normed_products(x, layer.attention_norm, layer.attention_in))
            if layer.head_norms:
                turned = [norm(y) for norm, y in zip(layer.head_norms, turned, strict=True)]
            query, key = ((y.roll(half, -1) * sin).addcmul_(y, cos).transpose(1, 2) for y in turned)
            attended = attend(index, query, key, value.transpose(1, 2), self.scale).transpose(1, 2)
            x = added_product(x, attended.reshape(x.shape[0], -1), None, layer.attention_out)
            up, gate = normed_products(x, layer.mlp_norm, layer.mlp_in)
            x = added_product(x, up, gate, layer.mlp_out)
        return self.decoder.norm(x).view(embedded.shape)


def _parts(layer: Any) -> _Layer:
    def affine(linear: Any) -> Affine:
        return Affine(linear.weight, linear.bias)

    def norm(module: Any) -> Norm:
        return Norm(module.weight, torch.tensor(module.variance_epsilon))

    attention, mlp = layer.self_attn, layer.mlp
    return _Layer(
        norm(layer.input_layernorm),
        (affine(attention.q_proj), affine(attention.k_proj), affine(attention.v_proj)),
        [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else [],
        affine(attention.o_proj),
        norm(layer.post_attention_layernorm),
        (affine(mlp.up_proj), affine(mlp.gate_proj)),
        affine(mlp.down_proj),
    )
