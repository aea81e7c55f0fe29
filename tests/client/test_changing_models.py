"""Models that change while they are watched, and those that are not called in the usual way."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from stable_baselines3 import PPO
from torch import nn
from torch.nn import functional

import layerwatch
from tests.support.reference import assert_matches, reference
from tests.support.training import Apply, Residual, batch, mlp, sgd, steps_of, train


def layers_of(client, run):
    assert run.flush()
    return {layer["name"]: layer for layer in client.layers(run.id)}


def test_a_replaced_head_is_recorded_and_described(watch, read, client, notices):
    run = watch(model := mlp(), optimizer := sgd(model), every=2)
    train(model, optimizer, 3)
    model[2] = nn.Sequential(nn.Linear(16, 5), nn.Tanh())
    train(model, sgd(model), 4)
    assert [r["numel"] for r in read(run, layer="2", kind="output")] == [24, 24, 30, 30]
    for kind in ("output", "grad_output", "param_grad", "update"):
        assert steps_of(read(run, layer="2.0", kind=kind)) == [4, 6]
    layers = layers_of(client, run)
    assert (layers["2"]["type"], layers["2"]["parameters"]) == ("Sequential", [])
    assert layers["2.0"]["parameters"][0]["shape"] == [5, 16]
    assert layers[""]["outputs"][0]["shape"] == [6, 5]
    assert [layers[name]["order"] for name in ("0", "1", "2.0", "2.1", "2", "")] == list(range(6))
    assert (notices.warnings, client.run(run.id)["skipped"], client.alerts(run.id)) == ([], {}, [])


def test_adapters_that_come_later_follow_the_patterns(watch, read):
    model = Residual()
    norms = layerwatch.Statistic(torch.norm, "norm", layers=nn.Linear)
    run = watch(model, sgd(model), every=1, layers="blocks.1.*", statistics=norms)
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["fc"]), model)
    train(model, sgd(model), 2)
    outputs = {record["layer"] for record in read(run, kind="output")}
    assert {"blocks.1.fc", "blocks.1.fc.base_layer", "blocks.1.fc.lora_A.default"} <= outputs
    assert not any(name.startswith("blocks.0") for name in outputs)
    assert read(run, layer="blocks.0.fc.lora_B.default", kind="statistic")


def test_a_removed_layer_loses_its_hooks_and_keeps_its_records(watch, read, client):
    run = watch(model := Residual(), optimizer := sgd(model), every=1)
    train(model, optimizer, 2)
    removed = model.blocks.pop(1)
    train(model, optimizer, 2)
    assert not removed._forward_hooks
    assert steps_of(read(run, layer="blocks.1.fc")) == [0, 1]
    assert layers_of(client, run)["blocks.1.fc"]["kinds"] == []
    assert len(run.dataframe("blocks.1.fc", "output")) == 2


def test_a_parameters_new_shape_is_described(watch, client):
    run = watch(model := nn.Linear(8, 4, bias=False), optimizer := sgd(model), every=1)
    train(model, optimizer, 1)
    model.weight = nn.Parameter(torch.randn(7, 8))
    train(model, sgd(model), 2)
    described = layers_of(client, run)[""]
    assert (described["parameters"][0]["shape"], described["outputs"][0]["shape"]) == (
        [7, 8],
        [6, 7],
    )


def test_a_change_through_data_between_two_layers_is_measured(watch, read):
    class Rescaling(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Identity()

        def forward(self, x):
            hidden = self.first(x)
            hidden.data.mul_(100)
            return self.second(hidden)

    run = watch(model := Rescaling(), every=1)
    outputs = [model(batch(step)) for step in range(3)]
    for record, output in zip(read(run, layer="second", kind="output"), outputs, strict=True):
        assert_matches(record, reference(output))


def test_swapping_tensors_works_while_watched_and_after(watch):
    model = nn.ModuleDict({"used": mlp(), "unused": mlp()})
    run = watch(model, optimizer := sgd(model), every=1, checks=layerwatch.checks.nan_guard())
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for _ in range(2):
            train(model["used"], optimizer, 3)
            saved = {name: value + 1 for name, value in model.state_dict().items()}
            model.load_state_dict(saved)
            torch.testing.assert_close(model.state_dict(), saved)
            run.close()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


class Plain:
    def __init__(self, x):
        self.x, self.note, self.me = x, "text", self


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


def two_graphs(x):
    from torch_geometric.data import Batch, Data

    edges = torch.tensor([[0, 1], [1, 2]])
    return Batch.from_data_list([Data(half, edges) for half in x.chunk(2)])


def mixed_graph(x):
    from torch_geometric.data import HeteroData

    graph = HeteroData()
    graph["paper"].x = x
    return graph


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (Plain, {"x.x"}),
        (Slotted, {"x.x"}),
        # PyTorch Geometric cannot be imported without TorchScript.
        pytest.param(
            two_graphs, {"x.x", "x.edge_index", "x.batch", "x.ptr"}, marks=pytest.mark.torchscript
        ),
        pytest.param(mixed_graph, {"x.paper.x"}, marks=pytest.mark.torchscript),
        (lambda x: torch.distributions.Normal(x, 1.0), {"x.loc", "x.scale"}),
    ],
)
def test_tensors_inside_an_object_are_recorded(watch, read, wrap, names):
    run = watch(model := Apply(lambda _: torch.ones(1)))
    model(wrap(batch()))
    records = {record["tensor"]: record for record in read(run, kind="input")}
    assert records.keys() == names
    assert_matches(next(r for r in records.values() if r["numel"] == 48), reference(batch()))


def test_a_head_that_a_fused_loss_uses_is_listed(watch, read, client):
    class Fused(Residual):
        def forward(self, x):
            return functional.linear(self.blocks[0](x), self.head.weight)

    run = watch(model := Fused(), optimizer := sgd(model))
    train(model, optimizer, 1)
    assert read(run, layer="head", kind="param_grad")
    assert client.run(run.id)["skipped"] == {"its weights are used, and it is never called": 1}


def test_attention_stands_for_the_projection_that_it_never_calls(watch, client):
    model = nn.TransformerEncoderLayer(8, 2, 8)
    with watch(model, optimizer := sgd(model)) as run:
        train(model, optimizer, 1)
    assert "its weights are used, and it is never called" not in client.run(run.id)["skipped"]


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 1)

    def features(self, observation):
        return self.body(observation)

    def evaluate(self, observation, action):
        observation = self.features(observation)
        return self.head(observation) * action

    def fit(self, batches, optimizer):
        for x in batches:
            self.head(self.body(x)).sum().backward()
            optimizer.step()


def test_the_arguments_of_another_method_are_the_models_inputs(watch, read):
    run = watch(model := Policy(), optimizer := sgd(model))
    train(lambda x: model.evaluate(x, action=torch.ones(6, 1)), optimizer, 3)
    assert {record["tensor"] for record in read(run, kind="input")} == {"observation", "action"}
    for step, record in enumerate(read(run, kind="input", tensor="observation")):
        assert_matches(record, reference(batch(step)))
    assert step == 2


def test_a_method_that_loops_over_the_data_gives_no_inputs(watch, read):
    run = watch(model := Policy(), optimizer := sgd(model))
    model.fit(batch(0, (3, 6, 8)), optimizer)
    assert (read(run, kind="input"), run.step) == ([], 2)


def test_layers_that_the_program_calls_by_itself_leave_the_inputs_listed(watch, client):
    with watch(model := Residual(), optimizer := sgd(model)) as run:
        train(model.head, optimizer, 1)
    assert client.run(run.id)["skipped"] == {"the program calls its layers, and never the model": 1}


def test_stable_baselines(watch, read, client):
    agent = PPO(
        "MlpPolicy", "CartPole-v1", n_steps=32, batch_size=16, n_epochs=2, seed=0, device="cpu"
    )
    run = watch(agent.policy, agent.policy.optimizer)
    agent.learn(96)
    observations = read(run, kind="input", tensor="obs", phase="train")
    assert [(r["step"], r["numel"]) for r in observations] == [(step, 64) for step in range(12)]
    assert steps_of(read(run, layer="action_net", kind="grad_output")) == [0, 10]
    assert [a["rule"] for a in client.alerts(run.id) if a["severity"] != "info"] == []
