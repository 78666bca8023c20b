import pytest

import rlkit
from rlkit.records import tracking

pytestmark = pytest.mark.slow


def test_offline_it_gets_every_step_and_a_resumed_run_keeps_its_id(job, tmp_path, monkeypatch, request):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    import wandb

    request.addfinalizer(wandb.teardown)
    rlkit.train([*job, "log.wandb=trial", "trainer.steps=1"])
    lines = rlkit.train([*job, "log.wandb=trial"]).metrics
    files = list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{(tmp_path / 'run/wandb/id').read_text()}.wandb"}
    written = b"".join(path.read_bytes() for path in files)
    assert b"clip_high" in written and all(repr(line["grad_norm"]).encode() in written for line in lines)


def test_a_missing_extra_is_named(job, monkeypatch):
    monkeypatch.setattr(tracking, "find_spec", lambda _: None)
    with pytest.raises(rlkit.ConfigError, match=r"log\.wandb: .*rlkit\[wandb\]"):
        rlkit.train([*job, "log.wandb=trial"])
