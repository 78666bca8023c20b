import pytest

from rlkit.check import check
from rlkit.cluster.embedded import EmbeddedCluster
from rlkit.model.generate import draws

PLUGIN = """
import rlkit

@rlkit.loss("averaging")
def averaging(tokens):
    return -tokens.advantages * tokens.ratio / len(tokens.ratio)
"""


@pytest.fixture
def verdicts(job, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    yield lambda *overrides: [verdict.holds for verdict in check([*job, *overrides])]
    assert not list((tmp_path / "empty").iterdir()) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "overrides", [[], ["algorithm=ppo", "model.lora.rank=2", "rollout.top_p=0.8", "model.dtype=bf16"]]
)
def test_a_sound_setting_passes(verdicts, overrides):
    assert verdicts(*overrides) == [True, True, True]


def test_a_sampler_at_another_temperature_is_caught(verdicts, monkeypatch):
    draw = draws.draw
    monkeypatch.setattr(draws, "draw", lambda logits, *rest: draw(logits * 1.1, *rest))
    assert verdicts()[:2] == [False, True]


def test_a_loss_that_depends_on_its_micro_batch_is_caught(verdicts, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    assert verdicts(f"plugins={tmp_path / 'plugin.py'}", "task.rewards=math", "algorithm.loss=averaging") == [
        True,
        False,
        True,
    ]


def test_weights_that_do_not_arrive_are_caught(verdicts, monkeypatch):
    async def forget(_):
        pass

    monkeypatch.setattr(EmbeddedCluster, "sync_weights", forget)
    assert verdicts("rollout.max_staleness=1") == [True, True, False]
