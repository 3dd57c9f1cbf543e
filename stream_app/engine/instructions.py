"""What numba has no words for: pointers, vectors, prefetching and xxHash. For compiled loops only."""

import ctypes
from typing import Any

from llvmlite import binding
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from xxhash import _xxhash  # type: ignore[attr-defined]

VECTOR_BYTES = 32
# LLVM's arguments for a read, to be kept in every level of the cache, of data.
_PREFETCH_HINTS = (0, 3, 1)
# Python's xxhash exports its C library. Cached loops find these by name, wherever it was loaded.
_XXH3_64, _XXH3_128 = "XXH3_64bits_withSeed", "XXH3_128bits"
for _name in (_XXH3_64, _XXH3_128):
    binding.add_symbol(_name, ctypes.cast(ctypes.CDLL(_xxhash.__file__)[_name], ctypes.c_void_p).value)


def _prefetch(_typing: Any, array: Any, index: Any) -> Any:
    """Starts to bring `array[index]` into the cache. It reads nothing, so any index is safe."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        arguments = [_address(context, builder, array, *values), *map(cgutils.int32_t, _PREFETCH_HINTS)]
        _call(builder, "llvm.prefetch.p0", cgutils.ir.VoidType(), arguments)

    return types.void(array, types.int64), emit


def _copy_memory(_typing: Any, out: Any, at: Any, text: Any, start: Any, count: Any) -> Any:
    """C's memcpy between two contiguous arrays of bytes, with no check of bounds."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        target = _address(context, builder, out, *values[:2])
        source = _address(context, builder, text, *values[2:4])
        cgutils.raw_memcpy(builder, target, source, values[4], 1)

    if not out.is_c_contig or not text.is_c_contig:
        return None
    return types.void(out, types.int64, text, types.int64, types.int64), emit


def _pointer_to(_typing: Any, array: Any) -> Any:
    """To contiguous bytes, which the caller has to keep alive."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(types.uint8)(array), emit


def _are_equal(_typing: Any, one: Any, at: Any, other: Any, start: Any, count: Any) -> Any:
    """C's memcmp, from two pointers."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        arguments = [builder.gep(values[0], [values[1]]), builder.gep(values[2], [values[3]]), values[4]]
        return cgutils.is_null(builder, _call(builder, "memcmp", cgutils.int32_t, arguments))

    return types.boolean(one, types.int64, other, types.int64, types.int64), emit


def _first_special(_typing: Any, text: Any, at: Any) -> Any:
    """How many of the next VECTOR_BYTES come before a quote, a backslash or a control character."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        vector = cgutils.ir.VectorType(cgutils.int8_t, VECTOR_BYTES)
        loaded = builder.load(
            builder.bitcast(builder.gep(values[0], values[1:]), vector.as_pointer()), align=1
        )
        quotes, backslashes, controls = (
            builder.icmp_unsigned(test, loaded, vector([ord(byte)] * VECTOR_BYTES))
            for test, byte in [("==", '"'), ("==", "\\"), ("<", " ")]
        )
        bits = builder.bitcast(builder.or_(builder.or_(quotes, backslashes), controls), cgutils.int32_t)
        return builder.zext(builder.cttz(bits, cgutils.false_bit), cgutils.ir.IntType(64))

    return types.int64(text, types.int64), emit


def _xxh3_64(_typing: Any, text: Any, start: Any, count: Any, seed: Any) -> Any:
    """Of a contiguous array of bytes, with no check of bounds."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        arguments = [_address(context, builder, text, *values[:2]), *values[2:]]
        return _call(builder, _XXH3_64, cgutils.ir.IntType(64), arguments)

    return types.uint64(text, types.int64, types.int64, types.uint64), emit


def _xxh3_128(_typing: Any, text: Any, start: Any, count: Any) -> Any:
    """Likewise. The low half and the high one come back in two registers, on x86-64 as on ARM64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [_address(context, builder, text, *values[:2]), values[2]]
        both = _call(
            builder, _XXH3_128, cgutils.ir.LiteralStructType([cgutils.ir.IntType(64)] * 2), arguments
        )
        halves = [builder.extract_value(both, half) for half in (0, 1)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(types.uint64, 2)(text, types.int64, types.int64), emit


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    signature = cgutils.ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), cgutils.voidptr_t)


prefetch = intrinsic(_prefetch)
copy_memory = intrinsic(_copy_memory)
pointer_to = intrinsic(_pointer_to)
are_equal = intrinsic(_are_equal)
first_special = intrinsic(_first_special)
xxh3_64 = intrinsic(_xxh3_64)
xxh3_128 = intrinsic(_xxh3_128)
