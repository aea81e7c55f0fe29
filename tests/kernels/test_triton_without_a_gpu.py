import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from layerwatch._kernels import gpu_programs
from layerwatch._kernels.base import SAMPLE_SIZE
from layerwatch._kernels.gpu import TRITON_DTYPES
from tests.support.marks import full, full_except

# The interpreter is slow. These reach each program, and the quick and the careful pass.
ONE_OF_EACH = """(test_floats and 21011) or (test_nonfinite_values and where2-dtype0)
    or test_samples or offset_that_changes or many_tensors or stretches_of or records_equal"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("chosen", [" ".join(ONE_OF_EACH.split()), *full("")], ids=["some", "all"])
def test_under_the_interpreter(chosen):
    names = ("test_conformance.py", "test_watching_with_triton.py")
    suites = [Path(__file__).with_name(name) for name in names]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qxk", chosen, "-W", "ignore::RuntimeWarning", *suites],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]
    assert "skipped" not in result.stdout


def compiled_for_sm_90(program, **constants):
    signature = {name: "constexpr" if name in constants else "i64" for name in program.arg_names}
    source = ASTSource(program, signature, constants)
    return triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": True}).asm


@pytest.mark.parametrize("dtype", full_except([torch.float32, torch.bfloat16], TRITON_DTYPES))
def test_each_variant_compiles(dtype):
    element = TRITON_DTYPES[dtype]
    for program in (gpu_programs.scan_tensor, gpu_programs.scan_chunks):
        ptx = compiled_for_sm_90(program, dtype=element)["ptx"]
        if dtype.itemsize <= 2 or dtype is torch.float32:
            assert "ld.global.v4" in ptx, "the quick pass must read 16 bytes at a time"
    constants = {"dtype": element, "target_dtype": tl.float32, "size": SAMPLE_SIZE}
    assert compiled_for_sm_90(gpu_programs.gather_samples, **constants)["cubin"]


def test_the_merge_compiles():
    assert compiled_for_sm_90(gpu_programs.merge_partials)["cubin"]
