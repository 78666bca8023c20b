"""Layouts and memory plans, for hardware that is described and need not be here."""

import re
import shutil
from contextlib import nullcontext

import pytest
import transformers

import rlkit
from rlkit.cluster import placement
from rlkit.cluster.hardware import Node
from rlkit.launch.entry import compose
from rlkit.records.terminal import Terminal
from rlkit.run.models import _policy_spec
from rlkit.run.plan import make_plan
from tests.support import build

TEACHER = "+models.teacher={path:any,backend:vllm}"


@pytest.fixture
def machine(monkeypatch):
    def has(gpus, gib=80, installed=True, host_gib=1024):
        monkeypatch.setattr(
            placement, "this_machine", lambda: Node("this machine", 64, gpus, gib << 30, host_gib << 30)
        )
        monkeypatch.setattr(placement, "find_device", lambda name, key: name.replace("auto", "cuda"))
        monkeypatch.setattr(placement, "find_spec", lambda package: installed or None)
        monkeypatch.setattr(placement, "free_memory", lambda device: gib << 30)
        monkeypatch.setattr(placement, "best_precision", lambda device: "bf16")

    return has


def placed(*overrides):
    return placement.place(build.settings(*overrides), lambda _: nullcontext())


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        (8, [], ("ipc", 8, 8)),
        (1, [], ("ipc", 1, 1)),
        (8, ["rollout.max_staleness=1"], ("nccl", 4, 4)),
        (3, ["cluster=ray_split"], ("nccl", 1, 2)),
        (8, ["cluster=ray_split", "cluster.learners=2", "cluster.tensor_parallel=2"], ("nccl", 2, 3)),
        (8, ["cluster=ray_split", "cluster.engines=1", "cluster.gpus=4"], ("nccl", 3, 1)),
        (8, ["cluster=ray_colocated", "cluster.tensor_parallel=4"], ("ipc", 8, 2)),
        (8, [TEACHER], ("ipc", 7, 7)),
        (8, ["cluster=ray_cpu"], ("rlkit_file", 2, 1)),
    ],
)
def test_learners_and_engines_fill_the_gpus(machine, gpus, overrides, expected):
    machine(gpus)
    found = placed(*overrides)
    assert (found.transport, found.learners, found.engines) == expected


@pytest.mark.parametrize(
    ("hardware", "overrides", "reason"),
    [
        ((8, 80, False), [], "lacks ray, deepspeed, vllm"),
        ((1,), ["rollout.max_staleness=1"], "one GPU cannot be split"),
        ((8,), ["cluster.device=cuda:3"], "one device was named"),
    ],
)
def test_auto_says_why_it_stays_in_one_process(machine, hardware, overrides, reason):
    machine(*hardware)
    assert (found := placed(*overrides)).backend == "embedded" and reason in found.description


@pytest.mark.parametrize(
    ("gpus", "overrides", "message"),
    [
        (0, ["cluster=ray_colocated"], "need 1 GPU, and this machine has 0"),
        (1, ["cluster=ray_split"], "need 2 GPUs, and this machine has 1"),
        (8, ["cluster.gpus=16"], "need 16 GPUs, and this machine has 8"),
        (8, ["cluster.gpus=4", "cluster.learners=6"], "need 6, not 4"),
        (8, ["cluster.learners=3", "cluster.tensor_parallel=2"], "3 learners do not go with 1 engines"),
        (8, ["cluster.offload=all", "cluster.zero_stage=2"], "zero_stage of at least 3"),
        (8, ["cluster.address=ray://host:10001"], "must be the HOST:PORT"),
    ],
)
def test_a_layout_that_cannot_be_had_is_refused_with_the_numbers(machine, gpus, overrides, message):
    machine(gpus)
    with pytest.raises(rlkit.ConfigError, match=message):
        placed(*overrides)


def test_tensor_parallel_must_divide_the_heads(machine, job):
    machine(6)
    with pytest.raises(rlkit.ConfigError, match="3 does not divide the 4 attention heads"):
        rlkit.train([*job, "cluster.device=cuda", "cluster.tensor_parallel=3"])


def described(toy, folder, config):
    """A folder with that config and a tokenizer, and no weights."""
    shutil.copytree(toy, folder, ignore=shutil.ignore_patterns("*.safetensors", "config.json"))
    config.save_pretrained(folder)
    return f"model.path={folder}"


@pytest.fixture
def qwen3_4b(toy, digits, public_data, tmp_path):
    path = described(toy, tmp_path / "4b", transformers.AutoConfig.from_pretrained(public_data / "qwen3"))
    return ["model=qwen3_4b", path, f"task.train={digits}", "task.eval=null", f"output_dir={tmp_path / 'run'}"]


def shown(capsys, *overrides):
    rlkit.train([*overrides, "dry_run=true"])
    return " ".join(capsys.readouterr().out.split())


def test_qwen3_4b_is_counted_exactly_and_fits_eight_gpus_as_it_stands(machine, qwen3_4b, capsys):
    machine(8)
    plan = shown(capsys, *qwen3_4b)
    layer = 2 * 2560 * 4096 + 2 * 2560 * 1024 + 2 * 128 + 3 * 2560 * 9728 + 2 * 2560
    assert f"{151936 * 2560 + 36 * layer + 2560:,} parameters" in plan and "memory fits: " in plan
    assert "8 DeepSpeed ranks at ZeRO-2, colocated with 8 vLLM engines" in plan
    # 2 bytes a parameter; 4 and 12, divided by 8.
    assert re.search(r"training [\d.]+ GiB: weights 7.5, optimizer 5.6, gradients 1.9", plan)


@pytest.mark.parametrize(
    ("overrides", "layout"),
    [
        ("cluster.gpus=1 cluster.gpu_gib=79", "Ray on 1 GPU: 1 DeepSpeed rank at ZeRO-2 with the optimizer offloaded,"),
        ("cluster.gpus=8 cluster.gpu_gib=79", "Ray on 8 GPUs: 8 DeepSpeed ranks at ZeRO-2, colocated"),
        ("cluster.gpus=1 cluster.gpu_gib=24 model.lora.rank=32", "1 DeepSpeed rank at ZeRO-3 with all offloaded"),
        ("cluster.gpus=1 cluster.gpu_gib=79 cluster=embedded", "embedded on 1 GPU"),
        ("cluster.gpus=1 cluster.gpu_gib=24 cluster=embedded model.lora.rank=32", "embedded on 1 GPU"),
        ("cluster.gpus=16 cluster.gpu_gib=40 cluster=ray_split", "Ray on 16 GPUs: 8 DeepSpeed ranks at ZeRO-2, and 8"),
    ],
)
def test_a_laptop_without_ray_plans_qwen3_4b_for_other_hardware(qwen3_4b, capsys, monkeypatch, overrides, layout):
    monkeypatch.setattr(placement, "find_spec", lambda package: None)
    monkeypatch.setattr("rlkit.run.datasets.Datasets.longest_prompt", 2048)  # the most that its task allows
    plan = shown(capsys, *qwen3_4b, *overrides.split())
    assert layout in plan and "memory fits: " in plan and "Could not check" not in plan
    peak, capacity = map(float, re.search(r"fits: up to ([\d.]+) GiB, with ([\d.]+) GiB on each GPU", plan).groups())
    assert peak <= capacity and f"gpu_gib={capacity:g}" in overrides


def test_a_plan_for_other_hardware_says_what_would_fit(qwen3_4b, capsys):
    plan = shown(capsys, *qwen3_4b, "cluster=embedded", "cluster.gpus=1", "cluster.gpu_gib=24")
    assert "memory does not fit: " in plan and "would fit with any one of these: model.lora.rank=32" in plan


def test_a_plan_for_other_hardware_counts_a_named_model(qwen3_4b, capsys):
    teacher = ["algorithm=opd", f"+models.teacher.path={qwen3_4b[1].partition('=')[2]}", "model.lora.rank=8"]
    assert "other models 7.5" in shown(capsys, *qwen3_4b, *teacher, "cluster=embedded", "cluster.gpu_gib=79")


def test_a_sampler_that_works_beside_the_learner_gets_room_for_a_batch(qwen3_4b, capsys):
    plan = shown(capsys, *qwen3_4b, "cluster.gpu_gib=79", "model.lora.rank=32", "rollout.max_staleness=1")
    assert "embedded on 1 GPU" in plan and int(re.search(r"sampling (\d+) replies", plan)[1]) >= 32


def test_an_evaluation_on_ray_counts_the_weights_that_deepspeed_copies(qwen3_4b, digits, capsys):
    plan = shown(capsys, *qwen3_4b, "cluster.gpu_gib=79", "trainer.steps=0", f"task.eval={digits}")
    assert "optimizer 15.0" in plan


def test_auto_checkpoints_only_the_layers_that_memory_demands_and_what_is_set_stays(qwen3_4b, capsys):
    layout = ["cluster.gpus=8", "cluster.zero_stage=2", "cluster.offload=none"]

    def layers(*overrides):
        found = re.search(r"checkpointing in (\d+) of 36", shown(capsys, *qwen3_4b, *layout, *overrides))
        return int(found[1]) if found else 0

    assert 0 == layers("cluster.gpu_gib=140") < layers("cluster.gpu_gib=48") < layers("cluster.gpu_gib=40") < 36
    assert layers("cluster.gpu_gib=140", "trainer.activation_checkpointing=true") == 36
    assert layers("cluster.gpu_gib=79", "trainer.micro_batch_tokens=32768") > layers("cluster.gpu_gib=79")
    given = ["rollout.max_sequences=7", "trainer.micro_batch_tokens=900", "cluster.zero_stage=3"]
    plan = shown(capsys, *qwen3_4b, "cluster.gpus=8", "cluster.gpu_gib=79", *given)
    assert "sampling 7 replies at a time, training on 900 tokens" in plan and "ZeRO-3, " in plan


def test_an_engine_takes_more_at_once_where_its_cache_is_larger(machine, qwen3_4b):
    def sizes(gib):
        machine(8, gib)
        spec = _policy_spec(make_plan(build.settings(*qwen3_4b, "cluster=ray_split"), Terminal())).for_sampler()
        return spec.max_sequences, spec.batched_tokens

    # Of 90% of the card, 7.5 GiB are weights and 3 the runtime. A token takes 144 KiB, and a reply about 2,048.
    assert sizes(80) == (pytest.approx((72 - 10.5) * 2**20 / 144 / 2048, abs=2), 16384)
    assert sizes(22) == (pytest.approx((19.8 - 10.5) * 2**20 / 144 / 2048, abs=2), 8192)


def test_offload_is_chosen_only_if_the_host_has_the_room(machine, qwen3_4b, capsys):
    machine(1, gib=48, host_gib=128)
    assert re.search(
        r"on the host [\d.]+ GiB: runtime [\d.]+, optimizer 67.4", shown(capsys, *qwen3_4b)
    )  # 18 bytes each
    machine(1, gib=48, host_gib=32)
    with pytest.raises(
        rlkit.ConfigError, match=r"(?s)does not fit in the host's memory.*32.0 GiB free.*model.lora.rank"
    ):
        rlkit.train(qwen3_4b)


def test_what_will_not_fit_stops_before_the_weights_with_settings_that_would(machine, qwen3_4b, capsys):
    machine(2, gib=40)
    qwen3_4b += ["cluster.offload=none"]
    with pytest.raises(rlkit.ConfigError, match=r"does not fit on cuda.*40.0 GiB on each GPU") as refusal:
        rlkit.train(qwen3_4b)
    remedies = re.findall(r"^  (.+)$", str(refusal.value), re.MULTILINE)
    assert "cluster.offload=auto" in remedies
    for remedy in remedies:
        assert "does not fit" not in shown(capsys, *qwen3_4b, *remedy.split())
    with pytest.raises(rlkit.ConfigError, match=r"lacks model.safetensors"):
        rlkit.train([*qwen3_4b, "cluster.check_memory=false"])


def test_offload_at_stage_2_still_counts_the_gradients(machine, qwen3_4b, capsys):
    machine(1, gib=24)
    plan = shown(capsys, *qwen3_4b, "cluster.offload=optimizer", "cluster.zero_stage=2")
    assert "gradients 15.0" in plan and "does not fit" in plan


def test_a_colocated_engine_with_an_adapter_sleeps_with_its_weights_on_the_host(qwen3_4b, capsys):
    hardware = ["cluster.gpus=8", "cluster.gpu_gib=79"]
    assert "sleeping engines 60.9" in shown(capsys, *qwen3_4b, *hardware, "model.lora.rank=32")  # 8 x 2 bytes each
    assert "sleeping engines" not in shown(capsys, *qwen3_4b, *hardware)


def test_the_papers_recipe_passes_a_dry_run_on_a_machine_without_gpus(toy, digits, tmp_path, capsys):
    recipe = compose(["--config-name", "dapo_32b"])
    batch = recipe["trainer"]["prompts_per_step"], recipe["rollout"]["group_size"], recipe["trainer"]["minibatches"]
    assert batch == (512, 16, 16) and recipe["algorithm"]["shapers"] == {"soft_overlong": {"cache": 4096}}
    shape = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64, "num_attention_heads": 40}
    path = described(toy, tmp_path / "32b", transformers.Qwen2Config(**shape, num_key_value_heads=8, vocab_size=152064))
    plan = shown(capsys, "--config-name", "dapo_32b", path, f"task.train={digits}", "task.eval=null")
    assert "128 DeepSpeed ranks at ZeRO-3, colocated with 32 vLLM engines at tensor parallel 4" in plan
    assert "does not fit" not in plan and "Could not check the hardware" in plan
