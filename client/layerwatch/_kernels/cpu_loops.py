"""The CPU kernel's compiled loops, which read a tensor from memory once.

A tensor is cut into chunks for torch's threads, and a chunk into blocks that fit the L1 cache. A
block gets one vector pass that sums `x - center`, in float32 if that holds its dtype. A block that
this pass cannot do accurately gets float64 passes while it is still in the cache.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import cfunc, njit
from numba.np.unsafe.ndarray import to_fixed_tuple

from layerwatch._kernels.base import SAMPLE_SIZE
from layerwatch._kernels.cpu_formats import CODES, IS_WIDE, ITEM_BYTES
from layerwatch._kernels.cpu_intrinsics import (
    accumulate,
    call_parallel_for,
    load,
    reinterpret,
    store,
    value_at,
)
from layerwatch._kernels.cpu_vector_pass import LANES, vector_pass

# numba's cache notices only changes to this file. A test keeps this equal to a digest of the
# modules whose code is compiled into it.
HELPERS_DIGEST = "aefffe1e54ff"

_BLOCK = 4096
_FLOAT32 = CODES[torch.float32]
# A chunk repays waking a thread. Chunks of huge tensors grow instead, which bounds their table.
_CHUNK, _MOST_CHUNKS = 1 << 16, 4096
# The rows of a tensor up to this size are read by one thread.
_SHARED_ELEMENTS = 1 << 20
# Between these magnitudes, squares and their sum over a block keep their precision.
_FLOAT32_RANGE, _FLOAT64_RANGE = (1e-11, 1e17), (1e-130, 1e150)
# How much of a sum of squares may cancel before the variance misses its accuracy.
_CANCELLATION = 16.0

# The fields of `base.FIELDS`.
_Row = tuple[float, float, float, float, float, float, float, float, float]
_NOTHING = (0.0,) * 9
_ROW_BYTES = 8 * len(_NOTHING)

_inlined = njit(forceinline=True, error_model="numpy")
_compiled = njit(error_model="numpy")


@_compiled
def _careful_block(address: int, count: int, code: int) -> _Row:
    values = np.empty(count)
    for offset in range(count):
        values[offset] = value_at(address, offset, code)
    zeros = nans = finite = 0
    low_key, high_key = 2**63 - 1, -(2**63) + 1
    for offset in range(count):
        value = values[offset]
        usable = abs(value) < np.inf
        zeros += value == 0
        nans += value != value
        finite += usable
        key = _ordered(reinterpret(value, np.int64))
        low_key = min(low_key, key if usable else 2**63 - 1)
        high_key = max(high_key, key if usable else -(2**63) + 1)
    counts = (float(count), float(zeros), float(nans), float(count - finite - nans))
    if finite == 0:
        return (*counts, 0.0, 0.0, 0.0, 0.0, 0.0)
    low = reinterpret(_ordered(low_key), np.float64)
    high = reinterpret(_ordered(high_key), np.float64)
    exponent = min(max(math.frexp(max(high, -low))[1], -1000), 1000)
    unit, scale = math.ldexp(1.0, exponent), math.ldexp(1.0, -exponent)
    pivot = low * scale
    total = magnitudes = squares = 0.0
    for offset in range(count):
        value = values[offset] * scale
        usable = abs(value) < np.inf
        total = accumulate(total, value - pivot if usable else 0.0)
        magnitudes = accumulate(magnitudes, abs(value) if usable else 0.0)
    shift = total / finite
    for offset in range(count):
        centered = values[offset] * scale - pivot - shift
        squares = accumulate(squares, centered * centered if abs(centered) < np.inf else 0.0)
    mean, spread = (pivot + shift) * unit, math.sqrt(squares / finite) * unit
    return (*counts, mean, spread, low, high, magnitudes / finite * unit)


@_inlined
def _ordered(bits: int) -> int:
    """Between a float64's bits and an integer that sorts as the float does, in both directions."""
    return bits ^ ((bits >> 63) & (2**63 - 1))


@_inlined
def _quick_block(address: int, count: int, code: int, center: float) -> tuple[_Row, float]:
    """The block's row, or `_NOTHING` if the pass did not suffice, and the next block's center."""
    smallest, largest = _FLOAT64_RANGE if IS_WIDE[code] else _FLOAT32_RANGE
    for _ in range(2):
        zeros, total, squares, magnitudes, low, high = vector_pass(
            address, count // LANES, center, code
        )
        counts = (float(count), zeros, 0.0, 0.0)
        if not magnitudes < np.inf:
            break
        if low == high:
            return (*counts, low, 0.0, low, high, abs(low)), center
        if not smallest < max(high, -low) < largest:
            break
        mean = center + total / count
        deviation = squares - total * total / count
        if deviation * _CANCELLATION > squares:
            spread = math.sqrt(deviation / count)
            return (*counts, mean, spread, low, high, magnitudes / count), center
        center = mean if IS_WIDE[code] else float(np.float32(mean))
    return _NOTHING, 0.0


@_inlined
def _merged_spread(first: float, second: float, half_gap: float, share: float) -> float:
    unit = max(first, second, abs(half_gap))
    if unit == 0:
        return 0.0
    first, second, gap = first / unit, second / unit, half_gap / unit * 2
    rest = 1 - share
    return unit * math.sqrt(rest * first**2 + share * second**2 + share * rest * gap**2)


@_inlined
def _merged(first: _Row, second: _Row) -> _Row:
    had, added = first[0] - first[2] - first[3], second[0] - second[2] - second[3]
    counts = (
        first[0] + second[0],
        first[1] + second[1],
        first[2] + second[2],
        first[3] + second[3],
    )
    if had == 0 or added == 0:
        moments = first[4:] if had else second[4:]
        return (*counts, *moments)
    share, half_gap = added / (had + added), second[4] / 2 - first[4] / 2
    return (
        *counts,
        first[4] + half_gap * share + half_gap * share,
        _merged_spread(first[5], second[5], half_gap, share),
        min(first[6], second[6]),
        max(first[7], second[7]),
        first[8] + (second[8] - first[8]) * share,
    )


@_inlined
def _write(row: _Row, target: int) -> bool:
    for index, field in enumerate(row):
        store(target, index, field)
    return row[2] + row[3] == 0


@_compiled
def _scan_chunk(address: int, numel: int, code: int, target: int) -> bool:
    whole, center = _NOTHING, 0.0
    while numel > 0:
        count, block = min(_BLOCK, numel), _NOTHING
        if count >= LANES:
            count -= count % LANES
            block, center = _quick_block(address, count, code, center)
        whole = _merged(whole, block if block[0] else _careful_block(address, count, code))
        address, numel = address + count * ITEM_BYTES[code], numel - count
    return bool(_write(whole, target))


@cfunc("void(int64, int64, int64)", cache=True, error_model="numpy")
def scan_share(first: int, end: int, chunks: int) -> None:
    """One thread's work: the chunks that begin among these elements of the whole job."""
    start = 0
    while start < end:
        numel = load(chunks, 1, np.int64)
        if start >= first:
            address, code = load(chunks, 0, np.int64), load(chunks, 2, np.int64)
            _scan_chunk(address, numel, code, load(chunks, 3, np.int64))
        start, chunks = start + numel, chunks + 4 * 8


@njit("boolean(int64[:, ::1], int64, int64)", cache=True, nogil=True, error_model="numpy")
def scan_spans(spans: Any, target: int, pool: int) -> bool:
    """Write a row for each span to address `target`. True if all of their values are finite.

    A span is an address, a number of elements and a dtype's code. At address `pool` are those of
    `torch_parallel_for` and `scan_share`. The cuts do not depend on the number of threads.
    """
    total = largest = 0
    for span in range(len(spans)):
        total, largest = total + spans[span, 1], max(largest, spans[span, 1])
    size = max(_CHUNK, total // _MOST_CHUNKS // _BLOCK * _BLOCK)
    chunks = np.empty((len(spans) + total // size, 4), np.int64)
    partials, count = np.empty((len(chunks), len(_NOTHING))), 0
    for span in range(len(spans)):
        for start in range(0, spans[span, 1], size):
            chunks[count, 0] = spans[span, 0] + start * ITEM_BYTES[spans[span, 2]]
            chunks[count, 1], chunks[count, 2] = min(size, spans[span, 1] - start), spans[span, 2]
            chunks[count, 3] = partials.ctypes.data + count * _ROW_BYTES
            count += 1
    parallel_for, work = load(pool, 0, np.int64), load(pool, 1, np.int64)
    # With only small tensors, torch may never have started its threads, which hang a later fork.
    grain = _CHUNK if largest > _CHUNK else total
    if call_parallel_for(parallel_for, total, grain, work, chunks.ctypes.data):
        raise RuntimeError("torch's threads did not run the kernel")
    is_finite, count = True, 0
    for span in range(len(spans)):
        whole, left = _NOTHING, spans[span, 1]
        while left > 0:
            whole = _merged(whole, to_fixed_tuple(partials[count], 9))
            # This also keeps the table alive until the threads have read it.
            left, count = left - chunks[count, 1], count + 1
        is_finite &= _write(whole, target + span * _ROW_BYTES)
    return is_finite


@njit("boolean(int64, int64, int64, int64, int64)", cache=True, nogil=True, error_model="numpy")
def scan(address: int, numel: int, code: int, target: int, pool: int) -> bool:
    """`scan_spans` for one."""
    if numel <= _CHUNK:
        return bool(_scan_chunk(address, numel, code, target))
    span = np.empty((1, 3), np.int64)
    span[0, 0], span[0, 1], span[0, 2] = address, numel, code
    return bool(scan_spans(span, target, pool))


@_inlined
def _sum_of_squares(address: int, numel: int, code: int) -> float:
    squares = 0.0
    while numel >= LANES:
        vectors = min(_BLOCK, numel) // LANES
        squares += vector_pass(address, vectors, 0.0, code)[2]
        address, numel = address + vectors * LANES * ITEM_BYTES[code], numel - vectors * LANES
    for offset in range(numel):
        squares += value_at(address, offset, code) ** 2
    return squares


@njit(
    "boolean(int64, int64, int64, int64, int64, int64)", cache=True, nogil=True, error_model="numpy"
)
def row_sizes(address: int, rows: int, length: int, code: int, target: int, pool: int) -> bool:
    """Store the root mean square of each of the consecutive rows. True if all are finite."""
    if length * rows <= _SHARED_ELEMENTS:
        total = 0.0
        for row in range(rows):
            squares = _sum_of_squares(address + row * length * ITEM_BYTES[code], length, code)
            store(target, row, math.sqrt(squares / length))
            total += squares
        if total < np.inf:
            return True
    # This way has threads, and tells an infinite value from an infinite square.
    spans, found = np.empty((rows, 3), np.int64), np.empty((rows, len(_NOTHING)))
    for row in range(rows):
        spans[row, 0] = address + row * length * ITEM_BYTES[code]
        spans[row, 1], spans[row, 2] = length, code
    is_finite = scan_spans(spans, found.ctypes.data, pool)
    for row in range(rows):
        size = math.hypot(found[row, 4], found[row, 5])
        store(target, row, np.nan if found[row, 2] else np.inf if found[row, 3] else size)
    return bool(is_finite)


@njit("void(int64[:, ::1], int64[::1], uint8[::1], boolean)", cache=True, nogil=True)
def gather(spans: Any, jitter: Any, into: Any, wide: bool) -> None:
    """Copy each span's values at its `sample_positions`, as float64 if `wide`."""
    target, place = into.ctypes.data, 0
    for span in range(len(spans)):
        address, numel, code = spans[span, 0], spans[span, 1], spans[span, 2]
        for index in range(min(numel, SAMPLE_SIZE)):
            position = index
            if numel > SAMPLE_SIZE:
                edge = index * numel // SAMPLE_SIZE
                position = edge + (
                    jitter[index] * ((index + 1) * numel // SAMPLE_SIZE - edge) >> 31
                )
            if wide:
                store(target, place, value_at(address, position, code))
            elif code == _FLOAT32:
                store(target, place, load(address, position, np.float32))
            else:
                store(target, place, np.float32(value_at(address, position, code)))
            place += 1


@njit("void(int64, int64, int64[::1], float32[::1])", cache=True)
def pick(address: int, code: int, positions: Any, values: Any) -> None:
    # Without a branch in it, the loop has many reads under way at once.
    if code == _FLOAT32:
        for index in range(len(positions)):
            values[index] = load(address, positions[index], np.float32)
        return
    for index in range(len(positions)):
        values[index] = value_at(address, positions[index], code)
