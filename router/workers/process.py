"""Settings of the whole process that a busy router needs."""

import ctypes
import gc
import platform
import resource
from contextlib import suppress

from ..config.settings import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_YOUNG_OBJECTS = 10_000
_ENOUGH_FILES = (2**20, 10_240)  # the second is all that macOS gives


def tune_process() -> None:
    _raise_open_file_limit()
    if platform.libc_ver()[0] == "glibc":
        # By default malloc maps fresh pages for each large body, and faulting them in costs more
        # than parsing it. These settings keep freed memory for the next body.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 16 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 256 * MIB)
        mallopt(_M_ARENA_MAX, 1)
    # By default the few hundred objects of the requests in hand are walked again and again.
    gc.set_threshold(_YOUNG_OBJECTS)
    gc.freeze()  # so that no collection pauses to walk the imported modules


def release_free_memory() -> None:
    """Gives the system the pages that malloc keeps for the next bodies."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _raise_open_file_limit() -> None:
    current, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _ENOUGH_FILES:
        with suppress(ValueError, OSError):
            allowed = wanted if most == resource.RLIM_INFINITY else min(wanted, most)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(current, allowed), most))
            return
