"""Every kernel against a float64 reference."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layerwatch._kernels import pieces
from layerwatch._kernels.base import SAMPLE_SIZE, sample_positions
from layerwatch._kernels.transfer import Download
from layerwatch_proto.merge import merge
from tests.support.reference import as_parts, assert_matches, public_fields, reference, seeded
from tests.support.servers import wait_for

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
# Several blocks or programs, and a ragged end.
SIZE = 21_011


def noise(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=seeded(seed))


def collected(kernel):
    rows = kernel.collect().wait()
    assert np.isfinite(rows).all()
    return as_parts(rows)


def check(kernel, tensor):
    for piece in pieces.measurable(tensor, kernel):
        kernel.scan(piece)
    assert_matches(public_fields(merge(collected(kernel), np.array([0]))), reference(tensor))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [1, 2, 7, 4096, 4097, SIZE])
def test_floats(kernel, device, dtype, size):
    check(kernel, noise(size).to(device, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("magnitude", [1e-30, 1e-21, 1e-12, 1e-10, 1e14, 1e16, 1e19, 1e37])
def test_magnitudes(kernel, device, dtype, magnitude):
    check(kernel, (noise(SIZE) * magnitude).to(device, dtype))


@pytest.mark.parametrize("magnitude", [1e-300, 1e-160, 1e-129, 1e149, 1e160, 1e300])
def test_float64_past_the_range_of_its_squares(kernel, device, magnitude):
    check(kernel, (noise(SIZE) * magnitude).to(device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_ends_of_each_range(kernel, device, dtype):
    limits = torch.finfo(dtype)
    check(kernel, torch.tensor([limits.max, limits.min, limits.max] * 99, dtype=dtype).to(device))
    check(kernel, (noise(SIZE) * limits.tiny / 4).to(dtype).to(device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value(kernel, device, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(device)
    for stretch in every.split(4096):
        check(kernel, stretch)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_float8_value(kernel, device, case, dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    # Triton's interpreter, unlike the hardware, decodes NaN and infinity as large numbers.
    if case == "triton-cpu":
        every = every.view(torch.uint8)[every.float().isfinite()].view(dtype)
    for stretch in every.to(device).split(16):
        check(kernel, stretch)


@pytest.mark.parametrize(
    ("dtype", "offset"),
    [(torch.float32, offset) for offset in (3, 5, 1e3, -1e5, 1e7)]
    + [(torch.bfloat16, 100), (torch.float16, -1000), (torch.float64, 1e12)],
)
def test_offsets(kernel, device, dtype, offset):
    check(kernel, (noise(SIZE) + offset).to(device, dtype))


def test_an_offset_that_changes_along_the_tensor(kernel, device):
    offsets = torch.tensor([1e6, 0, -1e4, 1e-3, 1e6]).repeat_interleave(4500)
    check(kernel, (noise(len(offsets)) + offsets).to(device, torch.float32))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [0.0, -0.0, 0.1, -1234.5, math.nan, math.inf, -math.inf])
def test_constants(kernel, device, dtype, value):
    check(kernel, torch.full((SIZE,), value, dtype=dtype, device=device))


@pytest.mark.parametrize("position", [0, 9000, SIZE - 1])
def test_one_value_differs_by_the_least_step(kernel, device, position):
    values = torch.full((SIZE,), 1e6 + 1)
    values[position] = torch.nextafter(values[0], torch.tensor(0.0))
    check(kernel, values.to(device))


@pytest.mark.parametrize("sign", [1, -1])
def test_values_of_one_sign_with_signed_zeros(kernel, device, sign):
    values = (noise(SIZE).abs() + 0.5).float() * sign
    check(kernel, values.to(device))
    values[5], values[9000] = 0.0, -0.0
    check(kernel, values.to(device))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("where", [0, -1, slice(0, 17_000), slice(3, None, 7), slice(1, None)])
@pytest.mark.parametrize("fault", [math.nan, -math.inf])
def test_nonfinite_values(kernel, device, dtype, where, fault):
    values = noise(SIZE) + 2
    values[where] = fault
    check(kernel, values.to(device, dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_over_their_whole_range(kernel, device, dtype):
    limits = torch.iinfo(dtype)
    values = torch.randint(limits.min, limits.max, (SIZE,), dtype=dtype, generator=seeded())
    values[:3] = torch.tensor([limits.min, limits.max, 0])
    check(kernel, values.to(device))


@pytest.mark.parametrize(("dtype", "offset"), [(torch.int32, 2**30), (torch.int64, -(2**45))])
def test_integers_that_float32_cannot_tell_apart(kernel, device, dtype, offset):
    check(kernel, (torch.randint(0, 9, (SIZE,), generator=seeded()) + offset).to(device, dtype))


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.float8_e5m2],
)
def test_other_dtypes(kernel, device, dtype):
    check(kernel, (noise(SIZE) * 9).relu().float().to(dtype).to(device))


VIEWS = {
    "transposed": lambda x: x.transpose(0, 3),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "unaligned": lambda x: x.flatten()[3:],
    "scalar": lambda x: x[1, 2, 3, 4],
    "every_other": lambda x: x[..., ::2],
    "column": lambda x: x[:, 2],
    "expanded": lambda x: x[:1].expand(7, -1, -1, -1),
    "overlapping": lambda x: x.flatten().unfold(0, 9, 4),
    "lazily_negated": lambda x: x._neg_view(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", VIEWS)
def test_views(kernel, device, dtype, view):
    check(kernel, VIEWS[view]((noise(5, 6, 31, 17) + 1).to(device, dtype)))


@pytest.mark.parametrize("view", ["transposed", "channels_last", "unaligned", "scalar"])
def test_dense_tensors_are_not_copied(kernel, device, view):
    tensor = VIEWS[view](noise(5, 6, 31, 17).to(device, torch.float32))
    (piece,) = pieces.measurable(tensor, kernel)
    assert piece is tensor


def test_a_strided_tensor_is_copied_in_bounded_pieces(kernel, device, monkeypatch):
    monkeypatch.setattr(pieces, "_COPY_ELEMENTS", 3000)
    tensor = noise(3, 90, 200).to(device, torch.float32)[..., ::2]
    assert max(piece.numel() for piece in pieces.measurable(tensor, kernel)) <= 3000
    check(kernel, tensor)


def test_many_tensors_at_once(kernel, device):
    shapes = [
        (3, torch.float32),
        (70_001, torch.float32),
        (500, torch.bfloat16),
        (9, torch.float64),
    ]
    tensors = [noise(size, seed=size).to(device, dtype) for size, dtype in shapes * 2]
    numbers = [kernel.scan(tensors[0]), *kernel.scan_many(tensors[1:])]
    rows = collected(kernel)
    for number, tensor in zip(numbers, tensors, strict=True):
        assert_matches(public_fields(rows.take(np.array([number]))), reference(tensor))


def test_stretches_of_a_change(kernel, device):
    old, new = (noise(3000, seed=seed).to(device, torch.float32) for seed in (0, 1))
    old[5] = new[5] = math.inf
    values, sizes = (new - old).nan_to_num(), [1, 2048, 951]
    change = kernel.change(*(kernel.gather(each.split(sizes)) for each in (old, new)))
    numbers = kernel.scan_stretches(change, sizes)
    rows = collected(kernel)
    for number, stretch in zip(numbers, values.split(sizes), strict=True):
        assert_matches(public_fields(rows.take(np.array([number]))), reference(stretch))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.bool])
def test_samples(kernel, device, dtype):
    tensors = [(noise(size) * 99).to(device, dtype) for size in (5, SAMPLE_SIZE + 1, SIZE)]
    expected = torch.cat([tensor.cpu()[sample_positions(len(tensor))] for tensor in tensors])
    assert torch.equal(torch.as_tensor(kernel.gather(tensors)).cpu().double(), expected.double())


def test_a_download_brings_each_tensor_with_its_dtype_and_shape(device):
    tensors = [noise(3).float(), noise(2, 9), torch.arange(5) << 40, noise(0), noise(1).float()]
    download = Download([tensor.to(device) for tensor in tensors], device)
    wait_for(download.ready)
    for array, tensor in zip(download.arrays(), tensors, strict=True):
        np.testing.assert_array_equal(array, tensor.numpy(), strict=True)


@pytest.mark.parametrize("channels", [2, 3, 64, 768, 2048])
def test_a_sample_cannot_line_up_with_a_channel(channels):
    hit = sample_positions(channels * SAMPLE_SIZE) % channels
    assert len(set(hit)) > 0.6 * channels
    assert np.bincount(hit).max() < 2 * SAMPLE_SIZE / channels + 8


@settings(max_examples=40)
@given(
    size=st.integers(1, 12_000),
    exponent=st.integers(-30, 30),
    offset=st.sampled_from([0, 1, -30, 1e4]),
    planted=st.lists(st.floats(width=32), max_size=4),
    seed=st.integers(0, 99),
)
def test_any_float32_tensor(kernel, device, size, exponent, offset, planted, seed):
    values = ((noise(size, seed=seed) + offset) * 10.0**exponent).float()
    values[torch.randint(size, (len(planted),), generator=seeded(seed))] = torch.tensor(planted)
    check(kernel, values.to(device))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("layout", "axis", "rows"),
    [
        (lambda x: x, 0, 6),
        (lambda x: x, 0, 2),
        (lambda x: x, 1, 5),
        (lambda x: x.contiguous(memory_format=torch.channels_last), 0, 6),
        (lambda x: x.transpose(0, 1), 1, 6),
        (lambda x: x[:, :, ::2], 0, 6),
        (lambda x: x[:1].expand(6, -1, -1, -1), 0, 6),
        (lambda x: x[:, 0, 0, 0], 0, 6),
        (lambda x: x[0, 0, 0, 0], 0, 1),
        (lambda x: x.repeat(1, 60, 1, 20), 0, 6),
    ],
)
def test_the_sizes_of_rows(kernel, device, dtype, layout, axis, rows):
    tensor = layout((100 * noise(6, 5, 7, 23)).to(device, dtype))
    slices = torch.atleast_1d(tensor.double().cpu()).movedim(axis, 0).reshape(rows, -1)
    sizes = torch.as_tensor(kernel.row_sizes(tensor, axis, rows)).cpu().double()
    torch.testing.assert_close(sizes, slices.square().mean(1).sqrt(), rtol=1e-4, atol=0)


def test_each_row_shows_its_own_nan_or_infinity(kernel, device):
    tensor = torch.ones(4, 50, device=device)
    tensor[1, 49], tensor[2, 0], tensor[3, :2] = (
        math.nan,
        -math.inf,
        torch.tensor([math.inf, math.nan]),
    )
    sizes = torch.as_tensor(kernel.row_sizes(tensor, 0, 4)).cpu().float()
    torch.testing.assert_close(
        sizes, torch.tensor([1, math.nan, math.inf, math.nan]), equal_nan=True
    )
