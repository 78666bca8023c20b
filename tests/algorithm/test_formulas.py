"""Aggregators, shapers and the learning rate, against examples worked by hand."""

import numpy as np
import pytest

from rlkit.algorithm import aggregators, shapers
from rlkit.algorithm.updates import learning_rate
from tests.support import build


def test_aggregators():
    counts = np.array([1, 4])
    assert aggregators.token_mean(counts).tolist() == [1 / 5, 1 / 5]
    assert aggregators.sequence_mean(counts).tolist() == [1 / 2, 1 / 8]
    assert aggregators.constant(counts, build.context()).tolist() == [1 / 600, 1 / 600]
    assert aggregators.sequence_sum(counts).tolist() == [1 / 2, 1 / 2]


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, [1, 1, 1 - 1 / 75, 1 / 3, 0]),  # the cache is 300 // 4
        ({"cache": 100, "factor": 2}, [1, 0.5, 0.48, -0.5, -1]),
        ({"cache": 0}, [1, 1, 1, 1, 1]),
    ],
)
def test_soft_overlong_counts_sampled_tokens(parameters, expected):
    group = [build.trace(1, prompt=[5] * 50, response=[7] * length) for length in (10, 225, 226, 275, 300)]
    assert shapers.soft_overlong(group, build.context(), **parameters) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_learning_rate(schedule, after_warmup):
    overrides = ["trainer.steps=6", "trainer.warmup_steps=2", "trainer.lr=1", f"trainer.lr_schedule={schedule}"]
    trainer = build.settings(*overrides).trainer
    assert [learning_rate(trainer, step, 6) for step in range(1, 9)] == pytest.approx(
        [0.5, 1, *after_warmup, after_warmup[-1], after_warmup[-1]], abs=1e-6
    )
