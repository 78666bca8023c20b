"""A calculator, and sums that a small model cannot do without one."""

import ast
import decimal
import operator
import random
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Literal

from rlkit.config import registry
from rlkit.core.trace import Task
from rlkit.envs.arithmetic import NAMES, THINGS, is_held_out

MAX_CHARACTERS = 200
QUESTIONS = 5000
_BOUNDS = decimal.Context(prec=30, Emax=29, Emin=-30)  # whole numbers are exact, or else an error
_OPERATORS: dict[type, Callable[..., Decimal]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_STORIES = {
    "{a} - {b}": "{name} has {a} {things} and loses {b}. How many {things} are left?",
    "{a} + {b} - {c}": "{name} has {a} {things}, gets {b} more and loses {c}. How many {things} now?",
    "{a} - {b} - {c}": "{name} has {a} {things}, sells {b} and loses {c}. How many {things} now?",
    "{a} * {b} + {c}": "{name} has {a} boxes with {b} {things} in each, and {c} more {things}. How many in all?",
    "{a} * {b} - {c}": "{name} has {a} boxes with {b} {things} in each, and loses {c} {things}. How many are left?",
}
# A small model never tries a tool that it has only been told of.
_EXAMPLE = [
    {"role": "user", "content": "Joe has 512 cards, gets 36 more and loses 7. How many cards now?"},
    {"role": "assistant", "content": "calculator(512 + 36 - 7)"},
    {"role": "tool", "content": "541"},
    {"role": "assistant", "content": "The answer is 541."},
]


@registry.tool("calculator")
async def calculator(expression: str) -> str:
    """Works out arithmetic with + - * / ^ and brackets."""
    return evaluate(expression)


def evaluate(expression: str) -> str:
    text = expression.strip().replace("^", "**")
    if len(text) > MAX_CHARACTERS or not re.fullmatch(r"[0-9.+\-*/() ]+", text):
        raise ValueError(f"use up to {MAX_CHARACTERS} characters of numbers, brackets and + - * / ^")
    try:
        with decimal.localcontext(_BOUNDS):
            value = _value(ast.parse(text, mode="eval").body, text)
            if not value.is_finite():
                raise ArithmeticError
            return f"{value.normalize() + 0:f}"
    except SyntaxError:
        raise ValueError("that is not an expression") from None
    except ArithmeticError:
        raise ValueError("the result is undefined or too large") from None


def _value(node: Any, text: str) -> Decimal:
    match node:
        case ast.Constant(value=int() | float()):
            return +Decimal(text[node.col_offset : node.end_col_offset])
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_value(node.left, text), _value(node.right, text))
        case ast.UnaryOp():
            return _OPERATORS[type(node.op)](_value(node.operand, text))
    raise SyntaxError


@registry.generator("large_sums")
def large_sums(split: Literal["train", "eval"]) -> list[Task]:
    """Word problems of one or two steps on large numbers, after one worked example. A fifth are held out."""
    rng = random.Random(0)
    tasks: dict[str, Task] = {}
    while len(tasks) < QUESTIONS:
        numbers = {"a": rng.randrange(2000, 10000), "b": rng.randrange(100, 1000), "c": rng.randrange(10, 100)}
        formula = rng.choice(list(_STORIES))
        question = _STORIES[formula].format(name=rng.choice(NAMES), things=rng.choice(THINGS), **numbers)
        answer = evaluate(expression := formula.format(**numbers))
        info = {"demonstration": f"calculator({expression}) gives {answer}."}
        tasks[question] = Task([*_EXAMPLE, {"role": "user", "content": question}], answer, info)
    return [task for question, task in tasks.items() if is_held_out(question) == (split == "eval")]
