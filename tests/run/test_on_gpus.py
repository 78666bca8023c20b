"""`pytest -m gpu`. The checks of the sampler and the gradient on an accelerator are in tests/model."""

import numpy as np
import pytest
import torch

import rlkit
from rlkit.cluster.embedded import EmbeddedCluster
from tests.support import build, runs

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no CUDA")]
STEPS = ["cluster.device=cuda", "trainer.steps=4", "trainer.lr=4e-3", "log.tokens=true"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_memory_of_attention_is_linear_in_length(llama, precision):
    policy, peaks = EmbeddedCluster(build.spec(llama, precision=precision), "cuda").learners.policy.policy, []
    for length in (8192, 32768):
        history, *ends = np.random.default_rng(0).integers(3, 250, (3, length))
        torch.cuda.reset_peak_memory_stats()
        logprobs, _ = policy([build.sample([*history, *end[: length // 4]]) for end in ends])
        logprobs.sum().backward()
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] < 4.5 * peaks[0]


@pytest.mark.parametrize("overrides", [[], ["model.lora.rank=4"], ["trainer.activation_checkpointing=true"]], ids=str)
def test_embedded_in_bf16_and_a_step_ahead(job, overrides):
    ahead = ["cluster=embedded", "model.dtype=bf16", "rollout.max_staleness=1"]
    metrics = rlkit.train([*job, *STEPS, *ahead, *overrides]).metrics
    assert metrics[0]["sampler/logprob_gap"] < 0.05 and all(line["grad_norm"] > 0 for line in metrics)


@pytest.mark.parametrize(
    ("gpus", "overrides"),
    [
        (1, ["cluster=ray_colocated"]),
        (2, ["cluster=ray_colocated", "cluster.zero_stage=3", "cluster.offload=optimizer"]),
        (2, ["cluster=ray_colocated", "cluster.tensor_parallel=2"]),
        (2, ["cluster=ray_split"]),
        (4, ["cluster=ray_split", "cluster.zero_stage=3"]),
    ],
    ids=str,
)
def test_on_ray_every_engine_has_the_new_weights_after_each_step(job, tmp_path, gpus, overrides):
    for package in ("ray", "deepspeed", "vllm"):
        pytest.importorskip(package)
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"it needs {gpus} GPUs")
    done = runs.cli(*job, *STEPS, *overrides, f"cluster.gpus={gpus}", "trainer.lr=0.02", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    gaps = [line["sampler/logprob_gap"] for line in runs.lines(tmp_path / "run/metrics.jsonl")]
    assert len(gaps) == 4 and max(gaps) < 0.05  # weights that are a step old give over 0.3
