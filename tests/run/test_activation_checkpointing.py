"""A model whose layers transformers cannot checkpoint."""

import pytest
import torch

import rlkit
from rlkit.model.policy import Policy
from tests.support import faults
from tests.support.models import tiny


@pytest.fixture
def cramped(job, tmp_path, monkeypatch):
    """By the plan nothing fits, so `auto` takes every layer that it can."""
    monkeypatch.setattr("rlkit.cluster.sizing._has_room", lambda plan, phase: False)
    folder = tiny.make_model(tmp_path / "model", "ctrl", tiny.make_tokenizer(list("abu:1234")), dff=96)
    return [*job, f"model.path={folder}"]


def test_auto_checkpoints_no_layer_and_the_run_trains(cramped, toy, capsys):
    rlkit.train([*cramped, f"model.path={toy}", "dry_run=true"])
    assert "checkpointing in 2 of 2 layers" in " ".join(capsys.readouterr().out.split())
    assert rlkit.train(cramped).metrics[-1]["grad_norm"] > 0
    assert "checkpointing" not in capsys.readouterr().out


def test_a_lack_of_memory_is_not_met_with_checkpointing_that_does_nothing(cramped, monkeypatch, capsys):
    forward = Policy.forward
    monkeypatch.setattr(Policy, "forward", lambda *own: faults.run_out() if torch.is_grad_enabled() else forward(*own))
    with pytest.raises(rlkit.RunError, match="with one sequence at a time"):
        rlkit.train(cramped)
    assert "every layer checkpointed" not in capsys.readouterr().out


def test_asking_for_it_is_refused_in_a_dry_run(cramped):
    with pytest.raises(rlkit.ConfigError, match=r"trainer.activation_checkpointing: .* has no layers"):
        rlkit.train([*cramped, "trainer.activation_checkpointing=true", "dry_run=true"])
