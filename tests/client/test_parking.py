"""Idle hooks are off during a pass, and nothing is missed for it."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch._dynamo.callback import callback_handler

from tests.support.training import Apply, Residual, batch, sgd, steps_of, train


def hooks_on(module):
    return len(module._forward_pre_hooks), len(module._forward_hooks)


def interrupted_by(action):
    """A model that calls `action(model)` between its two layers."""
    model = nn.Sequential(nn.Linear(8, 8), Apply(lambda x: (action(model), x)[1]), nn.Linear(8, 4))
    return model


def test_the_layers_hooks_are_on_only_in_sampled_passes(watch, read):
    seen = []
    model = interrupted_by(lambda model: seen.append(hooks_on(model[2])))
    run = watch(model, optimizer := sgd(model), every=2, boundaries="0")
    train(model, optimizer, 5)
    assert seen == [(0, 1), (0, 0), (0, 1), (0, 0), (0, 1)]
    assert hooks_on(model[2]) == (0, 1)
    assert steps_of(read(run, layer="2", kind="grad_output")) == [0, 2, 4]


def test_the_hosts_own_hooks_stay_on(watch):
    calls = []
    model = interrupted_by(lambda model: model[2].register_forward_hook(lambda *_: calls.append(1)))
    with watch(model, optimizer := sgd(model)):
        train(model, optimizer, 3)
    assert (len(calls), hooks_on(model[2])) == (1 + 2 + 3, (0, 3))


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_validation_after_an_unsampled_pass_is_recorded(watch, read, error):
    errors = []

    def fail(model):
        if errors:
            raise errors.pop()

    model = interrupted_by(fail)
    run = watch(model, optimizer := sgd(model))
    train(model, optimizer, 2)
    errors += [error] if error else []
    with suppress(ValueError, KeyboardInterrupt):
        model(batch())
    with torch.no_grad():
        model.eval()(batch())
        model[2](batch())
    assert [r["numel"] for r in read(run, layer="2", phase="eval")] == [2 * 6 * 4]


def test_a_sampled_pass_on_another_thread_is_whole(watch, read):
    due = []

    def validate(model):
        with torch.no_grad():
            model.eval()(batch())

    with ThreadPoolExecutor(1) as pool:
        model = interrupted_by(lambda model: due and pool.submit(due.pop(), model).result())
        run = watch(model, optimizer := sgd(model))
        train(model, optimizer, 1)
        due.append(validate)
        train(model, optimizer, 1)
    assert {r["layer"] for r in read(run, phase="eval", kind="output")} == {"", "0", "1", "2"}


def test_layers_that_move_to_another_thread_go_on_reporting(watch, read):
    with ThreadPoolExecutor(1) as pool:
        model = Apply(
            lambda x: pool.submit(model.inner, x).result() if run.step else model.inner(x)
        )
        model.inner = nn.Linear(8, 4)
        run = watch(model, optimizer := sgd(model), every=2)
        train(model, optimizer, 5)
    assert steps_of(read(run, layer="inner", kind="grad_output")) == [0, 2, 4]


def test_a_run_that_closes_inside_a_pass_leaves_no_hook(watch):
    model = interrupted_by(lambda model: run.step and run.close())
    run = watch(model, optimizer := sgd(model))
    train(model, optimizer, 2)
    assert {hooks_on(module) for module in model.modules()} == {(0, 0)}
    assert b"layerwatch" not in pickle.dumps(model[2])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_blocks_that_are_first_compiled_in_an_unsampled_pass_report(watch, read):
    torch.compiler.reset()
    run = watch(model := Residual(), optimizer := sgd(model), every=3)
    train(model, optimizer, 1)
    for block in model.blocks:
        block.compile(fullgraph=True, backend="aot_eager")
    train(model, optimizer, 6)
    for layer in ("blocks.0.fc", "blocks.1.fc"):
        assert steps_of(read(run, layer=layer, kind="grad_output")) == [0, 3, 6]
    gc.collect()
    run.close()
    assert callback_handler.start_callbacks == callback_handler.end_callbacks == []


def test_a_boundarys_hook_stays_on_in_training_and_not_in_validation(watch):
    seen = []
    model = interrupted_by(lambda model: seen.append(hooks_on(model[2])))
    watch(model, optimizer := sgd(model))
    train(model, optimizer, 2)
    with torch.no_grad():
        for _ in range(2):
            model.eval()(batch())
    assert seen == [(0, 1), (0, 1), (0, 1), (0, 0)]
