"""The sampler's KV cache. A prompt's keys and values are kept once for its whole group, and each reply has its own."""

from bisect import bisect_left, insort
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlkit.core.trace import Tokens
from rlkit.model.device import upload
from rlkit.model.gpu.kernels import SlotAttention, SlotKernel
from rlkit.model.packing import common_length

T = TypeVar("T")
KeysAndValues = dict[int, list[Tensor]]  # by layer, each [heads, tokens, size]


class KvStore:
    """For each layer, keys and values as [slots, heads, room, size]. The slots in use are the first ones."""

    def __init__(self) -> None:
        self.slots = self.room = 0
        self.layers: dict[int, list[Tensor]] = {}

    def layer(self, number: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Allocated on first use, with the heads and head sizes of `key` and `value`."""
        if number not in self.layers:
            self.layers[number] = [self._blank(x) for x in (key, value)]
        return self.layers[number]

    def resize(self, slots: int, room: int) -> None:
        """One tensor at a time, so that the old and the new store are never both whole in memory."""
        kept = slice(min(slots, self.slots)), slice(None), slice(min(room, self.room))
        self.slots, self.room = slots, room
        for pair in self.layers.values():
            for index, old in enumerate(pair):
                pair[index] = self._blank(old)
                pair[index][kept] = old[kept]

    def view(self, slot: int, tokens: int) -> KeysAndValues:
        return {number: [x[slot, :, :tokens] for x in pair] for number, pair in self.layers.items()}

    def compact(self, entries: list[tuple[int, int, T]]) -> list[T]:
        """Give each entry one of the first slots, copying as few as possible, and return the items in slot order.

        An entry is (its present slot, which others may share; the number of its tokens there; an item).
        """
        placed: dict[int, T] = {}
        movers = []
        for slot, tokens, item in entries:
            if slot < len(entries) and slot not in placed:
                placed[slot] = item
            else:
                movers.append((slot, tokens, item))
        if movers:
            holes = [slot for slot in range(len(entries)) if slot not in placed]
            sources, lengths, items = zip(*movers, strict=True)
            placed.update(zip(holes, items, strict=True))
            self._copy(list(sources), holes, max(lengths))
        return [placed[slot] for slot in range(len(entries))]

    def _copy(self, sources: list[int], targets: list[int], tokens: int) -> None:
        if parts := [x[:, :, :tokens] for pair in self.layers.values() for x in pair if tokens]:
            read, written = upload([sources, targets], parts[0].device)
            for part in parts:
                part.index_copy_(0, written, part.index_select(0, read))

    def _blank(self, like: Tensor) -> Tensor:
        return like.new_zeros(self.slots, like.shape[1], self.room, like.shape[3])


class PrefixCache:
    """The keys and values of episodes between two turns. A session sees only its own. The oldest go first."""

    def __init__(self) -> None:
        self.version = 0  # of the weights: keys and values that were computed under another must not spread
        self._kept: dict[tuple[int, bytes], KeysAndValues] = {}  # by session and tokens, oldest first
        self._sorted: dict[int, list[bytes]] = {}  # by session

    def clear(self) -> None:
        self.version, self._kept, self._sorted = self.version + 1, {}, {}

    def release(self, session: int) -> None:
        for key in self._sorted.pop(session, []):
            del self._kept[session, key]

    def longest(self, session: int, prompt: Tokens) -> tuple[int, KeysAndValues]:
        """The length of the prompt's longest cached prefix, and keys and values that begin with that prefix."""
        best = (0, b"")
        for key in self._near(session, prompt.tobytes()):
            best = max(best, (common_length(np.frombuffer(key, prompt.dtype), prompt), key))
        return best[0], self._kept.get((session, best[1]), {})

    def keep(self, session: int, tokens: Tokens, found: KeysAndValues, capacity: int) -> None:
        """The new entry replaces any entry that is a prefix of it."""
        key = tokens.tobytes()
        for near in self._near(session, key):
            if key.startswith(near):
                self._drop(session, near)
        self._kept[session, key] = found
        insort(self._sorted.setdefault(session, []), key)
        while len(self._kept) > capacity:
            self._drop(*next(iter(self._kept)))

    def _near(self, session: int, key: bytes) -> list[bytes]:
        keys = self._sorted.get(session, [])
        place = bisect_left(keys, key)
        return keys[max(place - 1, 0) : place + 1]

    def _drop(self, session: int, key: bytes) -> None:
        keys = self._sorted[session]
        del self._kept[session, key], keys[bisect_left(keys, key)]


class StepInputs(NamedTuple):
    """All that differs between two decoding steps of one shape. Row i has slot i of the replies' store.

    The rows of a prompt sit side by side, so that its keys are read once for all. Results for padding are ignored.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    lengths: Tensor  # [rows], of what is in each one's slot before this step
    owners: Tensor  # [rows], the slot of each one's prompt
    places: Tensor  # [rows], among those of its prompt
    group_rows: Tensor  # [prompts, places], the row at each place, padded with 0
    prompt_lengths: Tensor  # [prompts]


class GroupIndex(NamedTuple):
    """A step's indices and kernels, where each key head of a slot counts as a slot."""

    written: Tensor
    group_rows: Tensor
    places: Tensor
    on_prompt: SlotAttention
    on_reply: SlotAttention


class StepAttention:
    """One new token for each row. It attends to its prompt and its reply separately, and merges by log-sum-exp."""

    def __init__(
        self, prompts: KvStore, replies: KvStore, inputs: StepInputs, extents: tuple[int, int], kernel: SlotKernel
    ) -> None:
        """`extents` are how much of the two stores' room is read."""
        self.prompts, self.replies, self.inputs, self.extents, self.kernel = prompts, replies, inputs, extents, kernel
        self._by_head: dict[int, GroupIndex] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        (rows, heads, _, size), prompts = key.shape, len(self.inputs.prompt_lengths)
        if heads not in self._by_head:
            self._by_head[heads] = self._index(heads)
        index, own = self._by_head[heads], self.replies.layer(layer, key, value)
        for store, new in zip(own, (key, value), strict=True):
            store.view(-1, new.shape[3]).index_copy_(0, index.written, new.reshape(rows * heads, -1))

        query = query.reshape(rows * heads, -1, size)  # those that share a key head are stacked
        stack, shared = query.shape[1], self.prompts.layers[layer]
        group_rows = query.index_select(0, index.group_rows).view(prompts * heads, -1, size)
        on_prompt, prompt_lse = (
            x.reshape(-1, stack, x.shape[2]).index_select(0, index.places)
            for x in index.on_prompt(group_rows, *_first(shared, prompts, self.extents[0]), scale)
        )
        on_reply, reply_lse = index.on_reply(query, *_first(own, rows, self.extents[1]), scale)
        merged = on_reply.float().lerp(on_prompt.float(), prompt_lse.sub_(reply_lse).sigmoid_())
        return merged.to(value.dtype).view(rows, -1, 1, value.shape[3])

    def _index(self, heads: int) -> GroupIndex:
        inputs = self.inputs
        head = torch.arange(heads, device=inputs.tokens.device)
        lengths = inputs.lengths.repeat_interleave(heads)
        return GroupIndex(
            written=torch.arange(len(lengths), device=head.device) * self.replies.room + lengths,
            group_rows=(inputs.group_rows[:, None] * heads + head[:, None]).flatten(),
            places=(
                (inputs.owners[:, None] * heads + head) * inputs.group_rows.shape[1] + inputs.places[:, None]
            ).flatten(),
            on_prompt=self.kernel(inputs.prompt_lengths.repeat_interleave(heads), self.extents[0]),
            on_reply=self.kernel(lengths + 1, self.extents[1]),
        )


def _first(pair: list[Tensor], slots: int, tokens: int) -> tuple[Tensor, Tensor]:
    """x[:slots, :, :tokens].flatten(0, 1) of both, each in one operation."""
    key, value = (x.as_strided((slots * x.shape[1], tokens, x.shape[3]), x.stride()[1:]) for x in pair)
    return key, value
