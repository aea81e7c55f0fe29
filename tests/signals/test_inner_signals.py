"""The signals of attention, experts and the objective, against values worked out in the test."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import _get_current_function_mode
from torch.utils.checkpoint import checkpoint

from tests.support.device import StandInDevice
from tests.support.language import CLASSES, LENGTH, Language, ids, next_token_loss
from tests.support.training import (
    Apply,
    Experts,
    assert_training_unchanged,
    batch,
    finish,
    mlp,
    script,
    sgd,
    train,
)

# With 16 positions, the sampled queries are all from a quarter on, but for the last.
QUERIES = slice(4, 15)


@pytest.fixture
def signals(read):
    return lambda run, layer="": {r["tensor"]: r for r in read(run, kind="signal", layer=layer)}


@pytest.fixture(autouse=True)
def _nothing_compiled(monkeypatch):
    """Other tests of this process may have compiled something."""
    monkeypatch.setattr("layerwatch._signals.inner_calls.has_compiled", lambda: False)


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("way", ["fused", "masked", "softmax", "module"])
def test_attention(watch, signals, way, is_causal):
    model, rows = Language(way, is_causal), ids()
    logits = model.attention.logits(model.embedding(rows))[0, :, QUERIES].detach()
    run = watch(model, optimizer := sgd(model))
    next_token_loss(model(rows), rows).backward()
    optimizer.step()
    found = signals(run, "attention.inner" if way == "module" else "attention")
    entropies = torch.special.entr(logits.softmax(2)).sum(2).mean(1)
    for name, heads in (("attention_logit", logits.amax((1, 2))), ("attention_entropy", entropies)):
        expected = [len(heads), heads.min().item(), heads.max().item()]
        assert [found[name][field] for field in ("numel", "min", "max")] == pytest.approx(
            expected, 1e-4
        )
    assert found["attention_ahead"]["mean"] == (not is_causal)


@pytest.mark.parametrize("way", ["fused", "softmax", "module"])
def test_training_is_bit_identical(watch, signals, way):
    def loop(model, optimizer):
        for step in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                logits = checkpoint(model, ids(step), use_reentrant=False)
            next_token_loss(logits.float(), ids(step)).backward()
            optimizer.step()

    adam = lambda model: torch.optim.Adam(model.parameters())  # noqa: E731
    run = assert_training_unchanged(watch, lambda: Language(way, dropout=0.2), loop, adam)
    assert signals(run)["label_match_1"]["mean"] == 1
    assert "attention_logit" in signals(run, "attention*")


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_no_mode_outlives_a_call_that_raises(watch, error):
    model = Language("fused")
    run = watch(model, sgd(model))

    def fail(*_):
        assert _get_current_function_mode() is not None
        raise error

    model.attention.projected = fail
    with pytest.raises(error):
        model(ids())
    assert error is KeyboardInterrupt or _get_current_function_mode() is None
    run.close()
    assert _get_current_function_mode() is None


def test_a_model_without_attention_runs_under_no_mode(watch):
    modes = []
    model = nn.Sequential(mlp(), Apply(lambda x: modes.append(_get_current_function_mode()) or x))
    run = watch(model, optimizer := sgd(model))
    train(model, optimizer, 1, run)
    assert modes == [None]


@pytest.mark.parametrize("first_step", [0, 2])
def test_code_that_is_first_compiled_inside_attention_sees_no_mode(server, first_step):
    source = """
        import sys, torch, layerwatch
        from tests.support.language import Language, ids, next_token_loss
        from tests.support.training import sgd

        graphs, model = [], Language("fused")
        backend = lambda graph, _: graphs.append(graph) or graph
        compiled = torch.compile(model.attention.projected, backend=backend, fullgraph=True)
        with layerwatch.watch(model, optimizer := sgd(model), server=sys.argv[1], every=2):
            for step in range(6):
                if step == int(sys.argv[2]):
                    model.attention.projected = compiled
                next_token_loss(model(ids(step)), ids(step)).backward()
                optimizer.step()
        print(len(graphs))
    """
    assert int(finish(script(source, server.address, first_step))[0]) == 1


def test_the_load_of_fused_experts(watch, signals):
    model, x = nn.Sequential(Experts()), batch(shape=(200, 8))
    shares = model[0].router(x).topk(2).indices.flatten().bincount(minlength=6) / 200
    train(model, optimizer := sgd(model), 1, run := watch(model, optimizer), lambda _: x)
    load = signals(run, "0")["expert_load"]
    expected = [6, shares.min().item(), shares.max().item(), shares.std().item()]
    assert [load[field] for field in ("numel", "min", "max", "std")] == pytest.approx(
        expected, 1e-5
    )


@pytest.mark.parametrize("case", ["plain", "bfloat16", "on a device", "classes second"])
@pytest.mark.parametrize("offset", [0, 1, 2])
def test_the_objective(watch, signals, monkeypatch, case, offset):
    if case == "on a device":
        StandInDevice(monkeypatch)
    last = Apply(lambda x: x.mT if case == "classes second" else x)
    model, rows = nn.Sequential(Language("fused"), last), ids()
    model = model.bfloat16() if case == "bfloat16" else model
    run, labels = watch(model, optimizer := sgd(model)), rows.roll(-offset, 1)
    labels[:, LENGTH - 4 :] = -100
    logits = last(model(rows)).float()
    losses = functional.cross_entropy(logits.mT, labels, reduction="none")
    losses.mean().backward()
    optimizer.step()
    found, by_row = signals(run), losses[:, : LENGTH - 4].mean(1)
    assert [found[f"label_match_{n}"]["mean"] > 0.3 for n in range(3)] == [
        n == offset for n in range(3)
    ]
    assert (found[f"label_match_{offset}"]["mean"], found["counted_share"]["mean"]) == (1, 0.75)
    expected = [len(rows), by_row.min().item(), by_row.max().item()]
    assert [found["row_loss"][field] for field in ("numel", "min", "max")] == pytest.approx(
        expected, 1e-4
    )
    entropy = torch.special.entr(logits[:, : LENGTH - 4].softmax(2)).sum(2).mean().item()
    assert found["output_entropy"]["mean"] == pytest.approx(entropy, 1e-4)
    assert entropy < math.log(CLASSES)
    assert found["padding_share"]["mean"] == 0


def test_a_regression_has_no_labels(watch, signals):
    train(model := mlp(), optimizer := sgd(model), 1, run := watch(model, optimizer))
    assert not {"counted_share", "output_entropy", "row_loss"} & signals(run).keys()
