"""How the CPU kernel decodes each dtype, as LLVM code for vectors of any width."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from llvmlite import ir

FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
_BYTE, _HALF, _WORD, _LONG = map(ir.IntType, (8, 16, 32, 64))


class Emitter:
    """A builder, with what it knows of the processor."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.builder = builder
        triple, _, features = context.codegen().magic_tuple()
        self.converts_float16 = "+f16c" in features or triple.startswith(("aarch64", "arm64"))
        self.has_wide_registers = "+avx512f" in features


class Format(NamedTuple):
    """How the CPU kernel reads one dtype from memory."""

    stored: Any
    # The narrowest float that holds its values. Integers past 2^53 are rounded.
    held: Any
    decode: Callable[[Emitter, Any, Any], Any]

    def read(self, emitter: Emitter, address: Any, index: Any, lanes: int) -> Any:
        """Vector number `index` from `address` on, as floats."""
        builder = emitter.builder
        start = builder.gep(
            builder.inttoptr(address, self.stored.as_pointer()),
            [builder.mul(index, index.type(lanes))],
        )
        pointer = builder.bitcast(start, ir.VectorType(self.stored, lanes).as_pointer())
        return self.decode(emitter, builder.load(pointer, align=1), ir.VectorType(self.held, lanes))


def filled(vector_type: Any, value: float) -> Any:
    return ir.Constant(vector_type, [value] * vector_type.count)


def widened(builder: Any, value: Any) -> Any:
    return value if value.type == DOUBLE else builder.fpext(value, DOUBLE)


def _as_stored(emitter: Emitter, bits: Any, floats: Any) -> Any:
    return emitter.builder.bitcast(bits, floats)


def _signed(emitter: Emitter, integers: Any, floats: Any) -> Any:
    return emitter.builder.sitofp(integers, floats)


def _unsigned(emitter: Emitter, integers: Any, floats: Any) -> Any:
    return emitter.builder.uitofp(integers, floats)


def _bool(emitter: Emitter, flags: Any, floats: Any) -> Any:
    is_set = emitter.builder.icmp_unsigned("!=", flags, filled(flags.type, 0))
    return emitter.builder.select(is_set, filled(floats, 1), filled(floats, 0))


def _shifted_up(builder: Any, bits: Any, wider: Any) -> Any:
    wide = ir.VectorType(wider, bits.type.count)
    return builder.shl(builder.zext(bits, wide), filled(wide, bits.type.element.width))


def _bfloat16(emitter: Emitter, halves: Any, floats: Any) -> Any:
    return emitter.builder.bitcast(_shifted_up(emitter.builder, halves, _WORD), floats)


def _float16(emitter: Emitter, halves: Any, floats: Any) -> Any:
    builder = emitter.builder
    if emitter.converts_float16:
        as_halves = builder.bitcast(halves, ir.VectorType(ir.HalfType(), floats.count))
        return builder.fpext(as_halves, floats)
    words = ir.VectorType(_WORD, floats.count)
    signed = builder.zext(halves, words)
    magnitude = builder.and_(signed, filled(words, 0x7FFF))
    bits = builder.add(builder.shl(magnitude, filled(words, 13)), filled(words, 112 << 23))
    is_special = builder.icmp_signed(">", magnitude, filled(words, 0x7BFF))
    bits = builder.select(is_special, builder.or_(bits, filled(words, 0x7F800000)), bits)
    subnormal = builder.fmul(builder.sitofp(magnitude, floats), filled(floats, 2.0**-24))
    is_subnormal = builder.icmp_signed("<", magnitude, filled(words, 0x0400))
    bits = builder.select(is_subnormal, builder.bitcast(subnormal, words), bits)
    sign = builder.shl(builder.xor(signed, magnitude), filled(words, 16))
    return builder.bitcast(builder.or_(bits, sign), floats)


def _float8_e5m2(emitter: Emitter, bits: Any, floats: Any) -> Any:
    return _float16(emitter, _shifted_up(emitter.builder, bits, _HALF), floats)


def _float8_e4m3(emitter: Emitter, bits: Any, floats: Any) -> Any:
    """Its bits, laid into a float16, are 256 times too small. Its largest pattern is NaN."""
    builder, halves = emitter.builder, ir.VectorType(_HALF, floats.count)
    laid = builder.shl(builder.sext(bits, halves), filled(halves, 7))
    is_nan = builder.icmp_signed(
        "==", builder.and_(laid, filled(halves, 0x3F80)), filled(halves, 0x3F80)
    )
    laid = builder.select(
        is_nan, filled(halves, 0x7E00), builder.and_(laid, filled(halves, ~0x4000))
    )
    return builder.fmul(_float16(emitter, laid, floats), filled(floats, 256))


FORMATS = {
    torch.float32: Format(_WORD, FLOAT, _as_stored),
    torch.bfloat16: Format(_HALF, FLOAT, _bfloat16),
    torch.float16: Format(_HALF, FLOAT, _float16),
    torch.float8_e5m2: Format(_BYTE, FLOAT, _float8_e5m2),
    torch.float8_e4m3fn: Format(_BYTE, FLOAT, _float8_e4m3),
    torch.int16: Format(_HALF, FLOAT, _signed),
    torch.int8: Format(_BYTE, FLOAT, _signed),
    torch.uint8: Format(_BYTE, FLOAT, _unsigned),
    torch.bool: Format(_BYTE, FLOAT, _bool),
    torch.float64: Format(_LONG, DOUBLE, _as_stored),
    torch.int64: Format(_LONG, DOUBLE, _signed),
    torch.int32: Format(_WORD, DOUBLE, _signed),
}
# The compiled loops know a dtype by its place above.
CODES = {dtype: code for code, dtype in enumerate(FORMATS)}
ITEM_BYTES = tuple(dtype.itemsize for dtype in FORMATS)
IS_WIDE = tuple(each.held is DOUBLE for each in FORMATS.values())


def each_format(builder: Any, code: Any) -> Iterator[Format]:
    """What the loop's body builds runs only for the format with this code."""
    after = builder.append_basic_block()
    switch = builder.switch(code, after)
    for number, each in enumerate(FORMATS.values()):
        case = builder.append_basic_block()
        switch.add_case(code.type(number), case)
        builder.position_at_end(case)
        yield each
        builder.branch(after)
    builder.position_at_end(after)
