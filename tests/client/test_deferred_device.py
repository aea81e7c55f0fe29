"""The path that a GPU's tensors take, and who may free what, on a stand-in device."""

import gc
import os
import threading

import pytest
import torch

from layerwatch._kernels import choice, transfer
from tests.support.device import StandInDevice
from tests.support.training import Residual, batch, convolutional, mlp, sgd, steps_of, train


@pytest.fixture
def device(monkeypatch):
    stand_in = StandInDevice(monkeypatch)
    gc.disable()
    yield stand_in
    gc.enable()


@pytest.mark.parametrize("build", [convolutional, Residual])
def test_records_equal_those_that_come_at_once(watch, read, monkeypatch, build):
    def records():
        torch.manual_seed(0)
        model, scaler = build(), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
        run = watch(model, optimizer, scaler=scaler, every=2, histograms_every=4, dense_steps=0)
        for step in range(7):
            loss = model.train()(batch(step)).square().mean()
            scaler.scale(loss * (1e38 if step == 2 else 1)).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            run.log(loss=loss)
            with torch.no_grad():
                model.eval()(batch(9))
        found = [record | {"time": None} for record in read(run)]
        run.close()
        return found

    monkeypatch.delitem(choice.FUSED, "cpu")
    expected = records()
    device = StandInDevice(monkeypatch)
    assert records() == expected
    assert device.downloads >= 7


def test_training_never_waits_and_records_come_once_the_device_is_done(watch, read, client, device):
    run = watch(model := mlp(), optimizer := sgd(model), every=1)
    device.is_busy = True
    train(model, optimizer, 5, run)
    assert not run.flush(0.2)
    assert client.records(run.id) == []
    device.catch_up()
    assert steps_of(read(run, kind="update")) == list(range(5))
    assert client.run(run.id)["cost"]["device_bytes"] > 0


def test_a_steady_loop_downloads_once_a_step(watch, device):
    run = watch(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 20, run)
    before = device.downloads
    train(model, optimizer, 20, run)
    assert device.downloads - before == 20


@pytest.mark.parametrize("is_busy", [False, True])
def test_only_the_programs_thread_uses_the_device_or_frees_its_memory(watch, device, is_busy):
    run = watch(model := mlp(), optimizer := sgd(model), every=2)
    for _ in range(10):
        train(model, optimizer, 2, run)
        assert run.flush()
    assert device.freed_by
    device.is_busy = is_busy
    train(model, optimizer, 2, run)
    run.close(0.1 if is_busy else 10)
    device.catch_up()
    # With no help from the garbage collector, and though the run is still held.
    assert len(device.freed_by) == device.downloads
    assert set(device.freed_by) == device.used_by == {threading.current_thread().name}
    assert not device.kernels


def test_a_fork_frees_none_of_its_parents_pinned_memory(watch, device):
    run = watch(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 3, run)
    assert run.flush()
    freed = len(device.freed_by)
    assert freed < device.downloads
    if (child := os.fork()) == 0:
        del run, model, optimizer
        gc.collect()
        transfer.free_spent_downloads()
        os._exit(len(device.freed_by) - freed)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
