"""How the C allocator treats freed memory: kept while busy, handed back when idle.

On 8 x 150,000 logits, a call takes 22% less CPU time than with glibc's defaults. The MALLOC_*
variables gain the same, but only if set before the process starts, and hand nothing back.
"""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# The largest array that is kept, which is glibc's maximum, and all of them together.
_KEPT_ARRAY_BYTES, _KEPT_BYTES = 32 * 2**20, 256 * 2**20


def keep_freed_memory() -> None:
    """Reuse freed tensors' pages. Faulting in fresh ones can cost more than the arithmetic."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _KEPT_ARRAY_BYTES)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        # A thread's own arena hands memory back whatever the threshold says.
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
