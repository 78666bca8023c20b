"""State as JSON and safetensors, so that reading it back never runs code."""

import json
import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np

from rlkit.core import secrets
from rlkit.core.errors import ConfigError

_COLLECTIONS: dict[str, type] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, set, dict, Counter)}


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


@dataclass(frozen=True)
class Snapshot:
    """A copy of some states, by name. What JSON has no form for becomes an object whose first key starts with `$`."""

    tree: dict[str, Any]
    tensors: dict[str, Any]

    @classmethod
    def of(cls, parts: Mapping[str, Stateful], **plain: Any) -> "Snapshot":
        snapshot = cls({}, {})
        for name, state in (plain | {name: part.state_dict() for name, part in parts.items()}).items():
            try:
                snapshot.tree[name] = snapshot._encode(state)
            except TypeError as error:
                raise ConfigError(
                    f"{name}: its state_dict cannot be saved: {error}. Use numbers, text, bytes, numeric arrays and "
                    "tensors, in lists, tuples, sets and dicts."
                ) from None
        return snapshot

    @classmethod
    def read(cls, folder: Path, stem: str) -> "Snapshot":
        from safetensors.torch import load

        tree = json.loads((folder / f"{stem}.json").read_text())
        return cls(tree, load((folder / f"{stem}.safetensors").read_bytes()))

    def write(self, folder: Path, stem: str) -> None:
        from safetensors.torch import save

        (folder / f"{stem}.json").write_text(json.dumps(self.tree, allow_nan=False))
        (folder / f"{stem}.safetensors").write_bytes(save(self.tensors))

    def load_into(self, parts: Mapping[str, Stateful]) -> None:
        """A part that it has nothing for stays as it is."""
        for name, part in parts.items():
            if name in self.tree:
                part.load_state_dict(self[name])

    def __getitem__(self, name: str) -> Any:
        """A new copy each time."""
        return self._decode(self.tree[name])

    def _encode(self, value: Any) -> Any:
        import torch

        if isinstance(value, np.ndarray | np.generic):
            return {"$array" if isinstance(value, np.ndarray) else "$scalar": self._keep(torch.tensor(np.array(value)))}
        if isinstance(value, torch.Tensor):
            return {"$tensor": self._keep(value.detach().to("cpu", copy=True))}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": repr(value)}
        if isinstance(value, str) and (safe := secrets.hidden(value)) != value:
            return {"$secret": safe}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, bytes):
            return {"$bytes": value.hex()}
        if isinstance(value, defaultdict):
            if value.default_factory not in _FACTORIES.values():
                raise TypeError(f"it holds a defaultdict of something other than {', '.join(_FACTORIES)}")
            return {"$defaultdict": self._encode(dict(value)), "of": cast(type, value.default_factory).__name__}
        if isinstance(value, dict):
            if not isinstance(value, Counter) and all(type(key) is str and key[:1] != "$" for key in value):
                return {key: self._encode(item) for key, item in value.items()}
            pairs = [[self._encode(key), self._encode(item)] for key, item in value.items()]
            return {"$counter" if isinstance(value, Counter) else "$dict": pairs}
        if isinstance(value, list):
            return [self._encode(item) for item in value]
        if isinstance(value, deque):
            return {"$deque": self._encode(list(value)), "maxlen": value.maxlen}
        for tag, kind in _COLLECTIONS.items():
            if type(value) is kind:
                return {tag: self._encode([*cast(Any, value)])}
        raise TypeError(f"it holds a {type(value).__name__}")

    def _keep(self, tensor: Any) -> str:
        self.tensors[name := str(len(self.tensors))] = tensor.contiguous()
        return name

    def _decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        tag = next(iter(node), "")
        if not tag.startswith("$"):
            return {key: self._decode(item) for key, item in node.items()}
        content = self._decode(node[tag])
        makers: dict[str, Any] = {
            "$tensor": lambda name: self.tensors[name].clone(),
            "$array": lambda name: self.tensors[name].numpy().copy(),
            "$scalar": lambda name: self.tensors[name].numpy()[()],
            "$float": float,
            "$secret": secrets.revealed,
            "$bytes": bytes.fromhex,
            "$dict": dict,
            "$counter": lambda pairs: Counter(dict(pairs)),
            "$defaultdict": lambda items: defaultdict(_FACTORIES[node["of"]], items),
            "$deque": lambda items: deque(items, node["maxlen"]),
            **_COLLECTIONS,
        }
        return makers[tag](content)


class GlobalRandomness:
    """rlkit draws from none of these generators, but a plugin may."""

    def seed(self, seed: int) -> None:
        import torch

        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        import torch

        version, words, gauss = random.getstate()
        python = version, np.array(words), gauss
        return {"python": python, "numpy": np.random.get_state(), "torch": torch.get_rng_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        import torch

        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
