"""Keeps a loop's temporary tensors from being paged in afresh at every step."""

import functools

# Just under the most that glibc adapts to.
_LARGE_BLOCK = 31 << 20


@functools.cache
def keep_freed_memory() -> None:
    """Free one large block, as any program with large tensors soon does.

    glibc hands freed memory back to the system once it holds twice the largest block that was ever freed. So
    a loop whose temporaries are the largest so far may lose them at each step, and a page fault for each
    4 KiB can cost as much as the matmul that fills it. These zeros are never touched, so they cost nothing.
    """
    bytes(_LARGE_BLOCK)
