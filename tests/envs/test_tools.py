import asyncio
import re
import sys
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlkit
from rlkit.config import registry
from rlkit.envs.calculator import calculator, large_sums
from rlkit.envs.formats import read
from rlkit.envs.tools import Tool, Toolbox
from tests.support import build


@rlkit.tool("repeat")
def repeat(text: str, times: int = 2, *, joint: str = "") -> str:
    """Says it again."""
    return joint.join([text] * times)


@rlkit.tool("misbehave")
def misbehave(how: str):
    return {"hang": lambda: threading.Event().wait(30), "exit": sys.exit, "dict": lambda: {"é": 1}}[how]()


@rlkit.tool("fetch")
async def fetch(how: str):
    for _ in range(20):
        await asyncio.sleep(0)
    if how == "cancelled":
        raise asyncio.CancelledError
    return sys.exit() if how == "exit" else "page"


def toolbox(form):
    slot = {"repeat": {"joint": "-"}, "misbehave": {"timeout": 0.3}, "calculator": {}, "fetch": {"timeout": 0.5}}
    return Toolbox({each.name: Tool(each) for each in registry.tool.build(slot, "task.tools", build.LIMITS)}, form)


def answers(form, reply):
    return build.wait(answering(form, reply))


def answering(form, reply):
    box = toolbox(form)
    return box.answer(read(form, reply, box.schemas).calls, build.context())


def test_the_schema_has_the_models_arguments_and_not_the_config():
    properties = {"text": {"type": "string"}, "times": {"type": "integer", "default": 2}}
    parameters = {"type": "object", "properties": properties, "required": ["text"]}
    function = {"name": "repeat", "description": "Says it again.", "parameters": parameters}
    assert toolbox("hermes").tools[function["name"]].schema == {"type": "function", "function": function}


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ('{"name": "repeat", "arguments": {"text": "a", "times": 3}}', "a-a-a"),
        ('{"name": "repeat", "arguments": "{\\"text\\": \\"a\\"}"}', "a-a"),
        ('{"name": "repeat", "arguments": {"text": "a", "joint": "+"}}', "Error: joint: unknown key"),
        ('{"name": "repeat", "arguments": {"text": "a", "times": "many"}}', "Error: times: should be a valid integer"),
        ('{"name": "repeat"}', "Error: text: has no value"),
        ('{"name": "rm"}', "Error: there is no such tool"),
        ('{"name": "repeat", ', "Error: a call is"),
        ("[" * 10**5, "Error: a call is"),
        ('{"name": "misbehave", "arguments": {"how": "hang"}}', "Error: misbehave took more than 0.3 seconds."),
        ('{"name": "misbehave", "arguments": {"how": "exit"}}', "Error: RuntimeError: SystemExit"),
        ('{"name": "misbehave", "arguments": {"how": "x"}}', "Error: KeyError: 'x'"),
        ('{"name": "misbehave", "arguments": {"how": "dict"}}', '{"é": 1}'),
    ],
    ids=range(12),
)
def test_whatever_becomes_of_a_hermes_call_is_an_observation(call, result):
    (found,) = answers("hermes", f"Let me see.\n<tool_call>\n{call}\n</tool_call>")
    assert found.startswith(result)


@pytest.mark.parametrize(
    ("reply", "results"),
    [
        ("So calculator((1 + 2) * 4), and then calculator('2^3').", ["12", "8"]),
        ("calculator(expression=1+1) calculator(7)", ["2", "7"]),
        ('repeat("a)", times=3)', ["a)-a)-a)"]),
        ("repeat(__import__('os').getcwd())", ["Error: write repeat(text, times), with text in quotes."]),
        ("calculator(1 + ", ["Error: the call to calculator lacks its closing bracket."]),
        ("my_calculator(1) and a calculator (a good one)", []),
    ],
)
def test_plain_calls(reply, results):
    assert answers("plain", reply) == results


def test_an_async_tool_is_not_starved_by_a_sampler_and_cannot_end_the_run():
    async def beside_a_sampler():
        results = asyncio.ensure_future(answering("plain", "fetch(exit) fetch(cancelled) fetch(x)"))
        while not results.done():
            await asyncio.sleep(0)
            time.sleep(0.05)
        return results.result()

    assert [text[:6] for text in build.wait(beside_a_sampler())] == ["Error:", "Error:", "page"]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text("0123456789.+-*/^() e_j", max_size=30))
def test_any_sum_gives_one_short_observation(expression):
    (result,) = answers(
        "hermes", f'<tool_call>{{"name":"calculator","arguments":{{"expression":"{expression}"}}}}</tool_call>'
    )
    assert len(result) < 100 and (result.startswith("Error: ValueError") or float(result) is not None)


@pytest.mark.parametrize(
    ("expression", "value"),
    [("0.1 + 0.2", "0.3"), ("9999 * 999", "9989001"), ("-2^2 + 1/4", "-3.75"), ("10^20", "1" + "0" * 20), ("-0", "0")],
)
def test_the_calculator_is_exact_in_decimal(expression, value):
    assert build.wait(calculator(expression)) == value


@pytest.mark.parametrize(
    "expression", ["9**9**9**9", "1/0", "0**-1", "10^30", "1+" * 200 + "1", "abs(1)", "()", "1(2)", "..."]
)
def test_the_calculator_does_only_bounded_arithmetic(expression):
    with pytest.raises(ValueError):
        build.wait(calculator(expression))


def test_large_sums_are_right_and_held_out():
    train, held_out = large_sums("train"), large_sums("eval")
    assert len(held_out) > 900 and not {t.messages[-1]["content"] for t in train} & {
        t.messages[-1]["content"] for t in held_out
    }
    for task in held_out[:50]:
        text = task.messages[-1]["content"]
        a, b, c, *_ = [*map(int, re.findall(r"\d+", text)), 0]
        first = a * b if "boxes" in text else a + b if "gets" in text else a - b
        assert int(task.answer) == (first - c if "loses" in text else first + c)
