import pytest

from rlkit import Schedule


def test_stages_hold_each_value_from_its_point_on():
    schedule = Schedule.parse({"stages": [[0, 1.0], [0.3, 0.2]]})
    assert [schedule.at(progress) for progress in (0, 0.29, 0.3, 1)] == [1.0, 1.0, 0.2, 0.2]


def test_linear_interpolates_and_holds_its_last_value():
    schedule = Schedule.parse({"linear": [[0, 0.02], [0.1, 0]]})
    assert [schedule.at(progress) for progress in (0, 0.025, 0.1, 0.9)] == pytest.approx([0.02, 0.015, 0, 0])


@pytest.mark.parametrize(
    "spec",
    [
        "high",
        True,
        float("nan"),
        {"cosine": [[0, 1]]},
        {"linear": []},
        {"linear": [0, 1]},
        {"linear": [[0.2, 1]]},
        {"linear": [[0, 1], [100, 0]]},
        {"stages": [[0, 1], [0.5, 2], [0.5, 3]]},
        {"stages": [[0, 1]], "linear": [[0, 1]]},
    ],
)
def test_a_malformed_schedule_is_refused(spec):
    with pytest.raises(ValueError, match=r"must be|needs"):
        Schedule.parse(spec)
