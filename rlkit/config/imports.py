"""The source files behind a user's module, found without running any."""

import ast
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

_INSTALLED = {"site-packages", "dist-packages"}
_FRAMEWORKS = {"rlkit", "torch", "transformers", "vllm", "deepspeed", "ray"}  # libraries, even as a checkout


def file_of(module: ModuleType | None) -> Path | None:
    name = vars(module).get("__file__") if module else None
    return Path(name).resolve() if isinstance(name, str) and name.endswith(".py") and Path(name).is_file() else None


def parsed(file: Path) -> ast.Module:
    """A file that is never imported may not be Python at all, and then it is known by its bytes."""
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return ast.Module([ast.Expr(ast.Constant(file.read_bytes()))], [])


def with_imports(file: Path, tree: ast.Module) -> dict[Path, ast.Module]:
    """This code, and each of the user's files that it imports at any depth, even within a function.

    Libraries are left out. Of a module that is itself installed, only the files in its own folder are followed.
    """
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    is_installed = bool(_INSTALLED & set(file.parts))
    found, pending = {file: tree}, [file]
    while pending:
        importer = pending.pop()
        for level, name in _imports(found[importer]):
            top = name.partition(".")[0]
            if level:
                roots = list(importer.parents[level - 1 : level])
            elif top in _FRAMEWORKS or top in sys.stdlib_module_names:
                continue
            else:
                roots = [root] if is_installed else [file.parent, root, *_own_roots(top)]
            imported = next(filter(None, (_module_file(folder, name) for folder in roots)), None)
            if imported and imported not in found and (not is_installed or imported.parent == file.parent):
                found[imported] = parsed(imported)
                pending.append(imported)
    return found


def _imports(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Each module's name, with the number of its leading dots. A name after `import` may be a module too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.level, node.module or ""
            yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)


def _module_file(root: Path, name: str) -> Path | None:
    path = root.joinpath(*name.split("."))
    return next((file for file in (path / "__init__.py", Path(f"{path}.py")) if file.is_file()), None)


def _own_roots(package: str) -> list[Path]:
    """The folder from which Python would import it, unless that is one of installed libraries."""
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return []
    places = [*(spec.submodule_search_locations or filter(None, [spec.origin]))] if spec else []
    return [Path(place).resolve().parent for place in places if not _INSTALLED & set(Path(place).parts)]
