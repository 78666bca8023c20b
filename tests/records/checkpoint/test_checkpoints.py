import errno
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

import rlkit
from rlkit.cluster.embedded import EmbeddedCluster
from rlkit.core.state import Snapshot
from rlkit.export import export
from rlkit.model.train import shards
from rlkit.records.checkpoint import store as store_module
from rlkit.records.checkpoint.manager import CheckpointManager
from rlkit.records.checkpoint.store import CheckpointStore
from tests.support import build, gradients, runs
from tests.support.build import wait
from tests.support.models import tiny

pytestmark = pytest.mark.slow


class PowerCut(BaseException):
    pass


STAGES = {
    "the state": (Snapshot, "write"),
    "a shard": (shards, "write_tensors"),
    "syncing": (store_module, "sync"),
    "the manifest": (store_module, "_describe"),
    "renaming": (Path, "rename"),
    "deleting the old one": (CheckpointStore, "prune"),
}


@pytest.mark.parametrize("stage", STAGES)
def test_after_a_crash_at_any_stage_of_a_save_one_loads_and_later_one_remains(job, tmp_path, monkeypatch, stage):
    job, store = [*job, "trainer.keep_checkpoints=1", "trainer.save_every=1"], CheckpointStore(tmp_path / "run")
    rlkit.train([*job, "trainer.steps=3", f"output_dir={tmp_path / 'whole'}"])
    rlkit.train([*job, "trainer.steps=1"])
    save = CheckpointManager.save

    def crash(*_):
        monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)  # a dead process tidies nothing
        raise PowerCut

    async def doomed(checkpointer):
        if checkpointer.step == 2:
            monkeypatch.setattr(*STAGES[stage], crash)
        await save(checkpointer)

    monkeypatch.setattr(CheckpointManager, "save", doomed)
    with pytest.raises(PowerCut):
        rlkit.train([*job, "trainer.steps=3"])
    monkeypatch.undo()
    assert store.latest() == (2 if stage == "deleting the old one" else 1, {})
    assert len(list(store.root.iterdir())) == 2

    rlkit.train([*job, "trainer.steps=3"])
    assert list(store.root.iterdir()) == [store.path(3)]
    assert runs.differences(runs.outcome(tmp_path / "run"), runs.outcome(tmp_path / "whole")) == []


def test_every_file_is_on_the_disk_before_the_checkpoint_has_its_name(job, tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.append((os.fstat(fd).st_ino, final.exists())), fsync(fd)))
    final = tmp_path / "run/checkpoints/step_2"
    rlkit.train(job)
    assert {(path.stat().st_ino, False) for path in (final, *final.iterdir())} <= set(synced)
    assert (final.parent.stat().st_ino, True) in synced


def test_a_full_disk_keeps_the_previous_checkpoint_and_says_so(job, tmp_path, capsys):
    """The limit on a file's size gives real write errors, from safetensors too, and needs no privileges."""
    job, store = [*job, "trainer.keep_checkpoints=1", "trainer.save_every=1"], CheckpointStore(tmp_path / "run")
    rlkit.train(job)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(rlkit.RunError, match=r"the disk is full.*The last checkpoint is .*step_2"):
            rlkit.train([*job, "trainer.steps=4"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    shown = capsys.readouterr().out
    assert "step 3 was not saved: the disk is full" in shown and "That of step 2 is kept" in shown
    assert list(store.root.iterdir()) == [store.path(2)] and store.latest() == (2, {})
    assert [line["step"] for line in rlkit.train([*job, "trainer.steps=4"]).metrics] == [1, 2, 3, 4]


def test_with_no_room_for_the_last_checkpoint_the_model_is_still_exported(job, tmp_path, monkeypatch):
    rlkit.train([*job, f"output_dir={tmp_path / 'whole'}"])

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Snapshot, "write", full)
    rlkit.train(job)
    assert runs.contents(tmp_path / "run/model") == runs.contents(tmp_path / "whole/model")


def test_weights_from_between_two_updates_become_no_checkpoint_and_pass_for_no_step(job, tmp_path):
    job = [*job, "algorithm.loss=breaks_later", "algorithm.filters=[]"]
    with pytest.raises(rlkit.RunError, match="The loss 'breaks_later' raised ZeroDivisionError"):
        rlkit.train([*job, "trainer.steps=9"])
    assert CheckpointStore(tmp_path / "run").steps() == []
    rescued = tiny.load(tmp_path / "run/model").lm_head.weight.clone()
    rlkit.train(job)
    assert not torch.equal(tiny.load(tmp_path / "run/model").lm_head.weight, rescued)


def test_nothing_is_unpickled(job, tmp_path, monkeypatch):
    rlkit.train(job)
    folder = tmp_path / "run/checkpoints/step_2"
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors", ".jinja"}
    cluster = EmbeddedCluster(build.spec(folder), "cpu")
    for module, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.setattr(module, name, None)
    wait(cluster.restore(folder))
    assert Snapshot.read(folder, "state")["order"]["positions"][0] >= 4


@pytest.mark.parametrize("family", ["llama", "qwen"])
def test_many_shards_restore_exactly(request, tmp_path, monkeypatch, family):
    monkeypatch.setattr(shards, "BUCKET_ELEMENTS", 10_000)
    folder = request.getfixturevalue(family)
    first, second = (EmbeddedCluster(build.spec(folder), "cpu") for _ in range(2))
    groups, _ = gradients.hard_batch(tiny.load(folder))
    (update,) = build.updates(first, groups, "trainer.minibatches=1", "trainer.lr=0.01")
    wait(first.update(update))
    wait(first.save(tmp_path))
    assert len(list(tmp_path.glob("optimizer-*"))) > 5
    wait(second.restore(tmp_path))
    assert wait(first.update(update)) == wait(second.update(update))
    assert all(map(torch.equal, first.learners.policy.policy.parameters(), second.learners.policy.policy.parameters()))


def test_a_checkpoint_of_another_shape_is_refused(llama, qwen, tmp_path):
    wait(EmbeddedCluster(build.spec(llama), "cpu").save(tmp_path))
    with pytest.raises(rlkit.ConfigError, match="another model"):
        wait(EmbeddedCluster(build.spec(qwen), "cpu").restore(tmp_path))


def test_any_checkpoint_exports(job, tmp_path):
    rlkit.train([*job, "trainer.steps=1", f"output_dir={tmp_path / 'short'}"])
    rlkit.train([*job, "trainer.save_every=1"])
    first = tmp_path / "run/checkpoints/step_1"
    command = [sys.executable, "-m", "rlkit.export", first, tmp_path / "one"]
    assert subprocess.run(command, capture_output=True, cwd=runs.ROOT).stderr == b""
    expected = runs.contents(tmp_path / "short/model")
    assert runs.contents(tmp_path / "one") == {name: data for name, data in expected.items() if name != "rlkit.json"}

    export(tmp_path / "run", tmp_path / "half", "bf16")
    assert json.loads((tmp_path / "half/config.json").read_text())["dtype"] == "bfloat16"
    last = tiny.load(tmp_path / "run/model").lm_head.weight
    assert torch.equal(tiny.load(tmp_path / "half").lm_head.weight, last.bfloat16().float())

    with pytest.raises(rlkit.ConfigError, match="not empty"):
        export(first, tmp_path / "half")
    with pytest.raises(rlkit.ConfigError, match="neither a checkpoint nor a run"):
        export(tmp_path / "half", tmp_path / "new")
    (first / "state.json").write_text("{}")
    with pytest.raises(rlkit.ConfigError, match=r"is damaged: state\.json"):
        export(first, tmp_path / "new")


def test_state_comes_back_as_it_was(tmp_path):
    plain = [None, True, 2**80, -0.1, float("inf"), "é\ud800", b"\xff", (1, (2,)), {3}, frozenset("a"), {"$tuple": 1}]
    plain += [
        {1: "a", (2, 3): []},
        Counter("aab"),
        deque([1, 2], 2),
        defaultdict(list, {1: [2]}),
        {},
        np.float32(0.1),
        np.int64(3),
    ]
    arrays = [np.arange(6).reshape(2, 3).T, torch.tensor([0.1], dtype=torch.bfloat16)]
    Snapshot.of({}, plain=plain, arrays=arrays).write(tmp_path, "state")
    found = Snapshot.read(tmp_path, "state")
    assert repr(found["plain"]) == repr(plain) and repr(found["arrays"]) == repr(arrays)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("    def state_dict(self): return 1", "needs load_state_dict"),
        ("    def state_dict(self): return [object()]\n    load_state_dict = print", "shaper.odd.*holds a object"),
    ],
)
def test_state_that_could_not_be_resumed_is_refused_before_training(job, tmp_path, body, message):
    plugin = tmp_path / "odd.py"
    plugin.write_text(f"import rlkit\n@rlkit.shaper('odd')\nclass Odd:\n    def __call__(self, group): ...\n{body}")
    with pytest.raises(rlkit.ConfigError, match=message):
        rlkit.train([*job, f"plugins=[{plugin},{runs.PLUGINS}]", "algorithm.shapers=odd"])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "stored", sorted((runs.ROOT / "tests/records/checkpoint/stored").iterdir()), ids=lambda path: path.name
)
def test_a_run_stored_in_each_format_goes_on_as_it_did_then(stored, tmp_path, monkeypatch):
    """Each is a run of 2 steps, with the metrics that 4 gave. These files stand for users' own: never remake them."""
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    metrics = rlkit.train(["--config-dir", "run", "output_dir=run", "trainer.steps=4"]).metrics
    for found, expected in zip(metrics, runs.lines(Path("expected.jsonl")), strict=True):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
