import pytest

from rlkit import verify_math


@pytest.mark.parametrize(
    ("response", "gold", "right"),
    [
        (r"so \boxed{\frac{1}{2}}", "0.5", True),
        ("Answer: 12", "12", True),
        (r"\boxed{3} or rather \boxed{4}", "3", False),
        ("I cannot solve part 4", "4", False),
    ],
)
def test_only_the_final_marked_answer_counts(response, gold, right):
    assert verify_math(response, gold) is right
