"""Importing the modules that register a user's components."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from rlkit.config.imports import file_of, parsed, with_imports
from rlkit.config.registry import BY_SLOT
from rlkit.core.errors import ConfigError

_FILE_PREFIX = "_rlkit_file_"
named_modules: list[ModuleType] = []  # those that the present job's config names
_as_imported: dict[Path, bytes] = {}  # the files behind them, in this job and earlier ones


def load_plugins(plugins: list[str]) -> None:
    """Import the installed packages' plugins, then these modules and `.py` files.

    A file is run anew for each job, so that an edit takes effect and no job inherits another's state or names.
    Modules, and those that a file imports, are run anew if any of them has been edited.
    """
    named_modules.clear()
    for name in [name for name in sys.modules if name.startswith(_FILE_PREFIX)] + _edited_modules():
        sys.modules.pop(name, None)
        for registry in BY_SLOT.values():
            registry.forget(name)
    for entry_point in entry_points(group="rlkit.plugins"):
        with _blaming("plugins", entry_point.value):
            entry_point.load()
    for plugin in plugins:
        import_plugin(plugin, "plugins")


def config_folders() -> list[Path]:
    """The `conf` folders of installed plugins' packages, found without importing them."""
    packages = sorted({entry.module.partition(".")[0] for entry in entry_points(group="rlkit.plugins")})
    specs = filter(None, map(importlib.util.find_spec, packages))
    roots = (root for spec in specs for root in spec.submodule_search_locations or ())
    return [folder for root in roots if (folder := Path(root, "conf")).is_dir()]


def import_plugin(plugin: str, key: str) -> ModuleType:
    """A module or a `.py` file, which the config names at `key`."""
    with _blaming(key, plugin):
        if plugin.endswith(".py"):
            module = _import_file(Path(plugin).expanduser().resolve(), key)
        else:
            # `python -m rlkit` searches the working directory, so the console script does too.
            if str(Path.cwd()) not in sys.path:
                sys.path.append(str(Path.cwd()))
            module = importlib.import_module(plugin)
    if module not in named_modules:
        named_modules.append(module)
        file = file_of(module)
        for path in with_imports(file, parsed(file)) if file else ():
            is_run_anew = path == file and module.__name__.startswith(_FILE_PREFIX)
            if not is_run_anew:
                _as_imported.setdefault(path, path.read_bytes())
    return module


def _edited_modules() -> list[str]:
    """All of the user's if one is edited, since the others may hold its old functions."""
    edited = [path for path, source in _as_imported.items() if path.is_file() and path.read_bytes() != source]
    if not edited:
        return []
    for path in edited:  # cached bytecode goes by the second and the size
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(path))).unlink()
    files = set(_as_imported)
    _as_imported.clear()
    modules = {name: module for name, module in sys.modules.copy().items() if isinstance(module, ModuleType)}
    return [name for name, module in modules.items() if name != "__main__" and file_of(module) in files]


def _import_file(path: Path, key: str) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"{key}: there is no file {path}.")
    if (imported := sys.modules.get(path.stem)) and vars(imported).get("__file__") == str(path):
        return imported
    # A name made from the path is the same on every worker, and cannot shadow a real module such as `math`.
    name = f"{_FILE_PREFIX}{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import the files beside it
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))  # cached bytecode can be stale
    return module


@contextmanager
def _blaming(key: str, plugin: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise ConfigError(f"{key}: importing {plugin} failed with {type(error).__name__}: {error}{place}") from error
