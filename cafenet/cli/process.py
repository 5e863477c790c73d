"""Process-wide settings that make training faster."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_NEVER = -1
_KEPT_BYTES = 1 << 30


def tune_process() -> None:
    """Let glibc keep freed memory. Else it maps each large activation anew, page fault by fault."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
        libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
