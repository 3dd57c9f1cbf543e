"""Two of the processor's abilities that numba has no words for. Only compiled loops can call them."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# LLVM's arguments for a read, to be kept in every level of the cache, of data.
_PREFETCH_HINTS = (0, 3, 1)


def _prefetch(_typing: Any, array: Any, index: Any) -> Any:
    """Starts to bring `array[index]` into the cache. It reads nothing, so any index is safe."""

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        arguments = [_address(context, builder, array, *values), *map(cgutils.int32_t, _PREFETCH_HINTS)]
        signature = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [each.type for each in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0"), arguments)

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


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), cgutils.voidptr_t)


prefetch = intrinsic(_prefetch)
copy_memory = intrinsic(_copy_memory)
