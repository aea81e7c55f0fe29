"""The CPU kernel's innermost loop, as LLVM vector code for each dtype.

Left to itself, the compiler keeps one vector of each sum and waits on every addition. Stating the
width also keeps the order of the sums fixed, with no need for `fastmath`.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from layerwatch._kernels.cpu_formats import DOUBLE, Emitter, Format, each_format, filled, widened

LANES = 16
# A processor's own prefetcher stops at the end of each page.
_AHEAD_BYTES = 4096
_LINE_BYTES = 64
_INT = ir.IntType(32)
# The number of zeros; the sums of x - center, of its square and of |x|; the minimum and maximum.
_RESULT = types.UniTuple(types.float64, 6)


def _folded(builder: Any, vector: Any, combine: Callable[[Any, Any], Any], lanes: int) -> Any:
    """Combine the vector's halves until it has that many lanes."""
    while (half := vector.type.count // 2) >= lanes:
        positions = ir.VectorType(_INT, half)
        halves = (ir.Constant(positions, list(range(first, first + half))) for first in (0, half))
        vector = combine(*(builder.shuffle_vector(vector, vector, each) for each in halves))
    return vector


def _prefetch_ahead(builder: Any, address: Any, index: Any, vector_bytes: int) -> None:
    """A prefetch past the tensor's end cannot fault."""
    declared = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
    prefetch = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
    start = builder.add(address, builder.mul(index, index.type(vector_bytes)))
    for offset in range(_AHEAD_BYTES, _AHEAD_BYTES + vector_bytes, _LINE_BYTES):
        line = builder.inttoptr(builder.add(start, start.type(offset)), cgutils.voidptr_t)
        # To read, into every level of the data cache.
        builder.call(prefetch, [line, _INT(0), _INT(3), _INT(1)])


def _sums(emitter: Emitter, stored: Format, address: Any, vectors: Any, center: Any) -> list[Any]:
    builder = emitter.builder
    width = 64 if stored.held is DOUBLE else 32
    floats, words = ir.VectorType(stored.held, LANES), ir.VectorType(ir.IntType(width), LANES)
    # Each of the six sums takes one register.
    sum_lanes = (512 if emitter.has_wide_registers else 256) // width
    center = center if stored.held is DOUBLE else builder.fptrunc(center, stored.held)
    centers = builder.insert_element(filled(floats, 0), center, _INT(0))
    centers = builder.shuffle_vector(centers, centers, filled(ir.VectorType(_INT, LANES), 0))

    def lesser(first: Any, second: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", first, second), first, second)

    def greater(first: Any, second: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", first, second), first, second)

    def add(first: Any, second: Any) -> Any:
        return builder.fadd(first, second, flags=("contract",))

    combiners = (builder.add, add, add, add, lesser, greater)
    starts = (filled(words, 0), *(filled(floats, x) for x in (0, 0, 0, math.inf, -math.inf)))
    cells = [
        cgutils.alloca_once_value(builder, _folded(builder, start, combine, sum_lanes))
        for start, combine in zip(starts, combiners, strict=True)
    ]
    with cgutils.for_range(builder, vectors) as loop:
        _prefetch_ahead(builder, address, loop.index, LANES * stored.stored.width // 8)
        values = stored.read(emitter, address, loop.index, LANES)
        magnitudes = builder.and_(
            builder.bitcast(values, words), filled(words, 2 ** (width - 1) - 1)
        )
        centered = builder.fsub(values, centers)
        terms = (
            builder.zext(builder.icmp_signed("==", magnitudes, filled(words, 0)), words),
            centered,
            builder.fmul(centered, centered, flags=("contract",)),
            builder.bitcast(magnitudes, floats),
            values,
            values,
        )
        for cell, combine, term in zip(cells, combiners, terms, strict=True):
            folded = _folded(builder, term, combine, sum_lanes)
            builder.store(combine(builder.load(cell), folded), cell)
    zeros, *others = (
        builder.extract_element(_folded(builder, builder.load(cell), combine, 1), _INT(0))
        for cell, combine in zip(cells, combiners, strict=True)
    )
    return [builder.sitofp(zeros, DOUBLE), *(widened(builder, each) for each in others)]


@intrinsic
def vector_pass(typing_context: Any, address: Any, vectors: Any, center: Any, code: Any) -> Any:
    """`center` must be exact in the floats that hold this dtype."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emitter = Emitter(context, builder)
        cell = cgutils.alloca_once(builder, context.get_value_type(_RESULT), zfill=True)
        for each in each_format(builder, arguments[3]):
            sums = _sums(emitter, each, *arguments[:3])
            builder.store(context.make_tuple(builder, _RESULT, sums), cell)
        return builder.load(cell)

    return _RESULT(types.int64, types.int64, types.float64, types.int64), generate
