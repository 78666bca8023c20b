"""The sampler's keys and values: a prompt's are kept once for its whole group, and each row has its own after that."""

from dataclasses import dataclass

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
    """Place i continues prompt `owners[i]`, for all the rows that have the same tokens so far. All advance together."""

    def __init__(self, prompt_lengths: Rows, rows: int, max_tokens: int, device: torch.device) -> None:
        self.device, self.max_length, self.prompt_lengths = device, max_tokens - 1, prompt_lengths
        self.owners, self.unfinished = np.arange(len(prompt_lengths)), rows
        self.padding = torch.as_tensor(np.arange(prompt_lengths.max()) >= prompt_lengths[:, None], device=device)
        self.length = 0  # of what the rows have added
        self.shared: dict[int, list[Tensor]] = {}  # by layer: keys and values, [prompts, heads, prompt tokens, size]
        self.own: dict[int, list[Tensor]] = {}  # by layer: keys and values, [places, heads, room, size]
        self._seating: _Seating | None = None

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
        """A copy of all that a place has seen."""
        owner = self.owners[place]
        return {
            layer: [
                torch.cat([shared[owner, :, : self.prompt_lengths[owner]], own[place, :, : self.length]], dim=1)
                for shared, own in zip(self.shared[layer], self.own[layer], strict=True)
            ]
            for layer in self.shared
        }

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """One new token for each place. Queries that share a key head are stacked: [places x heads, stack, size]."""
        places, heads, _, size = key.shape
        if self.length == self.own[layer][0].shape[2]:
            self.own[layer] = [self._grown(store) for store in self.own[layer]]
        own_keys, own_values = (self._extended(*pair) for pair in zip(self.own[layer], (key, value), strict=True))
        shared_keys, shared_values = (store.flatten(0, 1) for store in self.shared[layer])
        self._seating = seating = self._seating or _Seating.of(self.owners, heads, self.padding)

        query = (query * scale).reshape(places * heads, -1, size)
        on_prompt = seating.product(query, shared_keys.mT)
        if seating.hidden is not None:
            on_prompt.masked_fill_(seating.hidden, -torch.inf)
        weights = torch.cat([on_prompt, query.bmm(own_keys.mT)], dim=-1).softmax(-1, dtype=torch.float32)
        on_prompt, on_own = weights.to(value.dtype).split_with_sizes([on_prompt.shape[2], self.length + 1], dim=-1)
        return (
            seating.product(on_prompt, shared_values).baddbmm_(on_own, own_values).view(places, -1, 1, value.shape[3])
        )

    def regroup(self, sources: Rows, unfinished: int) -> Rows:
        """Make a place for each of these rising ones, of which some may be missing and some repeated, and return it.

        Whatever can stays where it is.
        """
        self.unfinished, places = unfinished, sources.copy()
        moves = (sources >= len(sources)) | np.append(False, sources[1:] == sources[:-1])
        places[moves] = np.setdiff1d(np.arange(len(sources)), sources[~moves])
        if moves.any() and self.length:
            holes, movers = (torch.as_tensor(x[moves], device=self.device) for x in (places, sources))
            for store in (store[:, :, : self.length] for pair in self.own.values() for store in pair):
                store.index_copy_(0, holes, store.index_select(0, movers))
        if moves.any() or len(sources) != len(self.owners):
            self.owners, self._seating = self.owners[sources[np.argsort(places)]], None
        return places

    def _make_room(self, layer: int, key: Tensor, value: Tensor) -> None:
        if layer not in self.shared:
            self.shared[layer] = [_room(x, *self.padding.shape) for x in (key, value)]
            self.own[layer] = [_room(x, self.unfinished, 0) for x in (key, value)]

    def _grown(self, store: Tensor) -> Tensor:
        """Room for the unfinished rows only, and as they come to need it: most end long before the limit."""
        grown = _room(store, self.unfinished, min(self.max_length, self.length + GROWTH_TOKENS))
        grown[: len(self.owners), :, : self.length] = store[: len(self.owners)]
        return grown

    def _extended(self, store: Tensor, new: Tensor) -> Tensor:
        """Write the new token's, and return all that is in use. A slice would cost four operations."""
        (places, heads, _, size), strides = new.shape, store.stride()
        store.as_strided(new.shape, strides, self.length * size).copy_(new)
        return store.as_strided((places * heads, self.length + 1, size), strides[1:])


@dataclass(frozen=True)
class _Seating:
    """The places' heads, by prompt, head and seat. An empty seat computes the first again, and nobody reads it."""

    seated: Tensor  # for each seat, its place and head
    seats: Tensor  # and the reverse
    hidden: Tensor | None  # the padding of each one's prompt

    @classmethod
    def of(cls, owners: Rows, heads: int, padding: Tensor) -> "_Seating":
        order, ranks = np.argsort(owners, kind="stable"), np.empty_like(owners)
        ranks[order] = np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
        seats = ((owners[:, None] * heads + np.arange(heads)) * (width := ranks.max() + 1) + ranks[:, None]).ravel()
        seated = np.zeros(len(padding) * heads * width, dtype=np.int64)
        seated[seats] = np.arange(len(seats))
        hidden = padding[owners.repeat(heads), None] if padding.any() else None
        return cls(
            torch.as_tensor(seated, device=padding.device), torch.as_tensor(seats, device=padding.device), hidden
        )

    def product(self, x: Tensor, shared: Tensor) -> Tensor:
        """Each one's [stack, n] times its prompt's [n, m], reading each prompt's matrix once."""
        found = x.index_select(0, self.seated).view(shared.shape[0], -1, x.shape[2]).bmm(shared)
        return found.view(-1, x.shape[1], shared.shape[2]).index_select(0, self.seats)


def _room(like: Tensor, rows: int, tokens: int) -> Tensor:
    return like.new_empty(rows, like.shape[1], tokens, like.shape[3])
