import runpy
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import rlkit
from rlkit.cluster import placement
from tests.support import runs
from tests.support.models import tiny


@pytest.fixture
def weightless(toy, tmp_path):
    return shutil.copytree(toy, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors"))


def test_a_dry_run_needs_no_weights_and_writes_nothing(job, weightless, tmp_path, capsys):
    assert rlkit.train([*job, f"model.path={weightless}", "dry_run=true"]).output_dir is None
    shown = capsys.readouterr().out
    assert f"{tiny.load(job[0].partition('=')[2]).num_parameters():,} parameters" in shown
    assert "embedded on cpu (auto: no GPU in use)" in shown
    assert not (tmp_path / "run").exists()
    with pytest.raises(rlkit.ConfigError, match=r"lacks model.safetensors"):
        rlkit.train([*job, f"model.path={weightless}"])


def test_a_checkpoint_with_missing_tensors_is_not_trained_from_random_ones(job, toy, weightless):
    weights = load_file(toy / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, weightless / "model.safetensors")
    with pytest.raises(rlkit.ConfigError, match=r"no weights for 1 tensors, such as model.norm.weight"):
        rlkit.train([*job, f"model.path={weightless}"])


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("generation_config.json", lambda text: text[:10]),
        ("tokenizer.json", lambda text: "{}"),
        ("config.json", lambda text: text.replace('"vocab_size": 12', '"vocab_size": 16')),
    ],
)
def test_a_damaged_model_folder_is_named(job, toy, tmp_path, file, damage):
    folder = shutil.copytree(toy, tmp_path / "damaged")
    (folder / file).write_text(damage((folder / file).read_text()))
    with pytest.raises(rlkit.ConfigError, match=r"model.path: .*damaged"):
        rlkit.train([*job, f"model.path={folder}"])


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_looked_for(job, weightless, capsys):
    transformers.LlamaConfig(hidden_size=65536, intermediate_size=262144, num_hidden_layers=32).save_pretrained(
        weightless
    )
    with pytest.raises(rlkit.ConfigError, match=r"does not fit on cpu: it needs at least [\d.]+ GiB.*[\d.]+ GiB free"):
        rlkit.train([*job, f"model.path={weightless}"])
    rlkit.train([*job, f"model.path={weightless}", "dry_run=true"])
    assert "does not fit" in capsys.readouterr().out


def test_a_missing_extra_is_named(job, monkeypatch):
    monkeypatch.setattr(placement, "find_spec", lambda package: None)
    with pytest.raises(rlkit.ConfigError, match=r"needs the extra rlkit\[cluster\], and lacks ray, deepspeed, vllm"):
        rlkit.train([*job, "cluster=ray_cpu"])


def test_a_driver_that_is_too_old_is_named(job, monkeypatch, capsys):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # which asks the driver's own library
    monkeypatch.setattr(torch.cuda, "init", refuse)
    rlkit.train([*job, "cluster.device=auto", "dry_run=true"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "driver on your system is too old (found version 12020)" in shown and "no GPU" not in shown
    with pytest.raises(rlkit.ConfigError, match=r"too old.*Update the NVIDIA driver"):
        rlkit.train([*job, "cluster.device=cuda"])
    with pytest.raises(SystemExit, match="too old"):
        runpy.run_module("tools.has_gpu", run_name="__main__")


def test_overlong_prompts_are_counted_after_templating(job, tmp_path, capsys):
    data = runs.write_lines(tmp_path / "d.jsonl", [{"prompt": "1" * n, "answer": "1"} for n in (4, 5)])
    rlkit.train([*job, f"task.train={data}", "rollout.max_prompt_tokens=10", "dry_run=true"])
    assert "1 of 2 prompts are longer than rollout.max_prompt_tokens (10)" in capsys.readouterr().out
    with pytest.raises(rlkit.ConfigError, match="2 of 2 prompts are longer"):
        rlkit.train([*job, f"task.train={data}", "rollout.max_prompt_tokens=9"])


def test_many_short_prompts_fit_a_model_with_few_positions(job, tmp_path):
    model = tiny.make_model(tmp_path / "m", max_position_embeddings=24)
    data = runs.write_lines(tmp_path / "d.jsonl", [{"prompt": str(n), "answer": "1"} for n in range(2000)])
    assert len(rlkit.train([*job, f"model.path={model}", f"task.train={data}"]).metrics) == 2


def test_a_response_may_not_run_past_the_models_positions(job):
    with pytest.raises(rlkit.ConfigError, match="the model has 1024 positions"):
        rlkit.train([*job, "rollout.max_response_tokens=1020"])


@pytest.mark.parametrize(
    ("override", "warning"),
    [("trainer.minibatches=1", "clip range cannot bind"), ("rollout.top_p=0.9", "top_p below 1")],
)
def test_a_setting_that_misleads_is_warned_of(job, capsys, override, warning):
    rlkit.train([*job, "dry_run=true", "task.rewards=math"])  # the audit rightly warns of the job's own reward
    assert "warning" not in capsys.readouterr().out
    rlkit.train([*job, "dry_run=true", override])
    assert warning in capsys.readouterr().out


def test_a_reward_given_by_path_can_be_removed(plan):
    rewards = plan("task.rewards=[j.py:judge,checksum]", "task.rewards.judge=false").tasks.rewards
    assert [reward.name for reward in rewards] == ["checksum"]
