"""All that is tuned to a processor. The rest of rlkit uses it through these names alone."""

from rlkit.model.cpu.allocator import keep_freed_memory, release_freed_memory  # noqa: F401
from rlkit.model.cpu.lean import LeanDecoder  # noqa: F401
from rlkit.model.cpu.linear import accumulated, matrix_rate, product, use_fast_linears  # noqa: F401
