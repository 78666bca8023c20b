"""Images in a prefix tree: their nodes, their positions and their embeddings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.core.errors import RunError
from rlkit.core.images import Image, Images, keyed
from rlkit.core.trace import Tokens
from rlkit.model.device import upload
from rlkit.model.packing import Indices, PrefixTree, pack
from rlkit.model.vision.processing import Processor, in_tower

CACHE_BYTES = 256 << 20  # of a frozen tower's outputs


class Vision:
    def __init__(self, model: Any, processor: Processor, *, alone: bool) -> None:
        """Unless it is the only rank (`alone`), every pass calls the tower: all ranks must call the same modules."""
        self.model, self.processor, self.alone = model, processor, alone
        self.trained = any(p.requires_grad for name, p in model.named_parameters() if in_tower(name))
        self._cache: dict[str, Tensor] = {}  # by digest, the least recently used first

    def pack(self, sequences: Sequence[Tokens], images: Sequence[Images]) -> PrefixTree:
        """Contexts share an image's nodes only if it is the same one. A placeholder outside one is a plain token."""
        numbers = {digest: n for n, digest in enumerate(sorted({p.image.digest for own in images for p in own}))}
        tree = pack([keyed(tokens, own, numbers) for tokens, own in zip(sequences, images, strict=True)])
        positions = np.tile(tree.positions, (3, 1)) if self.processor.gridded else tree.positions
        by_first_node = {}
        for tokens, own, path in zip(sequences, images, tree.paths, strict=True):
            tree.tokens[path] = tokens
            if self.processor.gridded:
                positions[:, path] = self._positions(len(tokens), own)
            for span in own:
                nodes = path[span.start : span.stop]
                by_first_node[int(nodes[0])] = span.image, nodes[tree.tokens[nodes] == self.processor.placeholder]
        return replace(tree, positions=positions, images=[by_first_node[node] for node in sorted(by_first_node)])

    def shift(self, images: Images) -> int:
        """What to add to the index of a token after these, for its position."""
        grids = (self.processor.grid(span.image) for span in images if self.processor.gridded)
        return sum(max(grid) - grid[0] * grid[1] for grid in grids)

    def insert(self, embedded: Tensor, images: list[tuple[Image, Indices]]) -> tuple[Tensor, dict[str, Any]]:
        """The [1, nodes, width] embeddings with the images', and any further arguments for the decoder."""
        if not images and self.alone and not (self.trained and torch.is_grad_enabled()):
            return embedded, {}
        nodes = upload(np.concatenate([np.arange(0), *(own for _, own in images)]), embedded.device)
        # Without an image, the tower runs on a dummy and none of its rows is used, so its gradient is 0.
        features = self._features(images)[: len(nodes)].to(embedded.dtype)
        first, *deeper = features.split(embedded.shape[-1], dim=-1)
        embedded = embedded.index_copy(1, nodes, first[None])
        if not deeper:
            return embedded, {}
        mask = embedded.new_zeros(embedded.shape[:2], dtype=torch.bool).index_fill_(1, nodes, True)
        return embedded, {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper}

    def _positions(self, length: int, images: Images) -> Indices:
        positions = np.tile(np.arange(length), (3, 1))
        for span in images:
            offsets = np.indices((1, *self.processor.grid(span.image))).reshape(3, -1)
            if offsets.shape[1] != span.stop - span.start:
                raise _mismatch(span.stop - span.start, offsets.shape[1])
            positions[:, span.start : span.stop] = positions[0, span.start] + offsets
            positions[:, span.stop :] += self.shift((span,))
        return positions

    def _features(self, images: list[tuple[Image, Indices]]) -> Tensor:
        sizes = {image: len(nodes) for image, nodes in images}
        if not sizes:
            return self._encoded(sizes)
        if self.alone:  # one by one, so that a cached result has the same bits as a new one
            found = {image: self._cached(image, size) for image, size in sizes.items()}
        else:
            found = dict(zip(sizes, self._encoded(sizes).split(list(sizes.values())), strict=True))
        return torch.cat([found[image] for image, _ in images])

    def _cached(self, image: Image, size: int) -> Tensor:
        if self.trained:
            return self._encoded({image: size})
        if (found := self._cache.pop(image.digest, None)) is None:
            found = self._encoded({image: size})
            while self._cache and sum(each.nbytes for each in self._cache.values()) > CACHE_BYTES:
                del self._cache[next(iter(self._cache))]
        self._cache[image.digest] = found
        return found

    def _encoded(self, sizes: dict[Image, int]) -> Tensor:
        """[image tokens, width], with Qwen3-VL's inputs for deeper layers in further columns."""
        inputs = {name: x.to(self.model.device) for name, x in self.processor.pixels(list(sizes)).items()}
        output = self.model.base_model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        found = torch.cat([torch.cat([x.flatten(0, -2) for x in map(torch.atleast_2d, own)]) for own in levels], dim=-1)
        if sizes and len(found) != sum(sizes.values()):
            raise _mismatch(sum(sizes.values()), len(found))
        return found


def _mismatch(placeholders: int, made: int) -> RunError:
    return RunError(
        f"A prompt has {placeholders} placeholders for images, but a model makes {made} image tokens. Check "
        "model.processor_kwargs, and that every model has the policy's image processor."
    )
