"""The built-in rewards."""

import re
from decimal import Decimal

from rlkit.core import registry
from rlkit.core.trace import Trace
from rlkit.tasks.verify import verify_math

# A minus is a sign only where it does not follow a number or word, as it does in "9-4".
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


@registry.reward("last_number")
def last_number(trace: Trace) -> float | None:
    """1 if the last number in the response is the answer. It does not apply where the answer is no plain number."""
    if not _NUMBER.fullmatch(gold := trace.task.answer.strip()):
        return None
    found = _NUMBER.findall(trace.response)
    return float(bool(found) and Decimal(found[-1].replace(",", "")) == Decimal(gold.replace(",", "")))


@registry.reward("math")
def math(trace: Trace) -> float:
    """1 if the response's final answer (a box, `####`, `Answer:` or `<answer>`) equals the gold mathematically."""
    return float(verify_math(trace.response, trace.task.answer))
