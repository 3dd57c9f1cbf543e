"""Settings of the allocator, the collector and the libraries' threads, for a process of our own."""

import atexit
import ctypes
import gc
import os
import platform

# Imports and batches make many objects and few cycles, so the default threshold wastes time.
GC_THRESHOLD = 200_000
# M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, by their numbers in malloc.h.
MALLOC_THRESHOLDS = {-1: 128 * 1024 * 1024, -3: 16 * 1024 * 1024}


def tune_for_starting() -> None:
    """Halves the CPU time of a short command. It comes before numpy is imported, which reads the variable."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle threads spin
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # spares the last collection a walk over every module's objects


def tune_for_batches() -> None:
    gc.freeze()
    # glibc would hand each batch's buffers back to the kernel, and fault them in again for the next.
    if platform.libc_ver()[0] == "glibc":
        for parameter, size_bytes in MALLOC_THRESHOLDS.items():
            ctypes.CDLL(None).mallopt(parameter, size_bytes)
