"""Telling a lack of memory from other failures."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rlkit.core.errors import OutOfMemory

# From the CPU's allocator, CUDA's and MPS's, cuBLAS, C++ and oneDNN, which has no descriptor for what it cannot do.
_SIGNS = re.compile(
    "can't allocate memory|out of memory|_ALLOC_FAILED|bad_alloc|could not create a (memory|primitive)(?! descriptor)"
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # PyTorch's, without its import
        return True
    return isinstance(error, RuntimeError) and bool(_SIGNS.search(str(error)))


def first_sentences(error: BaseException) -> str:
    return ". ".join(f"{type(error).__name__}: {error}".splitlines()[0].split(". ")[:2])


@contextmanager
def oom_guard(sequences: int, size: Callable[[], int] | None = None) -> Iterator[None]:
    """Turn a lack of memory into an `OutOfMemory` that says how large the chunk was."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        error.__traceback__ = None  # its frames hold the tensors
        raise OutOfMemory(first_sentences(error), sequences, size() if size else sequences) from None
