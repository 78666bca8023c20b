"""All that is tuned to a processor. The rest of rlkit uses it through these names alone."""

from rlkit.model.cpu.allocator import keep_freed_memory, release_freed_memory
from rlkit.model.cpu.lean import LeanDecoder
from rlkit.model.cpu.linear import accumulated, matrix_rate, product, use_fast_linears

__all__ = [
    "LeanDecoder",
    "accumulated",
    "keep_freed_memory",
    "matrix_rate",
    "product",
    "release_freed_memory",
    "use_fast_linears",
]
