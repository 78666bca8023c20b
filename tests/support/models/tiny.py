"""Tiny random models and tokenizers, made without the hub."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS, END = 0, 1, 2  # the pad id is EOS, and END is a second stop id
SPECIAL = ["<s>", "</s>", "<end>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{{ opening }}{% endif %}"
)
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "tie_word_embeddings": True,
}


def make_tokenizer(alphabet=None, template=TEMPLATE):
    """Byte-level, with the one merge "a" + "b". It adds BOS by itself, as Llama's does."""
    symbols = [*SPECIAL, *(alphabet or sorted(pre_tokenizers.ByteLevel.alphabet())), "ab"]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", extra_special_tokens=["<end>"]
    )
    tokenizer.chat_template = template
    return tokenizer


def make_model(folder, family="llama", tokenizer=None, seed=0, **config):
    """Its generation config has two stop ids, and sampling settings that rlkit must ignore."""
    tokenizer = tokenizer or make_tokenizer()
    torch.manual_seed(seed)
    settings = transformers.AutoConfig.for_model(family, **{"vocab_size": len(tokenizer), **SHAPE, **config})
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    generation = {"eos_token_id": [EOS, END], "top_k": 1, "temperature": 0.1, "repetition_penalty": 5.0}
    generation |= {"presence_penalty": 1.5, "frequency_penalty": 1.0}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def load(folder):
    sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


def with_adapters(folder, lora, seed=0):
    """As peft's own documentation makes them."""
    import peft

    model = load(folder)
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha or lora.rank, target_modules=lora.targets)
    return peft.get_peft_model(model, config).eval()


def add_an_adapter(folder, targets=("q_proj", "down_proj"), **options):
    """Save one that is not zero beside the folder's weights, and return peft's model with it."""
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=list(targets), **options)
    torch.manual_seed(1)
    model = peft.get_peft_model(load(folder), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model
