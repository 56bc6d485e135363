"""Has the C library keep freed memory for the next call, as torch does on a GPU.

Otherwise it depends on a process's past whether each call's temporaries are new pages, whose faults
can take several times as long as the work. A solution and its reference have different pasts.
"""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NEVER = -1
# As far as glibc raises it by itself. Holes between larger blocks would grow with every call.
_LARGEST_KEPT_BYTES = 32 << 20
_libc = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    if hasattr(_libc, "mallopt"):  # not every C library has it
        _libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)


def give_back_freed_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
