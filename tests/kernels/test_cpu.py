"""What is particular to the CPU kernel: its cache, torch's threads, and other processors."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from layerwatch._kernels import base, cpu_formats, cpu_intrinsics, cpu_loops, cpu_vector_pass
from layerwatch._kernels.cpu import NumbaKernel
from tests.support.reference import as_parts, assert_matches, public_fields, reference, seeded
from tests.support.training import finish, script


def test_a_change_to_the_compiled_helpers_reaches_numbas_cache():
    helpers = (cpu_formats, cpu_intrinsics, cpu_vector_pass)
    source = "".join(Path(each.__file__).read_text() for each in helpers) + str(base.SAMPLE_SIZE)
    assert hashlib.sha256(source.encode()).hexdigest()[:12] == cpu_loops.HELPERS_DIGEST


def rows_with(threads, tensors):
    before, kernel = torch.get_num_threads(), NumbaKernel()
    torch.set_num_threads(threads)
    try:
        kernel.scan_many(tensors)
        for tensor in tensors:
            kernel.try_scan(tensor)
    finally:
        torch.set_num_threads(before)
    return kernel.collect().wait()


@pytest.mark.parametrize("seed", range(3))
def test_any_number_of_threads_gives_the_same_bits(seed):
    chance, dtypes = np.random.default_rng(seed), [torch.float32, torch.bfloat16, torch.int64]
    sizes = [1, 65_536, 65_537, *chance.integers(1, 700_000, 5).tolist()]
    tensors = [
        (torch.randn(size, generator=seeded(size)) * 9 + torch.linspace(0, 99, size)).to(dtype)
        for size, dtype in zip(chance.permutation(sizes).tolist(), dtypes * 3, strict=False)
    ]
    tensors[0][: len(tensors[0]) // 2], tensors[1][-1] = torch.nan, torch.inf
    rows = rows_with(1, tensors)
    for row, tensor in zip(rows, tensors * 2, strict=True):
        assert_matches(public_fields(as_parts(row[None])), reference(tensor))
    for threads in (2, 3, 7):
        np.testing.assert_array_equal(rows_with(threads, tensors), rows)


@pytest.mark.full
def test_a_tensor_past_two_to_the_31_elements():
    tensor = torch.ones(2**31 + 12_345, dtype=torch.int8)
    tensor[-1], tensor[2**31] = 5, 0
    expected = {"numel": len(tensor), "zeros": 1, "max": 5, "std": (17 / len(tensor)) ** 0.5}
    assert_matches(public_fields(as_parts(rows_with(2, [tensor])[:1])), expected)


@pytest.mark.full
@pytest.mark.parametrize(
    "processor",
    [
        {"NUMBA_CPU_NAME": "generic"},
        {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"},
    ],
    ids=["generic", "avx2"],
)
def test_conformance_on_a_lesser_processor(processor, tmp_path):
    suite = Path(__file__).with_name("test_conformance.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-k", "numba", suite],
        env=os.environ | processor | {"NUMBA_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]


def test_many_small_tensors_start_no_thread():
    source = """
        import psutil, torch
        from layerwatch._kernels.cpu import NumbaKernel
        torch.set_num_threads(2)
        tensors, large = [torch.empty(9000) for _ in range(99)], torch.empty(900_000)
        counts = [psutil.Process().num_threads()]
        for each in (tensors, [large]):
            NumbaKernel().scan_many(each)
            counts.append(psutil.Process().num_threads())
        print(counts[1] - counts[0], counts[2] - counts[1])
    """
    assert finish(script(source))[0].split() == ["0", "1"]
