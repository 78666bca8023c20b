"""The sampler's keys and values: a prompt's are kept once for its whole group, and each row has its own after that."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlkit.model.attention import Attend
from rlkit.model.draws import Rows
from rlkit.model.histories import KeysAndValues
from rlkit.model.packing import PrefixTree

GROWTH_TOKENS = 256


class GroupCache:
    """Row i continues prompt `owners[i]`. All rows advance together, and the live ones fill the first places."""

    def __init__(self, prompt_lengths: Rows, group_sizes: list[int], max_tokens: int, device: torch.device) -> None:
        self.device, self.max_length, self.group_size = device, max_tokens - 1, max(group_sizes)
        self.owners = torch.as_tensor(np.repeat(np.arange(len(group_sizes)), group_sizes), device=device)
        self.seats = torch.as_tensor(np.concatenate([np.arange(size) for size in group_sizes]), device=device)
        self.padding = torch.as_tensor(np.arange(prompt_lengths.max()) >= prompt_lengths[:, None], device=device)
        self.prompt_lengths = prompt_lengths
        self.length = 0  # of what the rows have added
        self.shared: dict[int, list[Tensor]] = {}  # by layer: keys and values, [prompts, heads, prompt tokens, size]
        self.own: dict[int, list[Tensor]] = {}  # by layer: keys and values, [rows, heads, room, size]
        self._seat()

    def prefilling(self, prompts: list[int], tree: PrefixTree, attend: Attend) -> Attend:
        """Wrap the attention over a tree of these prompts, so that it leaves their keys and values here."""
        nodes = np.zeros((len(prompts), self.padding.shape[1]), dtype=np.int64)
        for row, path in enumerate(tree.paths):
            nodes[row, : len(path)] = path
        index = torch.as_tensor(nodes, device=self.device)

        def keeping(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            self._make_room(layer, key, value)
            for store, x in zip(self.shared[layer], (key, value), strict=True):
                store[prompts] = x[0][:, index].transpose(0, 1)
            return attend(layer, query, key, value, scale)

        return keeping

    def continuing(self, parts: list[tuple[int, int, int, KeysAndValues]]) -> Attend:
        """The attention over the ends of some prompts, laid one after another, whose beginnings are known.

        A part is a prompt's number, its known length, its whole length, and a history that holds what is known.
        """
        sizes = [end - known for _, known, end, _ in parts]
        masks = [torch.ones(end - n, end, dtype=torch.bool, device=self.device).tril(n) for _, n, end, _ in parts]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            self._make_room(layer, key, value)
            outputs, pieces = [], (x.split(sizes, dim=2) for x in (query, key, value))
            for (prompt, known, end, history), mask, q, *new in zip(parts, masks, *pieces, strict=True):
                for store, old, x in zip(self.shared[layer], history[layer], new, strict=True):
                    store[prompt, :, :known], store[prompt, :, known:end], store[prompt, :, end:] = (
                        old[:, :known],
                        x[0],
                        0,
                    )
                k, v = (store[prompt : prompt + 1, :, :end] for store in self.shared[layer])
                outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True))
            return torch.cat(outputs, dim=2)

        return attend

    def history(self, place: int) -> KeysAndValues:
        """A copy of all that a live row has seen."""
        owner = int(self.owners[place])
        return {
            layer: [
                torch.cat([shared[owner, :, : self.prompt_lengths[owner]], own[place, :, : self.length]], dim=1)
                for shared, own in zip(self.shared[layer], self.own[layer], strict=True)
            ]
            for layer in self.shared
        }

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """One new token for each live row. Queries that share a key head are stacked: [rows, heads, stack, size]."""
        rows, heads = key.shape[:2]
        if self.length == self.own[layer][0].shape[2]:
            self.own[layer] = [self._grown(store[:rows]) for store in self.own[layer]]
        own_keys, own_values = (store[:rows, :, : self.length + 1] for store in self.own[layer])
        own_keys[:, :, -1:], own_values[:, :, -1:] = key, value
        shared_keys, shared_values = self.shared[layer]

        query = query.reshape(rows, heads, -1, query.shape[-1]) * scale
        on_prompt = self._by_group(query, shared_keys.mT)
        if self._hidden is not None:
            on_prompt = on_prompt.masked_fill(self._hidden, -torch.inf)
        weights = torch.cat([on_prompt, query @ own_keys.mT], dim=-1).softmax(-1, dtype=torch.float32).to(value.dtype)
        on_prompt, on_own = weights.split([self.padding.shape[1], self.length + 1], dim=-1)
        output = (on_own @ own_values).add_(self._by_group(on_prompt, shared_values))
        return output.view(rows, -1, 1, value.shape[-1])

    def retire(self, finished: Rows) -> Rows:
        """Drop these places, by moving the last live rows into them. Returns each remaining place's former one."""
        places = np.arange(len(self.owners) - len(finished))
        holes = finished[finished < len(places)]
        places[holes] = movers = np.setdiff1d(np.arange(len(places), len(self.owners)), finished)
        for hole, mover in zip(holes.tolist(), movers.tolist(), strict=True):
            for store in (store for pair in self.own.values() for store in pair):
                store[hole, :, : self.length] = store[mover, :, : self.length]
        self.owners, self.seats = self.owners[places], self.seats[places]
        self._seat()
        return places

    def _make_room(self, layer: int, key: Tensor, value: Tensor) -> None:
        if layer not in self.shared:
            self.shared[layer] = [_room(x, *self.padding.shape) for x in (key, value)]
            self.own[layer] = [_room(x, len(self.owners), 0) for x in (key, value)]

    def _grown(self, store: Tensor) -> Tensor:
        """Room for the live rows only, and as they come to need it: most end long before the limit."""
        grown = _room(store, len(store), min(self.max_length, self.length + GROWTH_TOKENS))
        grown[:, :, : self.length] = store
        return grown

    def _seat(self) -> None:
        """What every layer needs, until a row retires. An empty seat computes row 0 again, and nobody reads it."""
        rows = torch.arange(len(self.owners), device=self.device)
        self._rows = rows.new_zeros(len(self.padding) * self.group_size)
        self._places = self.owners * self.group_size + self.seats
        self._rows[self._places] = rows
        self._in_order = len(rows) == len(self._rows) and torch.equal(self._rows, rows)
        self._hidden = self.padding[self.owners, None, None] if self.padding.any() else None

    def _by_group(self, x: Tensor, shared: Tensor) -> Tensor:
        """Each row's [heads, stack, n] times its prompt's [heads, n, m], reading each prompt's matrix once."""
        (prompts, heads), stack = shared.shape[:2], x.shape[2]
        seated = (x if self._in_order else x.index_select(0, self._rows)).view(
            prompts, self.group_size, heads, stack, -1
        )
        found = seated.transpose(1, 2).reshape(prompts, heads, self.group_size * stack, -1) @ shared
        found = found.view(prompts, heads, self.group_size, stack, -1).transpose(1, 2).flatten(0, 1)
        return found if self._in_order else found.index_select(0, self._places)


def _room(like: Tensor, rows: int, tokens: int) -> Tensor:
    return like.new_empty(rows, like.shape[1], tokens, like.shape[3])
