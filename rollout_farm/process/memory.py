"""Has a process that passes large buffers through give them back to the system."""

import ctypes
import sys

import pyarrow as pa

_M_MMAP_THRESHOLD = -3
_LARGE_BYTES = 256 * 1024


def free_large_buffers_at_once() -> None:
    """Left alone, glibc and Arrow each keep the most that they ever held. This costs some CPU time in page faults."""
    pa.set_memory_pool(pa.system_memory_pool())
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
