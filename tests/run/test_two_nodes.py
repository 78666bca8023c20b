"""Whole runs from the command line, on a cluster of two nodes that they join by its address."""

import json
import os
import subprocess
import sys
import tempfile
from itertools import groupby
from pathlib import Path

import psutil
import pytest

from rlkit.cluster.process import kill_all, with_descendants
from rlkit.cluster.ray.local import PRIVATE
from tests.support import gradients, runs

pytestmark = pytest.mark.cluster
SPY = runs.ROOT / "tests/support/spy.py"
LOSS = """
import rlkit
from rlkit.algorithm.losses import ppo
from beside import DUAL_CLIP, same

@rlkit.loss("mine")
def mine(tokens, clip):
    return same(ppo(tokens, clip, dual_clip=DUAL_CLIP))
"""


@pytest.fixture(scope="module")
def cluster():
    """Its address, and the environment in which to join it."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {**os.environ, **PRIVATE, "HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_MODE": "token"}
        env["RES_OPTIONS"] = "attempts:0"  # PyTorch's TCP store would ask the name server what 127.0.0.1 is called
        env.setdefault("VLLM_CACHE_ROOT", str(Path.home() / ".cache/vllm"))
        command = [sys.executable, runs.ROOT / "tests/support/two_nodes.py"]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env, cwd=home
        ) as head:
            try:
                address = head.stdout.readline().strip()
                assert address.startswith("127.0.0.1:")
                yield address, env
            finally:
                kill_all(with_descendants([psutil.Process(head.pid)]))


def trained(cluster, job, folder, *overrides):
    address, env = cluster
    common = [f"cluster.address={address}", "trainer.steps=4", "trainer.lr=4e-3", "log.tokens=true"]
    done = runs.cli(*job, *common, "algorithm.kl.coef=0.5", "rollout.temperature=0.7", *overrides, cwd=folder, env=env)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return [line for line in runs.lines(folder / "run/metrics.jsonl") if line["step"]]


def test_colocated_both_engines_sleep_through_each_update_and_wake_with_its_weights(
    cluster, job, toy, digits, tmp_path
):
    (plugins := tmp_path / "only the driver reads this").mkdir()
    (plugins / "mine.py").write_text(LOSS)
    (plugins / "beside.py").write_text("DUAL_CLIP = 10.0\ndef same(x): return x\n")
    overrides = ["cluster=ray_colocated", "cluster.device=cpu", "cluster.zero_stage=3", f"task.eval={digits}"]
    overrides += [f"plugins=[{runs.PLUGINS},{SPY},{plugins / 'mine.py'}]", "algorithm.loss=mine"]
    gaps = [
        line["sampler/logprob_gap"] for line in trained(cluster, job, tmp_path, *overrides, "trainer.minibatches=2")
    ]
    assert len(gaps) == 4 and max(gaps) < 1e-3
    runs.assert_equals_naive_training(tmp_path / "run", toy, rates=[4e-3] * 4, beta=0.5, temperature=0.7)

    calls = groupby(runs.lines(tmp_path / "calls.jsonl"), lambda call: call[0])
    phases = [(what, {node for _, nodes in own for node in nodes}) for what, own in calls]
    waking = ["before_update", "after_update", "generate"]
    order = [what for what, _ in phases]
    assert order[:16] == ["sleep", *waking, *["sleep", "update", *waking] * 3][:16] and order.count("update") == 4
    assert all(len(nodes) == 2 for _, nodes in phases)  # every phase had a worker on each node


def test_split_with_lora_and_a_step_ahead(cluster, job, toy, tmp_path):
    overrides = ["cluster=ray_split", "cluster.device=cpu", "rollout.max_staleness=1"]
    metrics = trained(cluster, job, tmp_path, *overrides, "model.lora.rank=4", "model.lora.alpha=12")
    assert [line["rollout/staleness_max"] for line in metrics] == [0, 1, 1, 1]
    options = {"beta": 0.5, "temperature": 0.7, "staleness": 1, "lora": gradients.LORA}
    runs.assert_equals_naive_training(tmp_path / "run", toy, rates=[4e-3] * 4, **options)


class TestWithoutTraining:
    @pytest.fixture(scope="class")
    @classmethod
    def found(cls, cluster, toy, digits, tmp_path_factory):
        address, env = cluster
        job = [f"model.path={toy}", "task=custom", f"task.train={digits}", "cluster.device=cpu"]
        command = [sys.executable, runs.ROOT / "tests/support/on_two_nodes.py", address, *job]
        done = subprocess.run(
            command, env=env, cwd=tmp_path_factory.mktemp("own"), capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    def test_too_few_resources_are_refused_with_what_each_node_has(self, found):
        nodes = "(127.0.0.1 with 1 CPU cores and 2 GPUs; 127.0.0.1 with 1 CPU cores and 2 GPUs)"
        assert "need 3 CPU cores" in found["cores"] and f"has 2 {nodes}" in found["cores"]
        assert "need 5 GPUs" in found["gpus"] and f"has 4 {nodes}" in found["gpus"]

    def test_a_folder_that_the_nodes_do_not_share_is_refused(self, found):
        assert (
            found["unshared"].startswith("output_dir: ") and "nodes do not see /proc/self/cwd/own" in found["unshared"]
        )

    def test_a_colocated_engine_sits_on_the_node_of_its_learners_and_takes_no_gpu_from_them(self, found):
        learners, engines = found["colocated"]
        assert len({(node, gpu) for node, (gpu,) in learners}) == 4
        assert [node for node, _ in learners] == [node for node, gpus in engines for _ in range(2) if not gpus]

    def test_a_split_engine_has_gpus_of_its_own_on_one_node(self, found):
        learners, (engine,) = found["split"]
        assert len(engine[1]) == 2 and len({(node, gpu) for node, gpus in (*learners, engine) for gpu in gpus}) == 4
