"""The CPU kernel's innermost loop, as LLVM vector code.

Left to itself, the compiler keeps one vector of each sum and waits on every addition. Stating the
width also keeps the order of the sums fixed, with no need for `fastmath`.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
# Six sums of the full width would not fit the registers of AVX2.
_SUM_LANES = 8

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)
# The number of zeros; the sums of x - center, of its square and of |x|; the minimum and maximum.
_RESULT = types.Tuple((types.int32, *[types.float32] * 5))


def _words(value: int) -> Any:
    return ir.Constant(_WORDS, [value] * LANES)


def _floats(value: float) -> Any:
    return ir.Constant(_FLOATS, [value] * LANES)


def _bfloat16_bits(builder: Any, halves: Any) -> Any:
    return builder.shl(builder.zext(halves, _WORDS), _words(16))


def _float16_bits(builder: Any, halves: Any) -> Any:
    """By hand, since not every processor has the conversion."""
    words = builder.zext(halves, _WORDS)
    magnitude = builder.and_(words, _words(0x7FFF))
    bits = builder.add(builder.shl(magnitude, _words(13)), _words(112 << 23))
    is_special = builder.icmp_signed(">", magnitude, _words(0x7BFF))
    bits = builder.select(is_special, builder.or_(bits, _words(0x7F800000)), bits)
    subnormal = builder.fmul(builder.sitofp(magnitude, _FLOATS), _floats(2.0**-24))
    is_subnormal = builder.icmp_signed("<", magnitude, _words(0x0400))
    bits = builder.select(is_subnormal, builder.bitcast(subnormal, _WORDS), bits)
    return builder.or_(bits, builder.shl(builder.xor(words, magnitude), _words(16)))


def _folded(builder: Any, vector: Any, combine: Callable[[Any, Any], Any], lanes: int) -> Any:
    """Combine the vector's halves until it has that many lanes."""
    while (half := vector.type.count // 2) >= lanes:
        positions = ir.VectorType(ir.IntType(32), half)
        halves = (ir.Constant(positions, list(range(first, first + half))) for first in (0, half))
        vector = combine(*(builder.shuffle_vector(vector, vector, each) for each in halves))
    return vector


def _pass_over(stored: Any, to_bits: Callable[[Any, Any], Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, vectors, center = arguments
        pointer = builder.inttoptr(address, stored.as_pointer())
        first_lane = ir.IntType(32)(0)
        centers = builder.insert_element(_floats(0), center, first_lane)
        centers = builder.shuffle_vector(centers, centers, _words(0))

        def lesser(first: Any, second: Any) -> Any:
            return builder.select(builder.fcmp_ordered("<", first, second), first, second)

        def greater(first: Any, second: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", first, second), first, second)

        def add(first: Any, second: Any) -> Any:
            return builder.fadd(first, second, flags=("contract",))

        combiners = (builder.add, add, add, add, lesser, greater)
        starts = (_words(0), *map(_floats, (0, 0, 0, float("inf"), float("-inf"))))
        cells = [
            cgutils.alloca_once_value(builder, _folded(builder, start, combine, _SUM_LANES))
            for start, combine in zip(starts, combiners, strict=True)
        ]
        with cgutils.for_range(builder, vectors) as loop:
            bits = to_bits(builder, builder.load(builder.gep(pointer, [loop.index]), align=1))
            values = builder.bitcast(bits, _FLOATS)
            magnitudes = builder.and_(bits, _words(0x7FFFFFFF))
            centered = builder.fsub(values, centers)
            terms = (
                builder.zext(builder.icmp_signed("==", magnitudes, _words(0)), _WORDS),
                centered,
                builder.fmul(centered, centered, flags=("contract",)),
                builder.bitcast(magnitudes, _FLOATS),
                values,
                values,
            )
            for cell, combine, term in zip(cells, combiners, terms, strict=True):
                folded = _folded(builder, term, combine, _SUM_LANES)
                builder.store(combine(builder.load(cell), folded), cell)
        results = [
            builder.extract_element(_folded(builder, builder.load(cell), combine, 1), first_lane)
            for cell, combine in zip(cells, combiners, strict=True)
        ]
        return context.make_tuple(builder, _RESULT, results)

    @intrinsic
    def vector_pass(typing_context: Any, address: Any, vectors: Any, center: Any) -> Any:
        return _RESULT(types.int64, types.int64, types.float32), generate

    return vector_pass


float32_pass = _pass_over(_WORDS, lambda builder, words: words)
bfloat16_pass = _pass_over(_HALVES, _bfloat16_bits)
float16_pass = _pass_over(_HALVES, _float16_bits)
