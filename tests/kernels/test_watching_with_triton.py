"""`watch` on the Triton kernel: on a GPU, or in the interpreter's process on the CPU."""

import os
import sys

import pytest
import torch
from torch import nn

from layerwatch._base.notices import Notices
from layerwatch._kernels import choice, self_check
from layerwatch._kernels.transfer import Download
from tests.support.reference import assert_matches, reference
from tests.support.training import batch, mlp, sgd, train, without_signals

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu") if IS_INTERPRETED else torch.device("cuda", 0)
pytestmark = [] if IS_INTERPRETED else pytest.mark.gpu


@pytest.fixture(autouse=True)
def _unchecked_triton(monkeypatch):
    monkeypatch.setitem(choice.FUSED, DEVICE.type, choice.FUSED["cuda"])
    monkeypatch.setattr(self_check, "passed", set())
    monkeypatch.setattr(choice, "process_notices", Notices())


def test_records_equal_the_fallbacks(watch, client, monkeypatch, notices):
    def trained():
        torch.manual_seed(0)
        model = mlp().to(DEVICE)
        with watch(model, optimizer := sgd(model), every=1) as run:
            train(model, optimizer, 2, run, lambda step: batch(step).to(DEVICE))
        kernel = client.run(run.id)["streams"][0]["environment"]["kernel"]
        return kernel, without_signals(client.records(run.id))

    kernel, found = trained()
    assert (kernel, self_check.passed, notices.warnings) == ("triton", {DEVICE}, [])
    monkeypatch.delitem(choice.FUSED, DEVICE.type)
    for record, expected in zip(found, trained()[1], strict=True):
        assert record["histogram"] == expected["histogram"]
        fields = ("numel", "zeros", "mean", "std", "min", "max", "abs_mean", "ratio")
        assert_matches(record, {name: expected[name] for name in fields})


@pytest.mark.parametrize("fault", ["missing", "at once", "on another dtype"])
def test_without_a_working_triton_the_fallback_takes_over(watch, read, notices, monkeypatch, fault):
    model = nn.Linear(8, 4).to(DEVICE, torch.float16)
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "triton.language", None)
        monkeypatch.delitem(sys.modules, "layerwatch._kernels.gpu", raising=False)
    elif fault == "at once":
        monkeypatch.setattr("layerwatch._kernels.gpu_programs.scan_tensor", None)
    else:
        from layerwatch._kernels import gpu

        monkeypatch.setitem(gpu.TRITON_DTYPES, torch.float16, "no dtype")
    run = watch(model)
    output = model(batch().to(DEVICE, torch.float16))
    assert_matches(*read(run, kind="output"), reference(output))
    assert_matches(*read(run, kind="param", tensor="weight"), reference(model.weight))
    (warning,) = notices.warnings
    assert f"plain torch operations on {DEVICE.type}" in warning


@pytest.fixture(params=["scan_tensor", "scan_chunks", "gather_samples"])
def _miscompiled(request, monkeypatch):
    """One of the programs takes bfloat16 for float16."""
    from layerwatch._kernels import gpu, gpu_programs

    launch, program = gpu.TritonKernel._launch, getattr(gpu_programs, request.param)
    meant, taken = (gpu.TRITON_DTYPES[dtype] for dtype in (torch.bfloat16, torch.float16))

    def confused(self, own, *values, variant=()):
        if own is program and variant[0] is meant:
            variant = (taken, *variant[1:])
        launch(self, own, *values, variant=variant)

    monkeypatch.setattr(gpu.TritonKernel, "_launch", confused)


@pytest.mark.usefixtures("_miscompiled")
def test_a_kernel_that_differs_from_the_fallback_steps_aside(watch, read, notices):
    run = watch(model := nn.Linear(8, 4).to(DEVICE, torch.bfloat16))
    output = model(batch().to(DEVICE, torch.bfloat16))
    assert_matches(*read(run, kind="output"), reference(output))
    (warning,) = notices.warnings
    assert "plain torch operations" in warning
    assert "self-check" in warning


@pytest.mark.parametrize("_miscompiled", ["scan_tensor"], indirect=True)
@pytest.mark.usefixtures("_miscompiled")
def test_records_from_before_a_late_verdict_are_dropped(watch, read, client, monkeypatch):
    model, x = nn.Identity(), batch().to(DEVICE, torch.bfloat16)
    with monkeypatch.context() as busy:
        busy.setattr(Download, "ready", lambda self: False)
        run = watch(model, every=1)
        # The sender must not take the buffer while the verdict is held back.
        run._capture.buffers.lock.acquire()
        model(x)
    run._capture.buffers.lock.release()
    assert read(run) == []
    model(x)
    assert_matches(*read(run, kind="output"), reference(x))
    # An input and an output, each sampled and measured by the flight recorder.
    assert client.run(run.id)["dropped"] == {"the kernel failed its self-check": 4}
