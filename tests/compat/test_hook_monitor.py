import logging
import math

import pytest
import torch
from torch import nn

from layerwatch.compat.hook_monitor import REG_FUNCTION_MAP, HookMonitor
from tests.support.training import Apply, Residual, batch, mlp

LOGGER = logging.getLogger(__name__)


def test_it_averages_every_modules_outputs_and_their_gradients():
    model = Residual(1)
    watcher = {"mean": True, "std": False, "grad_std": True}
    with HookMonitor(model, watcher, LOGGER) as monitor:
        outputs = [model(batch(seed)) for seed in (0, 1)]
        sum(output.square().sum() for output in outputs).backward()
    model(batch(2))
    stats = monitor.get_stats()
    assert stats.keys() == dict(model.named_modules()).keys() - {"blocks"}
    mean, std = (sum(f(output).item() for output in outputs) / 2 for f in (torch.mean, torch.std))
    assert stats[""] == pytest.approx({"mean": mean, "grad_std": 2 * std}, 1e-5)
    monitor.clear()
    assert monitor.get_stats() == {}


@pytest.mark.parametrize("pack", [lambda x: (x, x.long()), lambda x: {"a": [x]}])
def test_tuples_and_dicts_count_and_a_nan_does_not(pack):
    model = Apply(pack)
    with HookMonitor(model, {"mean": True}, LOGGER) as monitor:
        for value in (0.5, math.nan, 2.5):
            model(torch.tensor([value, 0.5]))
    assert monitor.get_stats() == {"": {"mean": 1.0}}


def test_attaching_twice_adds_no_hooks():
    model = mlp()
    monitor = HookMonitor(model, {"mean": True}, LOGGER)
    assert monitor.attach().attach() is monitor
    assert len(model[0]._forward_hooks) == 1
    monitor.remove()
    monitor.remove()
    assert not model[0]._forward_hooks


def test_the_registry_is_open(monkeypatch, caplog):
    added = {
        "top": torch.max,
        "positive": lambda tensor, context: tensor.sum() if tensor.sum() > 0 else None,
        "size": lambda tensor, *args, **kwargs: tensor.numel(),
        "broken": lambda tensor: 1 / 0,
    }
    for name, function in added.items():
        monkeypatch.setitem(REG_FUNCTION_MAP, name, function)
    model = nn.Identity()
    with HookMonitor(model, dict.fromkeys(added, True), LOGGER) as monitor:
        model(torch.tensor([1.0, 3.0]))
        model(torch.tensor([-1.0]))
    assert monitor.get_stats() == {"": {"top": 1, "positive": 4, "size": 1.5}}
    assert caplog.text.count("`broken` failed") == 1
    assert REG_FUNCTION_MAP["std"](torch.tensor([1.0, 3.0])) == pytest.approx(2**0.5)


def test_a_misspelt_metric_is_refused():
    with pytest.raises(ValueError, match="nearest are 'grad_mean'"):
        HookMonitor(mlp(), {"grad_maen": True}, LOGGER)


def test_its_metrics_reach_a_server(server, client):
    model = nn.Identity()
    with HookMonitor(model, {"mean": True}, LOGGER, server=server.address, every=1) as monitor:
        model(torch.ones(2))
    (record,) = client.records(monitor.run.id, kind="statistic")
    assert (record["tensor"], record["mean"]) == ("mean/output/0", 1)
