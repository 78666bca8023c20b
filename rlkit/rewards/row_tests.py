"""Reading the tests of a row of code data, in any of three layouts."""

import ast
import builtins
import re
import symtable
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rlkit.core.trace import Task
from rlkit.data.columns import find, is_filled
from rlkit.data.readers.rows import embedded

# What tests often use without importing it. The reply must not be the one to supply it.
_IMPORTS = {
    "np": "import numpy as np",
    "pd": "import pandas as pd",
    "isclose": "from math import isclose",
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
    **{name: f"import {name}" for name in ("numpy", "pandas", "pytest", "scipy", "sympy")},
    **{name: f"from collections import {name}" for name in ("Counter", "OrderedDict", "defaultdict", "deque")},
}
_parsing = threading.Lock()  # the warning filters are the whole process's


@dataclass(frozen=True)
class CallTests:
    """Python that calls the code's functions."""

    source: str
    opening: str  # the prompt, if it is code that the reply goes on from
    prelude: str  # what the tests' process runs first
    entry_point: str | None  # a name, or an expression such as `Solution().add`
    names: tuple[str, ...]  # that the tests take from the code
    must_call: bool  # they would call it, if they were run


@dataclass(frozen=True)
class StreamTests:
    """What the program is given on its standard input, and must print."""

    cases: list[tuple[str, str]]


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
    if not (isinstance(inputs, list) and isinstance(outputs, list) and inputs):
        raise ValueError("has no tests in `test`, in `test_list`, or in the lists `inputs` and `outputs`")
    if len(inputs) != len(outputs) or not all(isinstance(each, str | int) for each in (*inputs, *outputs)):
        raise ValueError("must have as many `outputs` as `inputs`, each of them text")
    return StreamTests([(str(given), str(expected)) for given, expected in zip(inputs, outputs, strict=True)])


@lru_cache(maxsize=4096)
def _call_tests(source: str, prompt: str, imports: str, entry_point: str | None) -> CallTests:
    with _parsing, warnings.catch_warnings(action="ignore"):
        is_code = entry_point and re.search(rf"^def {re.escape(entry_point)}\(", prompt, re.MULTILINE)
        opening = _whole(prompt) if is_code else ""
        source = _without_imports_of_the_reply(source)
        if not (tree := _parsed(f"{imports}\n{source}\n{entry_point or ''}")):
            raise ValueError("has tests that are not valid Python")
        called = [each for node in ast.walk(tree) if isinstance(node, ast.Call) and (each := _name(node.func))]
        _require_runnable(tree, called)
        free = _free_names(f"{opening}\n{imports}\n{source}")
        entry = _free_names(entry_point or "")
    # The tests use the prompt's own helpers, the real built-ins and the real modules, whatever the code defines.
    bases = {_name(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    real = {name: f"import {name}" for name in free & bases & sys.stdlib_module_names}
    real |= {name: _IMPORTS[name] for name in free & _IMPORTS.keys()}
    others = free - real.keys() - vars(builtins).keys() - {"__file__"}
    names = entry if entry and "import *" in opening + imports else entry | others
    # Otherwise the function has a built-in's name, as MBPP's `sum` does.
    if not (names := names or set([name for name in called if name in free][:1])):
        raise ValueError("has tests that use nothing of the reply's")
    prelude = "\n".join([opening, imports, *sorted(real.values())])
    return CallTests(source, opening, prelude, entry_point, tuple(sorted(names)), bool(entry or names & set(called)))


def _require_runnable(tree: ast.Module, called: list[str]) -> None:
    """A test that was passed over would let wrong code through."""
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    for body, given in ((tree.body, 0), *((each.body, 1) for each in classes)):
        for node in body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test"):
                needs_arguments = len(node.args.args) - len(node.args.defaults) > given
                if node.name not in called and (needs_arguments or isinstance(node, ast.AsyncFunctionDef)):
                    raise ValueError(f"has the test {node.name}, which is async or needs fixtures, parameters or mocks")


def _without_imports_of_the_reply(source: str) -> str:
    """`from solution import add` only says where `add` comes from."""
    if "from solution import" not in source or not (tree := _parsed(source)):
        return source
    lines = []
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            lines += [f"{each.asname} = {each.name}" for each in node.names if each.asname not in (None, each.name)]
        else:
            lines.append(ast.unparse(node))
    return "\n".join(lines)


def _name(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else ""


def _parsed(source: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.parse(source)
    return None


def _whole(prompt: str) -> str:
    """A signature with no docstring is not yet Python. Empty if the prompt is no code."""
    return next((each for each in (prompt, f"{prompt}\n    pass") if _parsed(each)), "")


def _free_names(source: str) -> set[str]:
    def tables(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
        yield table
        for child in table.get_children():
            yield from tables(child)

    top = symtable.symtable(source, "tests", "exec")
    bound = {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}
    return {each.get_name() for table in tables(top) for each in table.get_symbols() if each.is_global()} - bound
