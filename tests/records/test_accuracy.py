import itertools
import statistics

import pytest

from rlkit.records.accuracy import accuracy_metrics, pass_at, wilson_interval
from tests.support import build


@pytest.mark.parametrize(("k", "right"), list(itertools.product([1, 2, 5], [0, 1, 3, 5])))
def test_pass_at_k_is_the_mean_over_all_subsets(k, right):
    subsets = itertools.combinations([1] * right + [0] * (5 - right), k)
    assert pass_at(k, 5, right) == pytest.approx(statistics.mean(map(max, subsets)))


def test_wilsons_interval():
    # The centre is (0.5 + 3.8415 / 200) / 1.038415, the spread 1.96 * sqrt(0.0025 + 3.8415 / 40000) / 1.038415.
    assert wilson_interval(0.5, 100) == pytest.approx((0.40383, 0.59617), abs=1e-5)
    assert wilson_interval(0, 10) == pytest.approx((0, 3.8415 / 13.8415), abs=1e-4)


def test_an_evaluation_worked_by_hand():
    """The gold is "r", and "-" gives no answer. The majorities are right, wrong, tied and absent."""
    groups = [
        [build.trace(float(vote == "r"), text=vote) for vote in votes] for votes in ("r---", "rxxy", "rrxx", "----")
    ]
    metrics = accuracy_metrics(groups, {t: t.response.strip("-") or None for group in groups for t in group}, 4)
    assert metrics == pytest.approx(
        {"prompts": 4, "accuracy": 0.25, "avg@4": 0.25, "pass@1": 0.25, "pass@2": (0.5 + 0.5 + 5 / 6) / 4}
        | {"pass@4": 0.75, "majority@4": 1.5 / 4, "accuracy_low": 0.04559, "accuracy_high": 0.69936},
        abs=1e-4,
    )
