"""Fingerprints of the user's code, which is as much a part of an experiment as its data."""

import ast
import dis
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import xxhash

from rlkit.config.components import Component
from rlkit.config.imports import file_of, parsed, with_imports

CODE = "code."  # the prefix of the fingerprints' keys in a run's record
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_CONSTANTS = (bool, int, float, str, bytes, re.Pattern)
_COLLECTIONS = (tuple, list, dict, set, frozenset)
# A notebook's list or dict is known by what it held at first: running its cell makes a new one, and a cache only grows.
_FIRST_SEEN: dict[int, tuple[object, str]] = {}


class UserCode:
    """The code of a run's components and plugins. Comments, docstrings, formatting and paths make no difference."""

    def __init__(self, components: Iterable[Component], plugins: Iterable[ModuleType]) -> None:
        self.trees: dict[Path, ast.Module] = {}
        self.fingerprints: dict[str, dict[str, str]] = {}
        self._by_file: dict[Path, list[str]] = {}
        for component in components:
            source = _definition(component)
            module = sys.modules.get(source.__module__)
            if source.__module__.startswith("rlkit."):
                if contents := getattr(component.target, "contents", None):  # such as a rubric's file
                    self._record(f"{component.kind}.{component.name}", "the text that it is given", [contents])
                continue
            if not (file := file_of(module)):
                texts = sorted(_compiled(source, set()))
            elif source.__module__ == "__main__":
                texts = self._texts(file, _reached(source, parsed(file)))
            else:
                texts = self._whole(file)
            texts = [*texts, *_bound_values(component.target, source)]
            if component.kind == "tool":  # the model reads its docstring
                texts = [*texts, " ".join((inspect.getdoc(source) or "").split())]
            self._record(f"{component.kind}.{component.name}", file.name if file else "this process", texts)
        for module in plugins:
            if (file := file_of(module)) and module.__name__.partition(".")[0] not in ("__main__", "rlkit"):
                name = file.parent.name if file.stem == "__init__" else file.stem
                self._record(f"plugin.{name}", file.name, self._whole(file))

    def _whole(self, file: Path) -> list[str]:
        if file not in self._by_file:
            self._by_file[file] = self._texts(file, parsed(file))
        return self._by_file[file]

    def _texts(self, file: Path, tree: ast.Module) -> list[str]:
        self.trees |= (trees := with_imports(file, _Tidied().visit(tree)))
        return sorted(_outline(_Tidied().visit(each)) for each in trees.values())

    def _record(self, name: str, place: str, texts: list[str]) -> None:
        earlier = self.fingerprints.get(CODE + name, {}).get("content", "")  # two plugins may have one file name
        digest = xxhash.xxh3_64_hexdigest(ascii([earlier, *texts]).encode())
        self.fingerprints[CODE + name] = {"content": digest, "given": place}


def _definition(component: Component) -> Any:
    """The function or class that the user wrote, inside any adapter, `partial` or decorator."""
    source: Any = component.target
    if type(source).__module__.startswith("rlkit.") and hasattr(source, "function"):
        source = source.function
    while isinstance(source := inspect.unwrap(source), functools.partial):
        source = source.func
    return source if inspect.isfunction(source) or inspect.ismethod(source) else type(source)


def _bound_values(target: Any, source: Any) -> Iterator[str]:
    """What its file does not show: which of several lambdas it is, and what a closure or a `partial` holds."""
    function = getattr(target, "function", target) if type(target).__module__.startswith("rlkit.") else target
    if isinstance(function, functools.partial):
        yield _literal([function.args, function.keywords])
    if inspect.isfunction(source) and "<" in source.__qualname__:
        assigned = {op.argval for op in dis.get_instructions(source) if op.opname == "STORE_DEREF"}
        held = inspect.getclosurevars(source).nonlocals.items()
        yield ascii([(name, value) for name, value in held if name not in assigned and isinstance(value, _CONSTANTS)])
        if source.__name__ == "<lambda>":
            yield from _compiled(source, set())


class _Tidied(ast.NodeTransformer):
    """Without docstrings, and without what runs only when the file is a script."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) and isinstance(node.value.value, str) else node

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_If(self, node: ast.If) -> ast.AST | None:
        return None if ast.unparse(node.test) == "__name__ == '__main__'" else self.generic_visit(node)


def _outline(node: Any) -> str:
    """Like `ast.dump`, less the empty fields, which differ between versions of Python."""
    if isinstance(node, list):
        return f"[{','.join(map(_outline, node))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [f"{name}={_outline(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])]
    return f"{type(node).__name__}({','.join(fields)})"


def _reached(source: Any, script: ast.Module) -> ast.Module:
    """A definition in the launching script, with the statements that give its names their values.

    The rest of the script holds the overrides, which may change.
    """
    try:
        kept = ast.parse(textwrap.dedent(inspect.getsource(source))).body
    except (OSError, SyntaxError):  # a lambda within a line, or text at the margin of a nested function
        return script
    rest = [part for statement in script.body for part in _unnested(statement)]
    while True:
        names = {node.id for statement in kept for node in ast.walk(statement) if isinstance(node, ast.Name)}
        if not (added := [statement for statement in rest if statement not in kept and names & _changed(statement)]):
            return ast.Module(kept, [])
        kept += added


def _unnested(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, ast.If | ast.With):
        inner = [node for node in ast.iter_child_nodes(statement) if isinstance(node, ast.stmt)]
        return [part for node in inner for part in _unnested(node)]
    return [statement]


def _changed(statement: ast.stmt) -> set[str]:
    """The global names that a statement binds, or whose items it assigns."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Name | ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            names |= {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
    return names


def _compiled(source: Any, seen: set[int]) -> Iterator[str]:
    """Of a definition without a file, as in a notebook: its bytecode, and the functions and constants that it names."""
    if id(source := inspect.unwrap(source)) in seen:
        return
    seen.add(id(source))
    named: dict[Any, Any]
    if inspect.isclass(source):
        named = {name: value for name, value in vars(source).items() if name[:2] != "__" or callable(value)}
    else:
        codes = list(_code_objects(source.__code__))
        for code in codes:
            constants = [_literal(each) for each in code.co_consts if each is not None and each != source.__doc__]
            yield ascii([code.co_code, code.co_names, constants])
        counters = {op.argval for code in codes for op in dis.get_instructions(code) if op.opname == "STORE_GLOBAL"}
        named = {name: source.__globals__.get(name) for code in codes for name in set(code.co_names) - counters}
        named |= dict(enumerate(source.__defaults__ or ())) | (source.__kwdefaults__ or {})
    for name, value in named.items():
        if isinstance(value, _CONSTANTS):
            yield f"{name}={value!a}"
        elif isinstance(value, _COLLECTIONS):
            yield f"{name}={_FIRST_SEEN.setdefault(id(value), (value, _literal(value)))[1]}"
        elif (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == source.__module__:
            yield from _compiled(value, seen)


def _literal(value: Any) -> str:
    """The same in every process."""
    if isinstance(value, _COLLECTIONS):
        items = [_literal(item) for item in (value.items() if isinstance(value, dict) else value)]
        return f"[{','.join(sorted(items) if isinstance(value, set | frozenset) else items)}]"
    return ascii(value) if isinstance(value, _CONSTANTS) else type(value).__name__


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)
