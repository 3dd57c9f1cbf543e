"""Per-row loops are plain Python that numba compiles once and caches on disk."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable
from xxhash import xxh3_64_hexdigest

F = TypeVar("F", bound=Callable[..., Any])
SHARED_FOLDERS = "engine", "model", "runtime/kafka/wire"


def compiled(function: F) -> F:
    """With bounds checks: these loops index by numbers that were read from the log."""
    return _compile(function, boundscheck=True)


def compiled_unchecked(function: F) -> F:
    """For loops that copy bytes into a buffer which their caller sized."""
    return _compile(function, error_model="numpy")


def inlined(function: F) -> F:
    """For a step of a loop that takes arrays, which a call would pass field by field on every row."""
    return _compile(function, boundscheck=True, forceinline=True)


def inlined_unchecked(function: F) -> F:
    return _compile(function, error_model="numpy", forceinline=True)


def allow_in_compiled(*functions: Callable[..., Any]) -> None:
    """They stay plain Python for other callers."""
    for function in functions:
        register_jitable(forceinline=True)(function)


@cache
def _fingerprint() -> str:
    """Of all the code that a loop may call or take constants from."""
    package = Path(__file__).parents[1]
    sources = (path for folder in SHARED_FOLDERS for path in sorted((package / folder).rglob("*.py")))
    return xxh3_64_hexdigest(b"".join(map(Path.read_bytes, sources)))


def _compile(function: F, **options: Any) -> F:
    # numba's cache notices a change only in a loop's own file, and names its files by this.
    function.__qualname__ += f"_{_fingerprint()}"
    options |= {"nogil": True, "no_cfunc_wrapper": True}  # no loop is passed as a value, or called from C
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # no folder can be written, so every start compiles
        return cast(F, numba.njit(**options)(function))
