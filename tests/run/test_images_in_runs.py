import json

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlkit
from rlkit.core.errors import CorruptWeights
from rlkit.model.train.learner import Learner
from tests.support import runs
from tests.support.models import sight, tiny

pytestmark = pytest.mark.slow
PLUGIN = """
import rlkit

@rlkit.environment("twice")
async def twice(task, chat):
    await chat.reply()
    if task.answer == "2":
        chat.messages[1]["content"] = "forgotten"  # so that the context is written anew
    chat.add("user", "<image> is text here")
    await chat.reply()

@rlkit.reward("fickle")
def fickle(trace, context):
    return context.rng.random() * (context.step == 1)

@rlkit.weighter("own_picture")
def own_picture(trace):
    assert [placed.image for placed in trace.branches[0].images] == list(trace.task.images)
    number = int(trace.task.answer)
    assert [image.size for image in trace.task.images] == [(20 + 10 * number, 24)] * (number > 0)
    return [branch.mask * 1.0 for branch in trace.branches]
"""


@pytest.fixture
def job(job, seer, tmp_path):
    """Three rows with a picture each, and one without."""
    for number in (1, 2, 3):
        sight.noise(number, 20 + 10 * number).save(tmp_path / f"{number}.png")
    rows = [
        {"prompt": "what?", "answer": str(n), "image": f"{n}.png" * (n > 0), "demonstration": "so"} for n in range(4)
    ]
    (tmp_path / "seeing.py").write_text(PLUGIN)
    data, plugins = runs.write_lines(tmp_path / "data.jsonl", rows), f"{runs.PLUGINS},{tmp_path / 'seeing.py'}"
    return [*job, f"model.path={seer}", f"task.train={data}", f"plugins=[{plugins}]", "trainer.prompts_per_step=4"]


def test_a_run_with_grounding_logs_it_shows_the_image_and_exports_the_processor(job, seer, tmp_path):
    grounded = ["task.rewards=[checksum,image_grounding]", "algorithm.weighters=image_attention"]
    frozen = ["model.freeze_vision=true", "model.processor_kwargs.do_image_splitting=false"]
    result = rlkit.train([*job, *grounded, *frozen, f"task.eval={tmp_path / 'data.jsonl'}", "trainer.steps=4"])
    run, line = result.output_dir, result.metrics[1]
    assert line["sampler/logprob_gap"] < 1e-5 and line["grad_norm"] > 0 and line["weighter/image_attention/max"] > 1
    assert line["grounding/ratio"] > 0 and 0 < line["grounding/image_attention"] < 1 / 4
    rows = runs.rollouts(run, 1)
    assert all(any(r["scores"]["image_grounding"] for r in own) == ("images" in own[0]) for own in runs.groups(rows))
    assert all((run / f"thumbnails/{digest}.jpg").exists() for row in rows for digest in row.get("images", ()))
    assert "samples/rollouts/image_1" in EventAccumulator(str(run / "tensorboard")).Reload().Tags()["images"]
    assert transformers.AutoProcessor.from_pretrained(run / "model").image_processor.do_image_splitting is False
    before, after = tiny.load(seer).state_dict(), tiny.load(run / "model").state_dict()
    assert all(torch.equal(after[name], x) == ("vision" in name or "connector" in name) for name, x in before.items())


@pytest.mark.parametrize("logged", [False, True])
def test_attention_is_measured_only_when_something_wants_it(job, monkeypatch, logged):
    if not logged:
        monkeypatch.setattr("rlkit.grounding.recorder.AttentionRecorder", None)
    (line,) = rlkit.train([*job, "trainer.steps=1", f"log.image_attention={logged}"]).metrics
    assert ("grounding/ratio" in line) == logged


@pytest.mark.parametrize(
    "overrides",
    [
        ["algorithm=ppo"],
        ["algorithm=opsd"],
        ["task.environment=twice"],
        ["rollout.max_staleness=1"],
        ["model.lora.rank=2"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_the_qwen_family_trains_with_other_parts(job, tmp_path, overrides):
    folder = sight.make_model(tmp_path / "qwen", "qwen2_5_vl")
    result = rlkit.train(
        [*job, f"model.path={folder}", "rollout.max_response_tokens=300", "trainer.steps=1", *overrides]
    )
    assert result.metrics[0]["sampler/logprob_gap"] < 1e-4 and result.metrics[0]["grad_norm"] > 0
    assert json.loads((result.output_dir / "model/preprocessor_config.json").read_text())["patch_size"] == 4
    assert type(tiny.load(result.output_dir / "model")) is transformers.Qwen2_5_VLForConditionalGeneration


def test_replayed_groups_keep_their_own_images_across_a_resume(job, tmp_path):
    job += ["task.rewards=fickle", "algorithm.replay.capacity=8", "algorithm.weighters=own_picture", "algorithm=grpo"]
    whole = rlkit.train([*job, f"output_dir={tmp_path / 'whole'}"])
    rlkit.train([*job, "trainer.steps=1"])
    resumed = rlkit.train(job)
    assert whole.metrics[1]["replay/fraction"] == 1
    assert runs.without_timings(resumed.output_dir) == runs.without_timings(whole.output_dir)
    assert runs.contents(resumed.output_dir / "model") == runs.contents(whole.output_dir / "model")


def test_mistakes_are_named_before_any_weights_load(job, llama, seer):
    mistakes = {
        f"model.path={llama}": r"line 2: it has an image, and rlkit cannot give images",
        "model.processor_kwargs.do_resize=false": "model.processor_kwargs: with these",
        "task.prompt_template=<image><image>{prompt}": "2 places for an image",
        "task.image_key=scan": "has an image in 'scan'",
        "task.raw_prompts=true": "needs a chat template",
        "model.processor_kwargs.do_image_spliting=false": "do_image_splitting",
        "task.rewards=[image_grounding,checksum]": "task.correct",
        "task.max_image_pixels=800": r"line 3: .*40 x 24 pixels",
        "rollout.max_prompt_tokens=20 task.overlong_prompts=refuse": "3 of 4 prompts are longer",
    }
    for overrides, problem in mistakes.items():
        with pytest.raises(rlkit.ConfigError, match=problem):
            rlkit.train([*job, *overrides.split(), "dry_run=true"])


def test_images_that_go_unseen_are_warned_of(job, digits, llama, tmp_path, capsys):
    unnamed = runs.write_lines(tmp_path / "unnamed.jsonl", [{"prompt": "<image>what?", "answer": "1", "scan": "1.png"}])
    warnings = {
        f"task.train={unnamed}": "1 prompts have an <image> and no image",
        f"task.train={digits}": "its rows have no image",
        f"task.train={digits} model.path={llama} task.rewards=[checksum,image_grounding]": "'image_grounding' has no",
    }
    for overrides, warning in warnings.items():
        rlkit.train([*job, *overrides.split(), "dry_run=true"])
        assert warning in capsys.readouterr().out
    rlkit.train([*job, f"task.train={unnamed}", "task.image_key=scan", "dry_run=true"])
    assert "no image" not in capsys.readouterr().out


def test_weights_that_a_reward_finds_unsound_are_not_saved(job, tmp_path, monkeypatch):
    score, calls = Learner.score, []

    def spoilt(*given):
        calls.append(1)
        return [found * (1 if len(calls) == 1 else float("nan")) for found in score(*given)]

    monkeypatch.setattr(Learner, "score", spoilt)
    with pytest.raises(CorruptWeights):
        rlkit.train([*job, "task.rewards=[checksum,image_grounding]", "task.on_reward_error=count"])
    assert not (tmp_path / "run/checkpoints").exists()
