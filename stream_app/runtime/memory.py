"""Settings of the allocator and the collector, for a process that works through batches."""

import ctypes
import gc
import platform

# Batches make many short-lived objects and few cycles, so the default threshold wastes time.
GC_THRESHOLD = 200_000
# M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, by their numbers in malloc.h.
MALLOC_THRESHOLDS = {-1: 128 * 1024 * 1024, -3: 16 * 1024 * 1024}


def tune_for_batches() -> None:
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    # glibc would hand each batch's buffers back to the kernel, and fault them in again for the next.
    if platform.libc_ver()[0] == "glibc":
        for parameter, size_bytes in MALLOC_THRESHOLDS.items():
            ctypes.CDLL(None).mallopt(parameter, size_bytes)
