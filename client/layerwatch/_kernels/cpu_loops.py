"""The CPU kernel's compiled loops, which read a tensor from memory once.

A tensor is taken in blocks that fit the L1 cache. Blocks of 32- and 16-bit floats get one
float32 pass that sums `x - center`. A block that this pass cannot do accurately, and any block
of another dtype, gets float64 passes while it is still in the cache.
"""

import math
from typing import Any

import numpy as np
from numba import njit

from layerwatch._kernels.cpu_intrinsics import accumulate, load, reinterpret, store
from layerwatch._kernels.cpu_vector_pass import LANES, bfloat16_pass, float16_pass, float32_pass

FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT64, INT32, INT16, INT8, UINT8, BOOL = range(10)

# numba's cache notices only changes to this file. A test keeps this equal to a digest of the two
# modules whose code is compiled into it.
HELPERS_DIGEST = "3d6c0a864355"

_BLOCK = 4096
# Between these magnitudes, float32 squares and their sum over a block keep their precision.
_SMALLEST_QUICK, _LARGEST_QUICK = 1e-11, 1e17
# How much of a float32 sum of squares may cancel before the variance misses its accuracy.
_CANCELLATION = 16.0

# The fields of `base.FIELDS` from `zeros` on.
_Block = tuple[int, int, int, float, float, float, float, float]

_inlined = njit(forceinline=True, error_model="numpy")
_compiled = njit(error_model="numpy")


@_inlined
def _narrow_bits(address: int, index: int, code: int) -> Any:
    """The bits of a 32- or 16-bit float, as those of the equal float32."""
    if code == FLOAT32:
        return load(address, index, np.int32)
    half = load(address, index, np.uint16)
    if code == BFLOAT16:
        return np.int32(half << 16)
    magnitude = np.int32(half & 0x7FFF)
    bits = np.int32((magnitude << 13) + (112 << 23))
    if magnitude >= 0x7C00:
        bits = np.int32(bits | 0x7F800000)
    if magnitude < 0x0400:
        bits = reinterpret(np.float32(magnitude) * np.float32(2.0**-24), np.int32)
    return np.int32(bits | (np.int32(half & 0x8000) << 16))


@_inlined
def _value(address: int, index: int, code: int) -> Any:
    if code <= FLOAT16:
        return np.float64(reinterpret(_narrow_bits(address, index, code), np.float32))
    if code == FLOAT64:
        return load(address, index, np.float64)
    if code == INT64:
        return np.float64(load(address, index, np.int64))
    if code == INT32:
        return np.float64(load(address, index, np.int32))
    if code == INT16:
        return np.float64(load(address, index, np.int16))
    if code == INT8:
        return np.float64(load(address, index, np.int8))
    if code == UINT8:
        return np.float64(load(address, index, np.uint8))
    return np.float64(load(address, index, np.uint8) != 0)


@_inlined
def _quick_sums(address: int, start: int, count: int, center: Any, code: int) -> Any:
    if code == FLOAT32:
        return float32_pass(address + 4 * start, count // LANES, center)
    if code == BFLOAT16:
        return bfloat16_pass(address + 2 * start, count // LANES, center)
    return float16_pass(address + 2 * start, count // LANES, center)


@_compiled
def _careful_block(address: int, start: int, count: int, code: int, values: Any) -> _Block:
    for offset in range(count):
        values[offset] = _value(address, start + offset, code)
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
    infs = count - finite - nans
    if finite == 0:
        return 0, nans, infs, 0.0, 0.0, 0.0, 0.0, 0.0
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
    return zeros, nans, infs, mean, spread, low, high, magnitudes / finite * unit


@_inlined
def _ordered(bits: int) -> int:
    """Between a float64's bits and an integer that sorts as the float does, in both directions."""
    return bits ^ ((bits >> 63) & (2**63 - 1))


@_compiled
def _quick_block(address: int, start: int, count: int, center: Any, code: int) -> Any:
    """Whether float32 sufficed, the center for the next block, and the block."""
    for _ in range(2):
        zeros, total, squares, magnitudes, low, high = _quick_sums(
            address, start, count, center, code
        )
        total, squares, magnitudes = np.float64(total), np.float64(squares), np.float64(magnitudes)
        low64, high64 = np.float64(low), np.float64(high)
        if not magnitudes < np.inf:
            break
        if low == high:
            return True, center, (np.int64(zeros), 0, 0, low64, 0.0, low64, high64, abs(low64))
        if not _SMALLEST_QUICK < max(high, -low) < _LARGEST_QUICK:
            break
        mean = center + total / count
        deviation = squares - total * total / count
        if deviation * _CANCELLATION > squares:
            spread = math.sqrt(deviation / count)
            block = (np.int64(zeros), 0, 0, mean, spread, low64, high64, magnitudes / count)
            return True, center, block
        center = np.float32(mean)
    return False, np.float32(0), (0, 0, 0, 0.0, 0.0, 0.0, 0.0, 0.0)


@_inlined
def _merged_spread(first: float, second: float, half_gap: float, share: float) -> float:
    unit = max(first, second, abs(half_gap))
    if unit == 0:
        return 0.0
    first, second, gap = first / unit, second / unit, half_gap / unit * 2
    rest = 1 - share
    return unit * math.sqrt(rest * first**2 + share * second**2 + share * rest * gap**2)


@njit("boolean(int64, int64, int64, int64)", cache=True, nogil=True, error_model="numpy")
def scan(address: int, numel: int, code: int, row: int) -> bool:
    """Write the fields of the values at `address` to address `row`. True if all are finite."""
    zeros = nans = infs = finite = 0
    mean = spread = low = high = abs_mean = 0.0
    center = np.float32(0)
    start = 0
    while start < numel:
        count, done = min(_BLOCK, numel - start), False
        if code <= FLOAT16 and count >= LANES:
            count -= count % LANES
            done, center, block = _quick_block(address, start, count, center, code)
        if not done:
            block = _careful_block(address, start, count, code, np.empty(count))
        start += count
        zeros, nans, infs = zeros + block[0], nans + block[1], infs + block[2]
        added = count - block[1] - block[2]
        if finite == 0:
            mean, spread, low, high, abs_mean = block[3:]
        elif added:
            share = added / (finite + added)
            half_gap = block[3] / 2 - mean / 2
            spread = _merged_spread(spread, block[4], half_gap, share)
            mean = mean + half_gap * share + half_gap * share
            low, high = min(low, block[5]), max(high, block[6])
            abs_mean += (block[7] - abs_mean) * share
        finite += added
    for index, count in enumerate((numel, zeros, nans, infs)):
        store(row, index, np.float64(count))
    for index, moment in enumerate((mean, spread, low, high, abs_mean)):
        store(row, 4 + index, moment)
    return finite == numel


@njit("void(int64, int64, int64[::1], int64, boolean)", cache=True, nogil=True)
def gather(address: int, code: int, positions: Any, target: int, wide: bool) -> None:
    """Copy the values at `positions` to address `target`, as float64 if `wide`, else float32."""
    for index in range(len(positions)):
        value = _value(address, positions[index], code)
        if wide:
            store(target, index, value)
        else:
            store(target, index, np.float32(value))


@njit("float32[::1](int64, int64, int64[::1])", cache=True)
def pick(address: int, code: int, positions: Any) -> Any:
    values = np.empty(len(positions), np.float32)
    for index in range(len(positions)):
        values[index] = _value(address, positions[index], code)
    return values
