"""Tiny vision-language models, a batch with pictures, and what plain transformers makes of it, sample by sample."""

import json

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

import rlkit
from rlkit.core.protocols import Request, Sampling
from rlkit.data.templating.rendering import Renderer
from rlkit.model.pretrained import Pretrained
from tests.support import build, gradients, naive
from tests.support.build import wait
from tests.support.models import tiny

TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
SPECIAL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILES, "<in>", "<out>", "<v>"]
TEMPLATE = (  # as some real ones, it has no use for content that is plain text
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{{ eos_token }}{% endfor %}a:"
)
GRID = {"depth": 2, "num_heads": 2, "patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
WIDTHS = {"hidden_size": 64, "intermediate_size": 48}
TOWERS = {
    "idefics3": {**WIDTHS, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8},
    "qwen2_vl": {**GRID, "embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2},
    "qwen2_5_vl": {**GRID, **WIDTHS, "out_hidden_size": 64, "window_size": 16, "fullatt_block_indexes": [1]},
    "qwen3_vl": {
        **GRID,
        **WIDTHS,
        "out_hidden_size": 64,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
    },
}
TOWERS["smolvlm"] = TOWERS["idefics3"]


def make_model(folder, family="idefics3", layers=2):
    tiled = "vl" not in family.split("_")
    tokenizer = tiny.make_tokenizer(template=TEMPLATE.replace("IMAGE", "<image>" if tiled else "<in><image><out>"))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>", *SPECIAL]})
    ids = dict(zip(SPECIAL, tokenizer.convert_tokens_to_ids(SPECIAL), strict=True))
    text = tiny.SHAPE | {"vocab_size": len(tokenizer), "num_hidden_layers": layers, "num_attention_heads": 2}
    text |= {"num_key_value_heads": 1, "tie_word_embeddings": False, "pad_token_id": None}
    if tiled:
        text["model_type"], own = "llama", {"scale_factor": 2}
        sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
        kind = "Idefics3" if family == "idefics3" else "SmolVLM"
        images = {"image_processor_type": f"{kind}ImageProcessor", "processor_class": f"{kind}Processor", **sizes}
    else:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
        own = {"vision_start_token_id": ids["<in>"], "vision_end_token_id": ids["<out>"], "video_token_id": ids["<v>"]}
        images = {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 4,
            "min_pixels": 64,
            "max_pixels": 1600,
        }
    torch.manual_seed(0)
    parts = {"text_config": text, "vision_config": TOWERS[family] | {"initializer_range": 0.1}}
    config = transformers.AutoConfig.for_model(
        family, image_token_id=ids["<image>"], tie_word_embeddings=False, **parts, **own
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tiny.EOS, tiny.END]}))
    if tiled:
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    return folder


def noise(seed, width=40, height=24):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def task(question, *pictures):
    return rlkit.Task([{"role": "user", "content": question}], "1", images=pictures)


# One question on two pictures of a size, a picture that is used again, two in one prompt, and none.
TASKS = [
    task("what?", noise(0)),
    task("what?", noise(1)),
    task("this <image> or <image>?", noise(2, 20, 50), noise(0)),
    task("only text"),
]


def prompts(folder, tasks=TASKS):
    model = Pretrained(str(folder))
    return [Renderer(model.tokenizer, {}, expander=model.processor).prompt(each) for each in tasks]


def spec(folder, **changes):
    return build.spec(folder, most_images=2, **changes)


def trace(prompt, response, reward=0.0):
    made = build.trace(reward)
    made.task = prompt.task
    made.branches = [rlkit.Branch.reply(prompt.tokens, response, np.zeros(len(response)), prompt.images)]
    return made


def groups(folder, tasks=TASKS):
    rng = np.random.default_rng(0)
    return [
        [trace(prompt, rng.integers(3, 250, size), rng.random()) for size in (1, 9, 4)]
        for prompt in prompts(folder, tasks)
    ]


def forward(model, folder, tokens, pictures, **options):
    """The model's own forward pass, which finds the placeholders and the positions by itself."""
    inputs = {"input_ids": torch.tensor(np.array(tokens)).long()[None]}
    if pictures:
        processor, opened = transformers.AutoImageProcessor.from_pretrained(folder), [p.open() for p in pictures]
        gridded = hasattr(processor, "merge_size")
        inputs |= processor(opened if gridded else [opened], return_tensors="pt")
        inputs |= {"mm_token_type_ids": (inputs["input_ids"] == model.config.image_token_id).long()} if gridded else {}
    return model(**inputs, use_cache=False, **options)


def logprobs(model, folder, branch, temperature=1.0):
    logits = forward(model, folder, branch.tokens, [placed.image for placed in branch.images]).logits[0]
    targets = np.flatnonzero(branch.mask)
    return (logits / temperature).log_softmax(-1)[targets - 1, branch.tokens[targets].astype(int)]


def assert_naive_gradient(check, folder, tasks=TASKS):
    batch = groups(folder, tasks)
    (update,) = build.updates(check.cluster, batch, "trainer.minibatches=1", "trainer.lr=0")
    terms = [
        -advantage * logprobs(check.model, folder, made.branches[0], gradients.TEMPERATURE)
        for group in batch
        for made, advantage in zip(group, naive.advantages([each.reward for each in group]), strict=True)
    ]
    unused = sum(0 * parameter.sum() for parameter in check.model.parameters())
    expected = naive.gradient(check.model, torch.cat(terms).mean() + unused)
    outcome, found = check.apply(update)
    naive.assert_same_gradient(found, expected, 1e-4)
    assert outcome.grad_norm == pytest.approx(naive.norm(expected), rel=1e-4)


def assert_samples_as(cluster, folder, weights=None):
    """Returns the log-probs of the first tokens."""
    model, asked = tiny.load(weights or folder), prompts(folder)
    requests = [Request(prompt.tokens, [1, 2, 3], images=prompt.images) for prompt in asked]
    firsts = []
    for prompt, group in zip(asked, wait(cluster.generate(requests, Sampling(6, 0.7))), strict=True):
        for each in (each for each in group if model.config.image_token_id not in each.tokens):
            expected = logprobs(model, folder, trace(prompt, each.tokens).branches[0], 0.7)
            assert each.logprobs == pytest.approx(expected.tolist(), abs=2e-4)
            firsts.append(each.logprobs[0])
    assert len(firsts) > 8
    return firsts
