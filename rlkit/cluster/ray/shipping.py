"""Sending a plugin's loss to the learners, which need not have its files."""

import pickle
import sys
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from ray import cloudpickle

from rlkit.core.errors import ConfigError
from rlkit.core.memory import first_sentences


def pickle_with_code(cargo: Any, module: str) -> bytes:
    """With the code that it uses from `module`, and from the user's other files in the same folder or package."""
    with ExitStack() as stack:
        for neighbour in _neighbours(module):
            cloudpickle.register_pickle_by_value(neighbour)
            stack.callback(cloudpickle.unregister_pickle_by_value, neighbour)
        try:
            return cloudpickle.dumps(cargo)
        except (TypeError, pickle.PicklingError) as error:
            raise ConfigError(
                f"algorithm.loss: it cannot be sent to the learners ({first_sentences(error)}). Make such an object "
                "within the loss, or install the plugin on every node."
            ) from None


def unpickle(cargo: bytes) -> Any:
    try:
        return pickle.loads(cargo)
    except ImportError as error:
        raise ConfigError(
            f"algorithm.loss: a learner lacks what it imports ({error}). Install that on every node."
        ) from None


def _neighbours(name: str) -> list[ModuleType]:
    """None of a module that is installed: the workers import that."""
    if (file := _own_file(sys.modules.get(name))) is None:
        return []
    folder = file.parents[name.count(".") + (file.name == "__init__.py")]  # from which it was imported
    loaded = {key: module for key, module in list(sys.modules.items()) if isinstance(module, ModuleType)}
    modules = [module for key, module in loaded.items() if vars(module).get("__name__") == key]
    return [module for module in modules if (own := _own_file(module)) and own.is_relative_to(folder)]


def _own_file(module: ModuleType | None) -> Path | None:
    if module is None or module.__name__.partition(".")[0] in {"rlkit", *sys.stdlib_module_names}:
        return None
    file = Path(vars(module).get("__file__") or "")
    return file if file.suffix == ".py" and not {"site-packages", "dist-packages"} & set(file.parts) else None
