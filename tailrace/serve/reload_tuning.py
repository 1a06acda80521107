"""Settings of Python and glibc under which a reload neither stalls requests nor leaves memory behind."""

from __future__ import annotations

import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# A request takes Python's lock a dozen times. While a version loads, each time costs it this long.
SWITCH_SECONDS = 5e-5
# glibc gives a block of at least so many bytes pages of its own. Weights should have those, since in the
# heap they leave holes that last. A request's arrays should not, since new pages are slow.
MAPPED_WHILE_LOADING, MAPPED_OTHERWISE = 1 << 20, 32 << 20
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def loading() -> Iterator[None]:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    if _glibc:
        _glibc.mallopt(M_MMAP_THRESHOLD, MAPPED_WHILE_LOADING)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
        if _glibc:
            _glibc.mallopt(M_MMAP_THRESHOLD, MAPPED_OTHERWISE)
            _glibc.mallopt(M_TRIM_THRESHOLD, 2 * MAPPED_OTHERWISE)  # as glibc would have set it


def free_memory() -> None:
    """Gives the system back what a version held."""
    gc.collect()
    if _glibc:
        _glibc.malloc_trim(0)
