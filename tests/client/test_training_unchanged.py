"""The promise that watching does no harm."""

import gc
import pickle
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

from layerwatch._kernels import choice
from layerwatch._kernels.cpu import NumbaKernel
from layerwatch._recording.buffer import RecordBuffer
from tests.support.reference import assert_matches, reference
from tests.support.training import (
    Apply,
    Residual,
    assert_training_unchanged,
    batch,
    convolutional,
    finish,
    mlp,
    script,
    sgd,
    sites_of,
    steps_of,
    three_steps,
    train,
)

ALL_KINDS = ["input", "output", "grad_input", "grad_output", "param", "param_grad", "update"]


@pytest.mark.parametrize("kernel", ["numba", "torch"])
@pytest.mark.parametrize("kinds", [None, ALL_KINDS])
@pytest.mark.parametrize("build", [convolutional, lambda: Residual(dropout=0.3)])
def test_training_is_bit_identical(watch, read, monkeypatch, build, kinds, kernel):
    if kernel == "torch":
        monkeypatch.delitem(choice.FUSED, "cpu")
    run = assert_training_unchanged(
        watch, build, three_steps, lambda m: torch.optim.AdamW(m.parameters()), kinds=kinds
    )
    assert steps_of(read(run, kind="grad_output")) == [0, 1, 2]


def test_the_first_watch_of_a_process_leaves_random_states_and_settings_alone(server):
    source = """
        import random, sys, numpy, torch
        def state():
            return (
                random.getstate(), repr(numpy.random.get_state()[1:]),
                torch.get_rng_state().tolist(), torch.get_num_threads(),
                torch.are_deterministic_algorithms_enabled(),
                torch.is_grad_enabled(), torch.get_default_dtype(), numpy.geterr(),
            )
        torch.use_deterministic_algorithms(True)
        model = torch.nn.Linear(3000, 3)
        before = state()
        import layerwatch
        with layerwatch.watch(model, server=sys.argv[1]) as run:
            model(torch.ones(2, 3000)).sum().backward()
            assert run.flush()
        assert layerwatch.Client(sys.argv[2]).records(run.id)
        assert state() == before
    """
    assert finish(script(source, server.address, server.url)) == ("", "")


def test_reading_runs_no_parametrization(watch, read):
    def build():
        return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)))

    run = assert_training_unchanged(watch, build, three_steps)
    assert sites_of(read(run, kind="output")) == {("", "output"), ("0", "output")}
    assert ("0.parametrizations.weight", "param") in sites_of(read(run))


def test_an_in_place_layer_is_measured_on_both_sides(watch, read):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True))
    hidden = model[0](batch()).detach()
    run = watch(model, kinds=ALL_KINDS)
    model(batch()).sum().backward()
    assert_matches(*read(run, layer="1", kind="input"), reference(hidden))
    assert_matches(*read(run, layer="0", kind="output"), reference(hidden))
    assert_matches(*read(run, layer="1", kind="output"), reference(hidden.relu()))
    assert_matches(*read(run, layer="0", kind="grad_output"), reference(hidden > 0))
    assert_matches(*read(run, layer="1", kind="grad_output"), reference(torch.ones(48)))


def test_a_view_whose_base_changed_in_place_does_not_crash(server, client):
    source = """
        import sys, torch, layerwatch
        class Stale(torch.nn.Linear):
            def forward(self, x):
                base = super().forward(x)
                view = base[0]
                base.mul_(2)
                return view
        model = Stale(3, 3)
        with layerwatch.watch(model, server=sys.argv[1]) as run:
            (5 * model(torch.ones(2, 3))).sum().backward()
        print(run.id)
    """
    run_id = finish(script(source, server.address))[0].strip()
    assert [r["mean"] for r in client.records(run_id, kind="grad_output")] == [5]


def test_a_view_changed_in_place_has_no_gradient_record_but_a_reason(watch, read, client):
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.Unflatten(1, (2, 4)), nn.ReLU(inplace=True))

    run = assert_training_unchanged(watch, build, three_steps)
    assert sites_of(read(run, kind="grad_output")) == {("0", "grad_output"), ("2", "grad_output")}
    ((skip),) = client.run(run.id)["skips"]
    assert (skip["layer"], skip["kind"]) == ("1", "grad_output")
    assert "changed in place" in skip["reason"]


def test_a_leaf_gets_each_gradient_once_and_keeps_no_hook(watch, read):
    model, leaf = nn.Identity(), batch().requires_grad_()
    with watch(model, every=1) as run:
        for scale in (1, 2, 3):
            (scale * model(leaf)).sum().backward()
        assert [(r["mean"], r["numel"]) for r in read(run, kind="grad_output")] == [
            (scale, 48) for scale in (1, 2, 3)
        ]
    assert not leaf._backward_hooks


def test_a_gradient_penalty_counts_only_the_losss_gradient(watch, read):
    def loop(model, optimizer):
        x = batch().requires_grad_()
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        (3 * output.sum() + slope.square().sum()).backward()
        optimizer.step()
        return slope

    run = assert_training_unchanged(watch, Residual, loop)
    assert_matches(*read(run, layer="head", kind="grad_output"), reference(torch.full((24,), 3)))


def selective():
    saved_operators = [torch.ops.aten.addmm.default]
    return checkpoint.create_selective_checkpoint_contexts(saved_operators)


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": selective},
}


@pytest.mark.parametrize("kernel", ["numba", "torch"])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("form", CHECKPOINTS)
def test_checkpointing_counts_each_call_once(watch, read, monkeypatch, form, whole, kernel):
    if kernel == "torch":
        monkeypatch.delitem(choice.FUSED, "cpu")

    def wrap(module):
        return lambda x: checkpoint.checkpoint(module, x, **CHECKPOINTS[form])

    class Checkpointed(Residual):
        def forward(self, x):
            for block in self.blocks:
                x = (block if whole else wrap(block))(x)
            return self.head(x)

    def inputs(step):
        return batch(step).requires_grad_()

    def loop(model, optimizer):
        return train(wrap(model) if whole else model, optimizer, 3, inputs=inputs)

    run = assert_training_unchanged(watch, lambda: Checkpointed(dropout=0.2), loop)
    plain = assert_training_unchanged(watch, lambda: Residual(dropout=0.2), three_steps)

    def summary(run):
        return {
            (r["step"], r["layer"], r["kind"], r["tensor"]): (r["numel"], r["l2"])
            for r in read(run)
        }

    assert summary(run) == summary(plain)


def test_the_transformer_fast_path_stays_within_rounding(watch, read):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    x, padding = batch(shape=(2, 5, 8)), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        expected = model(x, src_key_padding_mask=padding)
        run = watch(model)
        torch.testing.assert_close(model(x, src_key_padding_mask=padding), expected)
    assert read(run, layer="layers.1.linear2", kind="output")[0]["numel"] == 8 * 8


def test_no_activation_or_model_outlives_its_use(watch):
    model = Residual()
    optimizer = sgd(model)
    activations = []
    for module in model.modules():
        module.register_forward_hook(
            lambda m, args, output: activations.append(weakref.ref(output))
        )
    run = watch(model, optimizer, every=1, kinds=ALL_KINDS)
    gc.collect()
    gc.disable()
    try:
        train(model, optimizer, 2, run)
        with torch.no_grad():
            model(batch())
        assert activations
        assert not any(reference() is not None for reference in activations)
    finally:
        gc.enable()
    weight = weakref.ref(model.head.weight)
    del model, optimizer, module
    gc.collect()
    assert weight() is None


def hook_tables(model):
    return [
        {
            name: (dict(table), dict(vars(table)))
            for name, table in vars(m).items()
            if "hooks" in name and isinstance(table, dict)
        }
        for m in model.modules()
    ]


def test_closing_removes_our_hooks_and_no_one_elses(watch, read):
    model = mlp()
    optimizer = sgd(model)
    calls = []
    model[0].register_forward_hook(lambda *_: calls.append("module"))
    optimizer.register_step_post_hook(lambda *_: calls.append("optimizer"))
    before = hook_tables(model)
    run = watch(model, optimizer, every=1)
    pending = model(batch()).sum()
    run.close()
    run.close()
    pending.backward()
    train(model, optimizer, 1)
    assert hook_tables(model) == before
    assert (
        len(optimizer._optimizer_step_pre_hooks),
        len(optimizer._optimizer_step_post_hooks),
    ) == (0, 1)
    assert calls == ["module", "module", "optimizer"]
    assert {record["kind"] for record in read(run)} == {"input", "output"}


def test_a_second_watch_closes_the_first(watch, read, client):
    model, other = mlp(), mlp()
    optimizer = sgd(model)
    first, bystander = watch(model, optimizer), watch(other)
    train(model, optimizer, 2)
    second = watch(model, optimizer)
    train(model, optimizer, 3)
    assert steps_of(read(first)) == [0, 1]
    assert steps_of(read(second)) == [0, 1, 2]
    assert bystander.flush()
    states = [client.run(run.id)["state"] for run in (first, second, bystander)]
    assert states == ["finished", "running", "running"]


def test_a_run_on_a_submodule_coexists_with_one_on_the_model(watch, read):
    model = Residual()
    outer, inner = watch(model), watch(model.blocks[0])
    model(batch())
    inner.close()
    assert b"layerwatch" not in pickle.dumps(model)
    assert (
        read(outer, layer="blocks.0.fc", kind="output")[0]["l2"]
        == read(inner, layer="fc", kind="output")[0]["l2"]
    )


def test_closed_runs_leave_no_thread(watch):
    before = set(threading.enumerate())
    for _ in range(3):
        watch(mlp()).close()
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (NumbaKernel, "try_scan"),
        (NumbaKernel, "_scan_spans"),
        (NumbaKernel, "gather"),
        (NumbaKernel, "collect"),
        (RecordBuffer, "to_parts"),
    ],
)
def test_an_internal_error_warns_once_and_never_reaches_the_loop(
    watch, client, notices, monkeypatch, owner, method
):
    def broken(*args):
        raise MemoryError("planted")

    monkeypatch.setattr(owner, method, broken)
    with warnings.catch_warnings(action="error"):
        run = assert_training_unchanged(watch, mlp, three_steps)
        run.log(loss=torch.ones(1))
        assert run.flush()
    (error,) = notices.errors
    assert "planted" in error
    notices.errors.clear()
    stored = client.run(run.id)
    assert (stored["skipped"] | stored["dropped"])["internal error"] > 0


def test_ctrl_c_inside_a_hook_reaches_the_program(watch, read, monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    model = mlp()
    optimizer = sgd(model)
    run = watch(model, optimizer, every=1)
    with monkeypatch.context() as patch:
        patch.setattr(NumbaKernel, "try_scan", interrupted)
        with pytest.raises(KeyboardInterrupt):
            model(batch())
    train(model, optimizer, 2)
    assert steps_of(read(run, kind="output")) == [0, 1]


def test_a_default_device_or_dtype_does_not_reach_layerwatchs_own_tensors(watch, read):
    model, x = Apply(torch.tanh), batch()
    with torch.device("meta"):
        run = watch(model)
        model(x)
    assert_matches(*read(run, kind="output"), reference(x.tanh()))


def test_direct_calls_report_after_ctrl_c_in_an_unsampled_pass(watch, read):
    def interrupted(x):
        raise KeyboardInterrupt

    model = nn.Sequential(nn.Linear(8, 8), Apply(interrupted))
    optimizer = sgd(model)
    run = watch(model, optimizer, every=2, start_step=1)
    with pytest.raises(KeyboardInterrupt):
        model(batch())
    train(model[0], optimizer, 4)
    assert steps_of(read(run, kind="output")) == [2, 4]
