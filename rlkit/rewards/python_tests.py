"""The reward for code: a row's tests, in any of three layouts, run against the reply in the sandbox."""

import ast
import builtins
import re
import symtable
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

from pydantic import Field

from rlkit.config import registry
from rlkit.config.settings import Positive
from rlkit.core.context import Context, Limits
from rlkit.core.trace import Task, Trace
from rlkit.data.columns import find, is_filled
from rlkit.data.readers.rows import embedded
from rlkit.rewards.code_blocks import code_blocks
from rlkit.rewards.sandbox import command
from rlkit.rewards.sandbox.process import Kind, Sandbox, SandboxFault

Memory = Annotated[int, Field(ge=64)]
_SOLUTIONS = ("canonical_solution", "code", "solution")


@dataclass(frozen=True)
class CallTests:
    """Python that calls the code's functions."""

    source: str
    opening: str  # the prompt, if it is code that the reply goes on from
    imports: str
    entry_point: str | None
    names: tuple[str, ...]  # that the tests take from the code


@dataclass(frozen=True)
class StreamTests:
    """What the program is given on its standard input, and must print."""

    cases: list[tuple[str, str]]


def check_sandbox(limits: Limits, *, sandbox: Kind, **_: object) -> None:
    Sandbox(sandbox).check()


def tests_of(task: Task) -> CallTests | StreamTests:
    """Raises `ValueError` with what the row lacks."""

    def cell(name: str) -> Any:
        value = find({**task.row, **task.info}, name)
        return value if is_filled(value) else None

    def lines(name: str) -> str:
        value = embedded(cell(name))
        return "\n".join(map(str, value)) if isinstance(value, list) else value or ""

    if source := lines("test_list") or lines("test"):
        prompt, entry_point = cell("prompt"), cell("entry_point")
        opening = prompt if entry_point and isinstance(prompt, str) else ""
        return _call_tests(f"{lines('test_setup_code')}\n{source}", opening, lines("test_imports"), entry_point)
    inputs, outputs = embedded(cell("inputs")), embedded(cell("outputs"))
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise ValueError("has no tests in `test`, in `test_list`, or in the lists `inputs` and `outputs`")
    if len(inputs) != len(outputs) or not all(isinstance(each, str | int) for each in (*inputs, *outputs)):
        raise ValueError("must have as many `outputs` as `inputs`, each of them text")
    return StreamTests([(str(given), str(expected)) for given, expected in zip(inputs, outputs, strict=True)])


@lru_cache(maxsize=4096)
def _call_tests(source: str, prompt: str, imports: str, entry_point: str | None) -> CallTests:
    """The tests use the prompt's own helpers, the real built-ins and the real modules, whatever the code defines."""
    opening = prompt if entry_point and re.search(rf"^def {re.escape(entry_point)}\(", prompt, re.MULTILINE) else ""
    opening = opening if _parsed(opening) or _parsed(f"{opening}\n    pass") else ""
    if not (tree := _parsed(f"{imports}\n{source}")):
        raise ValueError("has tests that are not valid Python")
    free = _free_names(f"{_whole(opening)}\n{imports}\n{source}")
    bases = {
        node.value.id for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
    }
    modules = free & bases & sys.stdlib_module_names
    names = {entry_point} if entry_point else free - modules - vars(builtins).keys()
    if not names:  # the function has a built-in's name, as MBPP's `sum` does
        calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
        names = set([function.id for function in calls if isinstance(function, ast.Name) and function.id in free][:1])
    if not names:
        raise ValueError("has tests that use nothing of the reply's")
    imports = "\n".join([imports, *(f"import {module}" for module in sorted(modules))])
    return CallTests(source, opening, imports, entry_point, tuple(sorted(names)))


def _parsed(source: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return None


def _whole(opening: str) -> str:
    """A signature with no docstring is not yet Python."""
    return opening if _parsed(opening) else f"{opening}\n    pass"


def _free_names(source: str) -> set[str]:
    def tables(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
        yield table
        for child in table.get_children():
            yield from tables(child)

    with warnings.catch_warnings(action="ignore"):
        top = symtable.symtable(source, "tests", "exec")
    bound = {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}
    return {each.get_name() for table in tables(top) for each in table.get_symbols() if each.is_global()} - bound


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
)
def python_tests(
    trace: Trace, context: Context, *, seconds: Positive = 5, memory_mib: Memory = 1024, sandbox: Kind = "bubblewrap"
) -> float:
    """1 if the reply's code passes all of the row's tests, in a sandbox."""
    tests, box = tests_of(trace.task), Sandbox(sandbox, seconds, memory_mib)
    if not (blocks := code_blocks(trace, ("python", "py", "python3"))):
        passed, exceeded = False, None
    elif isinstance(tests, StreamTests):
        passed, exceeded = _prints_the_outputs(box, blocks[-1], tests)
    else:
        passed, exceeded = _passes(box, _defining(blocks, tests.names), tests)
    context.log("sandbox/timeout_fraction", exceeded == "time")
    return float(passed)


def _defining(blocks: list[str], names: tuple[str, ...]) -> str:
    """The last that defines what is tested, since an example of its use often follows."""
    definition = re.compile(rf"^(?:def|class) +(?:{'|'.join(map(re.escape, names))})\b", re.MULTILINE)
    return next((block for block in reversed(blocks) if definition.search(block)), blocks[-1])


def _passes(box: Sandbox, code: str, tests: CallTests) -> tuple[bool, str | None]:
    is_a_body = bool(tests.opening) and code.lstrip("\n")[:1] in (" ", "\t")
    pieces = [f"{tests.opening}\n{code}"] if is_a_body else [_whole(tests.opening), code]
    given = {"tests": tests.source, "prelude": f"{_whole(tests.opening)}\n{tests.imports}", "code": pieces}
    with box.alone(command.program("run_tests"), trusted=True) as process:
        process.send(given | {"names": tests.names, "entry_point": tests.entry_point})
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
