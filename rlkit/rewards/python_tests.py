"""The reward for code: a row's tests, run against the reply in the sandbox."""

import re
import textwrap
from typing import Annotated

from pydantic import Field

from rlkit.config import registry
from rlkit.config.settings import Positive
from rlkit.core.context import Context, Limits
from rlkit.core.trace import Task, Trace
from rlkit.data.columns import find
from rlkit.rewards.code_blocks import code_blocks, last_like
from rlkit.rewards.row_tests import CallTests, StreamTests, tests_of
from rlkit.rewards.sandbox import command
from rlkit.rewards.sandbox.process import Kind, Sandbox, SandboxFault

Memory = Annotated[int, Field(ge=64)]
_SOLUTIONS = ("canonical_solution", "code", "solution")
_WRITES = re.compile(r"\bprint\b|\bstdout\b")
_INDENTED = re.compile(r"\A(?:[ \t]*\n)*+[ \t]+\S")
_DOES_SOMETHING = re.compile(r"^(?!import |from |def |class |[A-Z_][A-Z_\d]* *=|[\s@#)\]}]|$)", re.MULTILINE)


def check_sandbox(limits: Limits, *, sandbox: Kind, **_: object) -> None:
    Sandbox(sandbox).check()


def _problem(task: Task, **_: object) -> str | None:
    try:
        tests_of(task)
    except ValueError as error:
        return str(error)
    return None


def _instruction(task: Task) -> str:
    tests = tests_of(task)
    if isinstance(tests, StreamTests):
        return "Write a Python program that reads standard input and prints the answer, in one ```python block."
    if tests.entry_point:
        return f"Write the whole function `{tests.entry_point}` in one ```python block."
    first = next((line for line in tests.source.splitlines() if line.startswith("assert")), "")
    return f"Write the code in one ```python block. It must pass tests such as:\n{first}"


def _reference(task: Task) -> str | None:
    solution = next((cell for name in _SOLUTIONS if isinstance(cell := find({**task.row, **task.info}, name), str)), "")
    return f"```python\n{solution}\n```" if solution.strip() and "```" not in solution else solution or None


@registry.reward(
    "python_tests",
    check=check_sandbox,
    gold=False,
    task=_problem,
    instruction=_instruction,
    reference=_reference,
    replaceable=True,
    timeout=24 * 3600,  # a call may have many cases, and waits for a core. Each sandbox has its own limit
)
def python_tests(
    trace: Trace, context: Context, *, seconds: Positive = 5, memory_mib: Memory = 1024, sandbox: Kind = "bubblewrap"
) -> float:
    """1 if the reply's code passes all of the row's tests, in a sandbox."""
    tests, box = tests_of(trace.task), Sandbox(sandbox, seconds, memory_mib)
    if not (blocks := code_blocks(trace, ("python", "py", "python3"))):
        passed, exceeded = False, None
    elif isinstance(tests, StreamTests):
        passed, exceeded = _prints_the_outputs(box, _flush(last_like(_WRITES, blocks)), tests)
    else:
        passed, exceeded = _passes(box, blocks, tests)
    context.log("sandbox/timeout_fraction", exceeded == "time")
    return float(passed)


def _flush(block: str) -> str:
    return textwrap.dedent(block).lstrip()


def _program(blocks: list[str], tests: CallTests) -> tuple[list[str], list[str]]:
    """The other blocks that only import and define, and the pieces of the code itself."""
    definition = re.compile(rf"^(?:def|class) +(?:{'|'.join(map(re.escape, tests.names))})\b", re.MULTILINE)
    flush = [_flush(block) for block in blocks]
    code = last_like(definition, flush)
    helpers = [block for block in blocks if not (_flush(block) == code or _DOES_SOMETHING.search(block))]
    if tests.opening and not definition.search(code) and _INDENTED.search(body := last_like(_INDENTED, blocks)):
        return helpers, [f"{tests.opening}\n{body}"]
    return helpers, [tests.opening, code]


def _passes(box: Sandbox, blocks: list[str], tests: CallTests) -> tuple[bool, str | None]:
    with box.alone(command.program("remote", "run_tests")) as process:
        process.send(vars(tests) | {"code": list(_program(blocks, tests))})
        verdict = process.line(box.seconds)
        # Code that gets its tests' process killed, by taking its memory or its time, has failed.
        if verdict is None and not process.exceeded and process.outcome(1).status == 1:
            raise process.fault("the tests' process has failed")
    if verdict not in (None, "passed", "failed"):
        raise SandboxFault(f"the row's tests cannot be run: {verdict}")
    return verdict == "passed" and not process.exceeded, process.exceeded


def _prints_the_outputs(box: Sandbox, code: str, tests: StreamTests) -> tuple[bool, str | None]:
    """Each case has a sandbox of its own, and the outputs never enter one. Spaces at a line's end do not count."""

    def lines(text: str) -> list[str]:
        return [line.rstrip() for line in text.rstrip().splitlines()]

    for given, expected in tests.cases:
        outcome = box.run(code, given)
        if outcome.status != 0 or outcome.exceeded or lines(outcome.stdout) != lines(expected):
            return False, outcome.exceeded
    return True, None
