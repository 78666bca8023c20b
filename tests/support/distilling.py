"""Checks on a run's log against plain forward passes of named models."""

import numpy as np
import pytest

from tests.support import naive, runs
from tests.support.models import tiny


def logprobs(model, tokens, temperature=1.0):
    """Entry t is about token t."""
    return np.r_[0, naive.logprobs(model, [naive.Row(tokens[:1], tokens[1:])], temperature)[0].detach()]


def assert_advantages_are_teacher_less_student(folder, teacher, student, temperature=1.0):
    branches = [branch for row in runs.rollouts(folder, 1) for branch in row["branches"]]
    teacher, student = tiny.load(teacher), tiny.load(student)
    for branch in branches:
        gaps = logprobs(teacher, branch["tokens"], temperature) - logprobs(student, branch["tokens"], temperature)
        assert branch["advantages"] == pytest.approx(gaps * branch["mask"], abs=1e-4)
    assert max(max(branch["advantages"]) for branch in branches) > 0.1
