"""The GPU kernel's Triton programs.

Each program reduces one chunk of a tensor to a partial row, and `merge_partials` later joins a
tensor's partial rows. As on the CPU, a chunk gets one float32 pass, and float64 passes only where
that one would be inaccurate. Tensors come as addresses and sizes that Triton may not specialise
on, so that the dtype alone decides what is compiled.
"""

import triton
import triton.language as tl

# A quick tile is this many 16-byte vectors, each of which one thread reads at once.
TILE_VECTORS = tl.constexpr(512)
_NARROW_TILE = tl.constexpr(512)
_FIELDS = tl.constexpr(9)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _widened(values: tl.tensor) -> tl.tensor:
    """Narrow floats as float32."""
    if values.dtype.is_bf16():
        # The hardware's conversion is this shift. The interpreter's loses subnormal values.
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True)
    elif values.dtype.is_fp8() or values.dtype.is_fp16():
        values = values.to(tl.float32)
    return values


@triton.jit
def _load(
    address: tl.tensor, offsets: tl.tensor, mask: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    return _widened(tl.load(address.to(tl.pointer_type(dtype)) + offsets, mask=mask))


@triton.jit
def _quick_pass(
    address: tl.tensor, count: tl.tensor, center: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, ...]:
    size: tl.constexpr = dtype.primitive_bitwidth // 8
    width: tl.constexpr = 16 // size
    tile: tl.constexpr = TILE_VECTORS * width
    head = tl.minimum((-address & 15) // size, count).to(tl.int32)
    body = (count - head) // tile * tile

    total = tl.zeros([TILE_VECTORS], tl.float32)
    squares = tl.zeros([TILE_VECTORS], tl.float32)
    magnitudes = tl.zeros([TILE_VECTORS], tl.float32)
    zeros = tl.zeros([TILE_VECTORS], tl.float32)
    low = tl.full([TILE_VECTORS], _INFINITY, tl.float32)
    high = tl.full([TILE_VECTORS], -_INFINITY, tl.float32)
    aligned = tl.multiple_of((address + head * size).to(tl.pointer_type(dtype)), 16)
    offsets = tl.arange(0, TILE_VECTORS)[:, None] * width + tl.arange(0, width)[None, :]
    for index in range(body // tile):
        values = _widened(tl.load(aligned + index * tile + offsets)).to(tl.float32)
        centered = values - center
        total += tl.sum(centered, 1)
        squares += tl.sum(centered * centered, 1)
        magnitudes += tl.sum(tl.abs(values), 1)
        zeros += tl.sum(tl.where(values == 0, 1.0, 0.0), 1)
        low = tl.minimum(low, tl.min(values, 1))
        high = tl.maximum(high, tl.max(values, 1))

    # What lies before and after the whole, aligned tiles.
    for start in range(0, count - body, TILE_VECTORS):
        edge = start + tl.arange(0, TILE_VECTORS)
        inside = edge < count - body
        value = _load(address, tl.where(edge < head, edge, edge + body), inside, dtype)
        value = value.to(tl.float32)
        offset = tl.where(inside, value - center, 0.0)
        total += offset
        squares += offset * offset
        magnitudes += tl.where(inside, tl.abs(value), 0.0)
        zeros += tl.where(inside & (value == 0), 1.0, 0.0)
        low = tl.where(inside, tl.minimum(low, value), low)
        high = tl.where(inside, tl.maximum(high, value), high)
    return (
        tl.sum(zeros),
        tl.sum(total),
        tl.sum(squares),
        tl.sum(magnitudes),
        tl.min(low),
        tl.max(high),
    )


@triton.jit
def _power_of_two_near(magnitude: tl.tensor) -> tuple[tl.tensor, ...]:
    """A unit that makes squares safe, and its exact reciprocal."""
    exponent = tl.minimum(tl.maximum(magnitude.to(tl.int64, bitcast=True) >> 52, 23), 2023)
    unit = (exponent << 52).to(tl.float64, bitcast=True)
    return unit, ((2046 - exponent) << 52).to(tl.float64, bitcast=True)


@triton.jit
def _store_row(
    row: tl.tensor,
    numel: tl.tensor,
    zeros: tl.tensor,
    nans: tl.tensor,
    infs: tl.tensor,
    mean: tl.tensor,
    spread: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    abs_mean: tl.tensor,
) -> None:
    any_finite = nans + infs < numel
    tl.store(row, numel.to(tl.float64))
    tl.store(row + 1, zeros.to(tl.float64))
    tl.store(row + 2, nans.to(tl.float64))
    tl.store(row + 3, infs.to(tl.float64))
    tl.store(row + 4, tl.where(any_finite, mean.to(tl.float64), 0.0))
    tl.store(row + 5, tl.where(any_finite, spread.to(tl.float64), 0.0))
    tl.store(row + 6, tl.where(any_finite, low.to(tl.float64), 0.0))
    tl.store(row + 7, tl.where(any_finite, high.to(tl.float64), 0.0))
    tl.store(row + 8, tl.where(any_finite, abs_mean.to(tl.float64), 0.0))


@triton.jit
def _finite_tile(
    address: tl.tensor, start: tl.tensor, count: tl.tensor, dtype: tl.constexpr
) -> tuple[tl.tensor, ...]:
    offsets = start + tl.arange(0, _NARROW_TILE)
    inside = offsets < count
    values = tl.where(inside, _load(address, offsets, inside, dtype).to(tl.float64), _INFINITY)
    return values, tl.abs(values) < _INFINITY


@triton.jit
def _careful_chunk(
    address: tl.tensor, count: tl.tensor, row: tl.tensor, dtype: tl.constexpr
) -> None:
    zero_lanes = tl.zeros([_NARROW_TILE], tl.int32)
    nan_lanes = tl.zeros([_NARROW_TILE], tl.int32)
    finite_lanes = tl.zeros([_NARROW_TILE], tl.int32)
    low_lanes = tl.full([_NARROW_TILE], _INFINITY, tl.float64)
    high_lanes = tl.full([_NARROW_TILE], -_INFINITY, tl.float64)
    for start in range(0, count, _NARROW_TILE):
        values, usable = _finite_tile(address, start, count, dtype)
        zero_lanes += (values == 0).to(tl.int32)
        nan_lanes += (values != values).to(tl.int32)
        finite_lanes += usable.to(tl.int32)
        low_lanes = tl.where(usable & (values < low_lanes), values, low_lanes)
        high_lanes = tl.where(usable & (values > high_lanes), values, high_lanes)
    zeros, nans, finite = tl.sum(zero_lanes), tl.sum(nan_lanes), tl.sum(finite_lanes)
    low, high = tl.min(low_lanes), tl.max(high_lanes)
    unit, scale = _power_of_two_near(tl.maximum(tl.abs(low), tl.abs(high)))
    pivot, divisor = low * scale, tl.maximum(finite, 1).to(tl.float64)
    remaining = tl.where(finite > 0, count, 0)

    total = tl.zeros([_NARROW_TILE], tl.float64)
    magnitudes = tl.zeros([_NARROW_TILE], tl.float64)
    for start in range(0, remaining, _NARROW_TILE):
        values, usable = _finite_tile(address, start, count, dtype)
        total += tl.where(usable, values * scale - pivot, 0.0)
        magnitudes += tl.where(usable, tl.abs(values * scale), 0.0)
    shift, abs_mean = tl.sum(total) / divisor, tl.sum(magnitudes) / divisor * unit

    squares = tl.zeros([_NARROW_TILE], tl.float64)
    for start in range(0, remaining, _NARROW_TILE):
        values, usable = _finite_tile(address, start, count, dtype)
        centered = tl.where(usable, values * scale - pivot - shift, 0.0)
        squares += centered * centered
    mean, spread = (pivot + shift) * unit, tl.sqrt(tl.sum(squares) / divisor) * unit
    _store_row(row, count, zeros, nans, count - finite - nans, mean, spread, low, high, abs_mean)


@triton.jit
def _quick_chunk(
    address: tl.tensor, count: tl.tensor, row: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Whether float32 sufficed. The thresholds are those of cpu_loops.py."""
    center = tl.zeros([], tl.float32)
    size = count.to(tl.float32)
    attempts = tl.full([], 2, tl.int32)
    done = tl.zeros([], tl.int1)
    while attempts > 0:
        zeros, total, squares, magnitudes, low, high = _quick_pass(address, count, center, dtype)
        shift = total / size
        deviation = squares - total * shift
        largest = tl.maximum(high, -low)
        constant = (magnitudes < _INFINITY) & (low == high)
        in_range = (magnitudes < _INFINITY) & (largest > 1e-11) & (largest < 1e15)
        done = constant | (in_range & (deviation * 16 > squares))
        if done:
            none = tl.zeros([], tl.int32)
            mean = tl.where(constant, low, center.to(tl.float64) + shift.to(tl.float64))
            spread = tl.where(constant, 0.0, tl.sqrt(deviation.to(tl.float64) / count))
            abs_mean = tl.where(constant, tl.abs(low), magnitudes / size)
            _store_row(row, count, zeros, none, none, mean, spread, low, high, abs_mean)
        center += shift
        attempts = tl.where(in_range & ~done, attempts - 1, 0)
    return done


@triton.jit
def _scan_chunk(address: tl.tensor, count: tl.tensor, row: tl.tensor, dtype: tl.constexpr) -> None:
    if dtype.primitive_bitwidth <= 16 or dtype.is_fp32():
        if not _quick_chunk(address, count, row, dtype):
            _careful_chunk(address, count, row, dtype)
    else:
        _careful_chunk(address, count, row, dtype)


@triton.jit(do_not_specialize=["address", "numel", "chunk", "partials"])
def scan_tensor(
    address: tl.int64, numel: tl.int64, chunk: tl.int64, partials: tl.int64, dtype: tl.constexpr
) -> None:
    program = tl.program_id(0).to(tl.int64)
    start = program * chunk
    _scan_chunk(
        address + start * (dtype.primitive_bitwidth // 8),
        tl.minimum(chunk, numel - start).to(tl.int32),
        partials.to(tl.pointer_type(tl.float64)) + program * _FIELDS,
        dtype,
    )


@triton.jit(do_not_specialize=["table", "partials"])
def scan_chunks(table: tl.int64, partials: tl.int64, dtype: tl.constexpr) -> None:
    """`table` holds each chunk's address and number of elements."""
    program = tl.program_id(0)
    entry = table.to(tl.pointer_type(tl.int64)) + program * 2
    row = partials.to(tl.pointer_type(tl.float64)) + program * _FIELDS
    _scan_chunk(tl.load(entry), tl.load(entry + 1).to(tl.int32), row, dtype)


@triton.jit
def _partial_field(
    partials: tl.tensor, start: tl.tensor, end: tl.tensor, field: tl.constexpr
) -> tl.tensor:
    index = start + tl.arange(0, _NARROW_TILE)
    return tl.load(partials + index * _FIELDS + field, mask=index < end, other=0.0)


@triton.jit
def _partial_finite(partials: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    lost = _partial_field(partials, start, end, 2) + _partial_field(partials, start, end, 3)
    return _partial_field(partials, start, end, 0) - lost


@triton.jit(do_not_specialize=["partials_address", "starts", "rows"])
def merge_partials(partials_address: tl.int64, starts: tl.int64, rows: tl.int64) -> None:
    """Row i is the merge of partial rows `starts[i]` to `starts[i + 1]`."""
    program = tl.program_id(0)
    partials = partials_address.to(tl.pointer_type(tl.float64))
    bounds = starts.to(tl.pointer_type(tl.int64)) + program
    first, end = tl.load(bounds).to(tl.int32), tl.load(bounds + 1).to(tl.int32)

    numel = tl.zeros([], tl.float64)
    zeros = tl.zeros([], tl.float64)
    nans = tl.zeros([], tl.float64)
    infs = tl.zeros([], tl.float64)
    low = tl.full([], _INFINITY, tl.float64)
    high = tl.full([], -_INFINITY, tl.float64)
    pivot = tl.full([], -_INFINITY, tl.float64)
    for start in range(first, end, _NARROW_TILE):
        numel += tl.sum(_partial_field(partials, start, end, 0))
        zeros += tl.sum(_partial_field(partials, start, end, 1))
        nans += tl.sum(_partial_field(partials, start, end, 2))
        infs += tl.sum(_partial_field(partials, start, end, 3))
        usable = _partial_finite(partials, start, end) > 0
        means = tl.where(usable, _partial_field(partials, start, end, 4), -_INFINITY)
        lows = tl.where(usable, _partial_field(partials, start, end, 6), _INFINITY)
        highs = tl.where(usable, _partial_field(partials, start, end, 7), -_INFINITY)
        pivot = tl.maximum(pivot, tl.max(means))
        low, high = tl.minimum(low, tl.min(lows)), tl.maximum(high, tl.max(highs))
    unit, scale = _power_of_two_near(tl.maximum(tl.abs(low), tl.abs(high)))
    finite = tl.maximum(numel - nans - infs, 1.0)
    pivot *= scale

    shift = tl.zeros([], tl.float64)
    abs_mean = tl.zeros([], tl.float64)
    for start in range(first, end, _NARROW_TILE):
        share = _partial_finite(partials, start, end) / finite
        shift += tl.sum(share * (_partial_field(partials, start, end, 4) * scale - pivot))
        abs_mean += tl.sum(share * (_partial_field(partials, start, end, 8) * scale))

    variance = tl.zeros([], tl.float64)
    for start in range(first, end, _NARROW_TILE):
        share = _partial_finite(partials, start, end) / finite
        gap = _partial_field(partials, start, end, 4) * scale - pivot - shift
        within = _partial_field(partials, start, end, 5) * scale
        variance += tl.sum(share * (gap * gap + within * within))
    row = rows.to(tl.pointer_type(tl.float64)) + program * _FIELDS
    mean, spread = (pivot + shift) * unit, tl.sqrt(variance) * unit
    _store_row(row, numel, zeros, nans, infs, mean, spread, low, high, abs_mean * unit)


@triton.jit(do_not_specialize=["table", "jitter", "target"])
def gather_samples(
    table: tl.int64,
    jitter: tl.int64,
    target: tl.int64,
    dtype: tl.constexpr,
    target_dtype: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """`table` holds each tensor's address, its number of elements, and its place in `target`."""
    entry = table.to(tl.pointer_type(tl.int64)) + tl.program_id(0) * 3
    address, numel, place = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    index = tl.arange(0, size).to(tl.int64)
    edge = index * numel // size
    stretch = (index + 1) * numel // size - edge
    offset = tl.load(jitter.to(tl.pointer_type(tl.int64)) + index) * stretch >> 31
    values = _load(address, tl.where(numel <= size, index, edge + offset), index < numel, dtype)
    destination = target.to(tl.pointer_type(target_dtype)) + place + index
    tl.store(destination, values.to(target_dtype), mask=index < numel)
