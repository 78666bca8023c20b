"""The sizes of a model that its memory and its arithmetic follow from."""

from dataclasses import dataclass
from typing import Any

from rlkit.model.vision.processing import in_tower, is_vlm

LLAMA_STYLE = ("llama", "mistral", "qwen2", "qwen3")
CHUNK_LOGITS = 1 << 23  # that the learner makes at once: 32 MiB in fp32
ACCELERATOR_FACTOR = 16  # on a GPU, a chunk of a few dozen rows would spend its time reading the weights
KEPT_CHUNKS = 4  # for the backward pass: on a CPU, those of a usual micro-batch


@dataclass(frozen=True)
class Dimensions:
    parameters: int  # without adapters
    adapters: int
    active: int  # the parameters within the layers that are active for one token
    layers: int
    hidden: int
    inner: int  # of the feed-forward block, summed over a token's active experts
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    llama_style: bool = False  # its layers are those that `LeanDecoder` computes
    tower: int = 0  # of the parameters, those that read images
    tower_frozen: bool = False
    tower_activations: int = 0  # the numbers that a backward pass needs, for each image token
    checkpointable: bool = True  # its layers' activations can be computed again

    @classmethod
    def of(cls, model: Any) -> "Dimensions":
        """The model may be on the meta device."""
        from rlkit.model.layers import layers_of

        config = model.config.get_text_config()

        def first(*names: str) -> int:
            """Families name these differently, and some lack them."""
            values = (getattr(config, name, None) for name in names)
            return next((value for value in values if isinstance(value, int) and value > 0), 0)

        hidden, heads = model.get_input_embeddings().embedding_dim, first("num_attention_heads")
        chosen, experts = first("num_experts_per_tok") or 1, first("num_experts", "num_local_experts") or 1
        ends = [end.weight for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end]
        named = dict(model.named_parameters())
        adapters = sum(parameter.numel() for name, parameter in named.items() if ".lora_" in name)
        within = {name: parameter for name, parameter in named.items() if not any(parameter is end for end in ends)}
        tower = sum(within.pop(name).numel() for name in named if in_tower(name))
        return cls(
            parameters=sum(parameter.numel() for parameter in named.values()) - adapters,
            adapters=adapters,
            active=sum(p.numel() * chosen // experts if ".experts." in n else p.numel() for n, p in within.items()),
            layers=first("num_hidden_layers") or 1,
            hidden=hidden,
            inner=chosen * (first("moe_intermediate_size", "intermediate_size") or 4 * hidden),
            heads=heads,
            key_heads=first("num_key_value_heads") or heads,
            head_size=first("head_dim") or hidden // max(heads, 1),
            vocabulary=model.get_input_embeddings().num_embeddings,
            llama_style=config.model_type in LLAMA_STYLE and config.hidden_act == "silu",
            tower=tower,
            tower_frozen=not is_vlm(model.config),
            tower_activations=_tower_activations(model.config) if is_vlm(model.config) else 0,
            checkpointable=bool(layers_of(model)),
        )

    @property
    def trained(self) -> int:
        return self.adapters or self.parameters - self.tower * self.tower_frozen

    @property
    def cached(self) -> int:
        """The elements of KV cache for each token."""
        return 2 * self.layers * self.key_heads * self.head_size

    @property
    def attention_cost(self) -> float:
        """The cost of attending to one more token, relative to that of a token's pass through the weights."""
        return 2 * self.layers * self.heads * self.head_size / self.active

    def training_flops(self, tokens: int, attended: int, predictions: int) -> float:
        """Forward and backward, without what is computed a second time. A frozen weight has no gradient to compute."""
        dense = tokens * self.active + predictions * self.hidden * self.vocabulary
        return (4 if self.adapters else 6) * dense + 6 * attended * self.attention_cost * self.active


def _tower_activations(config: Any) -> int:
    """A layer keeps about 16 times its width for each patch."""
    vision = config.vision_config.to_dict()
    patches = (vision.get("spatial_merge_size") or config.scale_factor) ** 2
    layers = vision.get("depth") or vision["num_hidden_layers"]
    return 16 * patches * layers * vision.get("embed_dim", vision["hidden_size"])
