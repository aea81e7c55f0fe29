"""`torch.compile`, with the real inductor backend unless a test is only about tracing."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from transformers import GPT2Config, GPT2LMHeadModel

from tests.support.marks import full
from tests.support.training import Apply, Residual, batch, mlp, sgd, sites_of, steps_of, train

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    # The serial compiler leaves no pool of worker processes behind.
    with torch._inductor.config.patch(compile_threads=1):
        yield
    counters.clear()


def whole(model, **options):
    return torch.compile(model, fullgraph=True, **options)


def each_block(model, **options):
    for block in model.blocks:
        block.compile(fullgraph=True, **options)
    return model


def inside_a_function(model, **options):
    return torch.compile(lambda x: model(x), fullgraph=True, **options)


def with_gradient(step):
    return batch(step).requires_grad_()


def by_key(records):
    return {(r["step"], r["phase"], r["layer"], r["kind"], r["tensor"]): r for r in records}


def assert_same_records(actual, expected):
    actual, expected = by_key(actual), by_key(expected)
    assert sorted(actual) == sorted(expected)
    for key, record in expected.items():
        assert actual[key]["numel"] == record["numel"], key
        assert actual[key]["l2"] == pytest.approx(record["l2"], rel=1e-3, abs=1e-6), key


def graphs():
    return counters["stats"]["unique_graphs"]


def compare_with_eager(watch, read, model, compile, loop, has_optimizer=True, **options):
    """The records are those of eager mode, from at most twice the graphs of an unwatched model."""
    eager, bare = copy.deepcopy(model), copy.deepcopy(model)
    expected_results = loop(compile(bare), sgd(bare))
    bare_graphs = graphs()
    torch.compiler.reset()
    counters.clear()

    runs = []
    for each, wrap in ((eager, lambda same: same), (model, compile)):
        optimizer = sgd(each)
        runs.append(watch(each, optimizer if has_optimizer else None, every=3, **options))
        torch.testing.assert_close(loop(wrap(each), optimizer), expected_results)
    assert 0 < graphs() <= 2 * bare_graphs
    assert_same_records(read(runs[1]), read(runs[0]))
    return read(runs[1])


def seven_steps(model, optimizer):
    return train(model, optimizer, 7, inputs=with_gradient)


@pytest.mark.parametrize("compile", [whole, *full(each_block, inside_a_function)])
def test_inductor(watch, read, notices, compile):
    records = compare_with_eager(
        watch, read, Residual(depth=10 if compile is each_block else 2), compile, seven_steps
    )
    assert steps_of(r for r in records if r["kind"] == "grad_output") == [0, 3, 6]
    assert steps_of(r for r in records if r["kind"] == "input") == list(range(7))
    assert not counters["graph_break"]
    assert notices.warnings == []


def traced(compile):
    return lambda model: compile(model, backend="aot_eager")


@pytest.mark.parametrize("compile", [whole, *full(each_block)])
def test_a_sweeps_trials_share_their_graphs(watch, read, compile):
    graphs = []
    for _ in range(3):
        run = watch(model := Residual(), optimizer := sgd(model), every=2)
        train(traced(compile)(model), optimizer, 5, inputs=with_gradient)
        graphs.append(counters["stats"]["unique_graphs"])
        assert steps_of(read(run, layer="blocks.1.fc", kind="grad_output")) == [0, 2, 4]
    assert graphs == graphs[:1] * 3


@pytest.mark.parametrize("compile", [whole, inside_a_function])
def test_a_sequential_with_in_place_layers_and_all_kinds(watch, read, compile):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))
    kinds = ["input", "output", "grad_output", "param_grad"]
    compare_with_eager(watch, read, model, traced(compile), seven_steps, kinds=kinds)


@pytest.mark.parametrize("compile", [whole, each_block, inside_a_function])
def test_without_an_optimizer(watch, read, compile):
    compare_with_eager(watch, read, Residual(), traced(compile), seven_steps, has_optimizer=False)


@pytest.mark.parametrize("compile", [each_block, *full(whole, inside_a_function)])
def test_validation_and_accumulation(watch, read, compile):
    model = Residual()

    def loop(call, optimizer):
        module = getattr(call, "module", call)
        for step in range(4):
            call(with_gradient(9)).sum().backward()
            train(call, optimizer, 1, inputs=with_gradient)
            module.eval()
            with torch.no_grad():
                outputs = [call(batch(index)) for index in range(step + 3)]
            module.train()
        return outputs

    def wrap(module):
        compiled = traced(compile)(module)
        if not isinstance(compiled, nn.Module):
            compiled.module = module
        return compiled

    records = compare_with_eager(watch, read, model, wrap, loop)
    assert steps_of(r for r in records if r["phase"] == "eval") == [0, 1, 2, 3]


@pytest.mark.parametrize("compile", [whole, *full(each_block)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(watch, read, compile, reentrant):
    class Checkpointed(Residual):
        def forward(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return self.head(x)

    compare_with_eager(watch, read, Checkpointed(), traced(compile), seven_steps)


def test_graph_breaks_in_the_model(watch, read):
    def broken(x):
        torch._dynamo.graph_break()
        return x.tanh()

    model = Residual()
    model.blocks[0].act = Apply(broken)
    compile = lambda module: torch.compile(module, backend="aot_eager")  # noqa: E731
    compare_with_eager(watch, read, model, compile, seven_steps)


@pytest.mark.full
@pytest.mark.newest
def test_changing_shapes(watch, read):
    def loop(model, optimizer):
        return train(model, optimizer, 7, inputs=lambda step: batch(step, (2 + step, 8)))

    compare_with_eager(watch, read, Residual(), traced(whole), loop)


@pytest.mark.full
def test_a_transformers_model(watch, read):
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, **no_dropout)
    ids = torch.randint(50, (2, 7))

    def loop(model, optimizer):
        return train(lambda _: model(input_ids=ids, labels=ids).loss, optimizer, 4)

    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    compare_with_eager(watch, read, model, traced(inside_keywords), loop)


def inside_keywords(model, **options):
    return torch.compile(lambda **inputs: model(**inputs), fullgraph=True, **options)


def test_watching_the_compiled_wrapper_gives_the_original_names(watch, read):
    model = traced(whole)(Residual())
    optimizer = sgd(model)
    run = watch(model, optimizer)
    train(model, optimizer, 1)
    assert {("", "input"), ("blocks.1.fc", "grad_output"), ("head", "update")} <= sites_of(
        read(run)
    )


@pytest.mark.parametrize("compile", [whole, *full(each_block, inside_a_function)])
def test_a_model_that_has_already_run_compiled_gives_one_warning(watch, read, notices, compile):
    model = Residual()
    compiled, optimizer = traced(compile)(model), sgd(model)
    train(compiled, optimizer, 1, inputs=with_gradient)
    run = watch(model, optimizer, every=1)
    train(compiled, optimizer, 3, inputs=with_gradient)
    (warning,) = notices.warnings
    assert "torch.compiler.reset()" in warning
    torch.compiler.reset()
    train(compiled, optimizer, 1, inputs=with_gradient)
    assert steps_of(read(run, layer="blocks.0.fc", kind="grad_output")) == [3]


def test_a_compiled_optimizer_and_a_log_inside_the_graph(watch, read):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    run = watch(model, optimizer, every=2)

    @torch.compile(backend="aot_eager")
    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss)

    for number in range(5):
        step(batch(number))
    assert steps_of(read(run, kind="metric")) == list(range(5))
    assert (
        steps_of(read(run, kind="update")) == steps_of(read(run, kind="grad_output")) == [0, 2, 4]
    )


def test_a_step_that_follows_a_skipped_one_is_sampled(watch, read):
    model, scaler = Residual(), torch.amp.GradScaler("cpu")
    optimizer, compiled = sgd(model), traced(inside_a_function)(model)
    run = watch(model, optimizer, scaler=scaler, every=3)
    for step in range(7):
        scaler.scale(compiled(batch()).sum() * (1e38 if step == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert steps_of(read(run, layer="head", kind="grad_output")) == [0, 3, 6]


def test_layers_inside_control_flow_are_passed_by(watch, read, client):
    class Branching(Residual):
        def forward(self, x):
            return self.head(torch.cond(x.sum() > 0, self.blocks[0], self.blocks[1], (x,)))

    model = Branching()
    optimizer = sgd(model)
    run = watch(model, optimizer)
    train(traced(whole)(model), optimizer, 2)
    assert sites_of(read(run, kind="grad_output")) == {("head", "grad_output")}
    assert list(client.run(run.id)["skipped"]) == [
        "inside compiled control flow, such as torch.cond"
    ]


@pytest.mark.parametrize("compile", [each_block, whole])
def test_an_unwatched_copy_does_not_lend_its_graph(watch, read, notices, compile):
    model = Residual()
    average, optimizer = copy.deepcopy(model), sgd(model)
    run = watch(model, optimizer, every=2)
    compiled_average, compiled = traced(compile)(average), traced(compile)(model)
    for _ in range(5):
        train(compiled_average, sgd(average), 1, inputs=with_gradient)
        train(compiled, optimizer, 1, inputs=with_gradient)
    records = read(run, layer="blocks.1.fc", kind="grad_output")
    assert [(r["step"], r["numel"]) for r in records] == [(0, 48), (2, 48), (4, 48)]
    assert notices.warnings == []
    assert torch._dynamo.config.skip_nnmodule_hook_guards


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_a_program_that_uses_all_of_its_recompile_limit_still_runs(watch, read, limit):
    def loop(model, optimizer):
        compiled = each_block(model, backend="aot_eager", dynamic=False)
        train(
            compiled,
            optimizer,
            4 * limit,
            inputs=lambda n: batch(n, (2 + n % limit, 8)).requires_grad_(),
        )

    with torch._dynamo.config.patch(recompile_limit=limit):
        loop(model := Residual(), sgd(model))
        assert graphs() == limit
        torch.compiler.reset()
        run = watch(model := Residual(), optimizer := sgd(model), every=limit + 1)
        loop(model, optimizer)
        assert torch._dynamo.config.recompile_limit == limit
        # The program's own limit still holds.
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):  # noqa: PT012
            for rows in range(20, 24):
                model(batch(0, (rows, 8)).requires_grad_())
    expected = list(range(0, 4 * limit, limit + 1))
    assert steps_of(read(run, layer="blocks.1.fc", kind="grad_output")) == expected


def test_a_program_that_forbids_recompiling_runs(watch, read):
    with torch._dynamo.config.patch(error_on_recompile=True):
        run = watch(model := Residual(), optimizer := sgd(model), every=2)
        train(traced(whole)(model), optimizer, 5)
    assert steps_of(read(run, layer="head", kind="grad_output")) == [0, 2, 4]


def test_sampling_that_a_forbidden_graph_would_need_is_listed(watch, client):
    run = watch(model := Residual(), optimizer := sgd(model), every=4)
    train(compiled := traced(whole)(model), optimizer, 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        train(compiled, optimizer, 4)
    run.close()
    assert list(client.run(run.id)["skipped"]) == [
        "compiled once, and the program forbids the graph that reports"
    ]


@pytest.mark.parametrize("backend", ["aot_eager", *full("inductor")])
def test_an_unused_branch_with_dropout_shifts_no_random_number(watch, read, client, backend):
    class Auxiliary(Residual):
        def forward(self, x):
            self.blocks[0](x)
            return self.head(self.blocks[1](x))

    def losses(watch):
        torch.compiler.reset()
        torch.manual_seed(0)
        run = watch(model := Auxiliary(dropout=0.5), optimizer := sgd(model), every=2)
        return run, train(whole(model, backend=backend), optimizer, 4)

    _, expected = losses(lambda *args, **options: None)
    run, found = losses(watch)
    torch.testing.assert_close(found, expected)
    assert steps_of(read(run, layer="blocks.1.drop", kind="output")) == [0, 2]
    assert "unused in its compiled graph" in client.run(run.id)["skipped"]


def test_an_object_in_a_compiled_call_is_listed(watch, read, client):
    class Graph:
        def __init__(self, x):
            self.x = x

    model = nn.Sequential(Apply(lambda graph: graph.x), nn.Linear(8, 2))
    run = watch(model, optimizer := sgd(model))
    train(traced(whole)(model), optimizer, 2, inputs=lambda step: Graph(batch(step)))
    assert steps_of(read(run, layer="1", kind="grad_output")) == [0]
    assert list(client.run(run.id)["skipped"]) == [
        "object whose attributes torch.compile does not show"
    ]


def test_a_reference_pass_inside_graphs_leads_its_step(watch, read):
    def loop(model, optimizer):
        for step in range(7):
            with torch.no_grad():
                output = model(batch(step))
            train(model, optimizer, 1, inputs=lambda _, step=step: batch(step))
        return output

    records = compare_with_eager(watch, read, Residual(), traced(inside_a_function), loop)
    assert {r["numel"] for r in records if r["layer"] == "head" and r["kind"] == "output"} == {48}


def test_a_pass_without_gradients_stays_in_the_step_just_taken(watch, read):
    def loop(model, optimizer):
        for _ in range(4):
            train(model, optimizer, 1)
            with torch.no_grad():
                output = model(batch())
        return output

    compare_with_eager(watch, read, Residual(), traced(inside_a_function), loop)


@pytest.mark.parametrize("is_model_compiled", [True, False])
def test_a_backward_pass_inside_a_compiled_function_compiles_no_hook(watch, is_model_compiled):
    model = mlp()
    watch(model, optimizer := sgd(model), every=2)
    forward = model if is_model_compiled else torch.compiler.disable(lambda x: model(x))

    @torch.compile(backend="eager")
    def step(x):
        forward(x.requires_grad_()).square().mean().backward()

    frames = torch._dynamo.convert_frame
    with mock.patch.object(frames, "_compile", wraps=frames._compile) as spy:
        for number in range(3):
            step(batch(number))
            optimizer.step()
    traced_files = {call.args[0].co_filename for call in spy.call_args_list}
    assert __file__ in traced_files
    assert not [name for name in traced_files if "/layerwatch/_" in name]
