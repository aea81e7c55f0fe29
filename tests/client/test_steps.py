"""Step counting and phases."""

import pytest
import torch
from torch import nn

from tests.support.reference import assert_matches, reference
from tests.support.training import batch, mlp, sgd, steps_of, train


def test_layers_inputs_and_metrics_have_their_own_intervals(watch, read):
    model = mlp()
    optimizer = sgd(model)
    run = watch(model, optimizer, every=4, inputs_every=3)
    losses = train(model, optimizer, 10, run)
    for kind in ("output", "grad_output", "param", "param_grad", "update"):
        assert steps_of(read(run, kind=kind)) == [0, 4, 8]
    assert steps_of(read(run, kind="input")) == [0, 3, 6, 9]
    assert [(r["step"], r["mean"]) for r in read(run, kind="metric")] == list(enumerate(losses))


def test_between_steps_the_step_is_the_one_just_taken(watch):
    model = mlp()
    optimizer = sgd(model)
    run = watch(model, optimizer, start_step=7)
    seen = [run.step]
    for _ in range(2):
        model(batch()).sum().backward()
        seen.append(run.step)
        optimizer.step()
        with torch.no_grad():
            model(batch())
        seen.append(run.step)
    optimizer.step()
    assert [*seen, run.step] == [7, 7, 7, 8, 8, 9]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_never_mixes_into_training(watch, read, mode):
    model = mlp()
    optimizer = sgd(model)
    run = watch(model, optimizer, every=3)

    def validate(calls):
        model.eval()
        with mode():
            for call in range(calls):
                model(batch(call) + 100)
        run.log({"val/loss": 1.0})
        model.train()

    validate(1)
    train(model, optimizer, 2)
    validate(7)
    first, second = read(run, kind="input", phase="eval")
    assert (first["step"], second["step"]) == (0, 1)
    assert_matches(second, reference(*(batch(call) + 100 for call in (0, 3, 6))))
    assert read(run, layer="2", kind="output", phase="eval")[1]["numel"] == 3 * 6 * 4
    for step, record in enumerate(read(run, kind="input", phase="train")):
        assert_matches(record, reference(batch(step)))
    assert {record["kind"] for record in read(run, phase="eval")} == {"input", "output"}
    assert [(r["step"], r["phase"]) for r in read(run, kind="metric")] == [
        (0, "train"),
        (1, "train"),
    ]


def test_training_in_eval_mode_has_steps_in_the_eval_phase(watch, read):
    model = mlp().eval()
    optimizer = sgd(model)
    run = watch(model, optimizer, every=2)
    train(model, optimizer, 3)
    assert steps_of(read(run, kind="param_grad", phase="eval")) == [0, 2]
    assert read(run, phase="train") == []


def test_without_an_optimizer_each_call_is_a_step(watch, read):
    model = mlp()
    run = watch(model, every=2)
    for step in range(5):
        model.zero_grad()
        output = model(batch(step))
        if step != 2:
            output.square().sum().backward()
    assert run.step == 4
    assert steps_of(read(run, kind="output")) == steps_of(read(run, kind="param")) == [0, 2, 4]
    assert steps_of(read(run, kind="grad_output")) == [0, 4]
    gradients = read(run, layer="0", kind="param_grad", tensor="weight")
    assert steps_of(gradients) == [0, 4]
    assert_matches(gradients[1], reference(model[0].weight.grad))
    assert read(run, kind="update") == []


def test_set_step_turns_counting_off(watch, read, client):
    model = mlp()
    optimizer = sgd(model)
    run = watch(model, optimizer)
    for step in (100, 101, 110):
        run.set_step(step)
        train(model, optimizer, 2, run)
        assert run.step == step
    assert [(r["step"], r["numel"]) for r in read(run, layer="", kind="output")] == [
        (100, 48),
        (110, 48),
    ]
    assert steps_of(read(run, kind="metric")) == [100, 101, 110]
    assert client.run(run.id)["last_step"] == 110


@pytest.mark.parametrize("wrong", [-1, 1.5, "3", None])
def test_set_step_takes_only_a_step(watch, wrong):
    with pytest.raises((TypeError, ValueError), match="step"):
        watch(mlp()).set_step(wrong)


def test_two_models_and_two_optimizers(watch, read, client):
    generator, critic = nn.Linear(8, 8), mlp()
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=0.01)
    generator_optimizer = sgd(generator)
    models = {"g": generator, "d": critic}
    run = watch(models, [critic_optimizer, generator_optimizer], every=1)
    for step in range(3):
        critic_optimizer.zero_grad()
        (critic(generator(batch(step)).detach()).mean() - critic(batch(9)).mean()).backward()
        critic_gradient = critic[0].weight.grad.clone()
        critic_optimizer.step()
        generator_optimizer.zero_grad()
        (-critic(generator(batch(step))).mean()).backward()
        generator_optimizer.step()
    assert {record["layer"] for record in read(run)} == {"g", "d", "d.0", "d.1", "d.2"}
    gradients = read(run, layer="d.0", kind="param_grad", tensor="weight")
    assert steps_of(gradients) == [0, 1, 2]
    assert_matches(gradients[2], reference(critic_gradient))
    assert all(record["ratio"] > 0 for record in read(run, kind="update", tensor="weight"))
    assert client.steps(run.id)[0]["learning_rates"] == [0.01, 0.1]


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure_gives_the_gradient_of_its_first_evaluation(watch, read, by_keyword):
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    run = watch(model, optimizer, every=1)
    gradients = []

    def closure():
        optimizer.zero_grad()
        loss = model(batch()).square().mean()
        loss.backward()
        gradients.append(model[0].weight.grad.clone())
        return loss

    for _ in range(2):
        gradients.clear()
        before = model[0].weight.detach().clone()
        optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
    assert run.step == 1
    assert len(gradients) > 1
    weight = {"layer": "0", "tensor": "weight", "min_step": 1}
    assert_matches(*read(run, kind="param_grad", **weight), reference(gradients[0]))
    assert_matches(*read(run, kind="update", **weight), reference(model[0].weight - before))


def test_an_optimizer_that_calls_its_parents_step_takes_one_step(watch, read):
    class Halving(torch.optim.SGD):
        def step(self, closure=None):
            super().step()
            for parameter in self.param_groups[0]["params"]:
                parameter.data /= 2

    model = mlp()
    sgd(model)
    optimizer = Halving(model.parameters(), lr=0.0)
    run = watch(model, optimizer, every=1)
    train(model, optimizer, 3)
    updates = read(run, layer="0", kind="update", tensor="weight")
    assert [(r["step"], round(r["ratio"], 4)) for r in updates] == [(0, 0.5), (1, 0.5), (2, 0.5)]


def test_counting_goes_on_after_a_pass_or_an_update_raises(watch, read):
    model = mlp()
    optimizer = sgd(model)
    run = watch(model, optimizer, every=1)
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(2, 3))
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    train(model, optimizer, 3)
    assert steps_of(read(run, kind="update")) == [0, 1, 2]


def test_the_learning_rate_comes_with_each_sampled_step(watch, client):
    model = mlp()
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 1.0}]
    optimizer = torch.optim.SGD(groups, lr=torch.tensor(0.5))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    run = watch(model, optimizer, every=2)
    for _ in range(5):
        train(model, optimizer, 1)
        schedule.step()
    assert run.flush()
    rates = {step["step"]: step["learning_rates"] for step in client.steps(run.id)}
    assert rates == {0: [0.5, 1], 2: [0.125, 0.25], 4: [0.03125, 0.0625]}


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_calling_forward_directly_gives_what_can_be_measured(watch, read, client, has_optimizer):
    model = mlp()
    optimizer = sgd(model)
    run = watch(model, optimizer if has_optimizer else None, every=2)
    train(model.forward, optimizer, 5)
    for kind in ("output", "grad_output", "param_grad"):
        records = read(run, layer="2", kind=kind)
        assert steps_of(records) == [0, 2, 4]
    assert {record["numel"] for record in records} == {4, 64}
    assert [layer["name"] for layer in client.layers(run.id) if layer["order"] is None] == [""]


def test_a_resumed_run_reads_as_one_history(watch, read, client):
    model = mlp()
    optimizer = sgd(model)
    with watch(model, optimizer, id="resumed ✓?#%", name="first", tags=["a"]) as first:
        for _ in range(8):
            train(model, optimizer, 1)
            first.log(value=1)
    second = watch(model, optimizer, id=first.id, start_step=5, tags=["b"], config={"x": 1})
    for _ in range(2):
        train(model, optimizer, 1)
        second.log(value=2)
    history = [(r["step"], r["attempt"], r["mean"]) for r in read(second, kind="metric")]
    assert history == [*((step, 0, 1) for step in range(5)), (5, 1, 2), (6, 1, 2)]
    assert steps_of(read(second, kind="metric", attempt=0)) == list(range(8))
    expected = {
        "name": "first",
        "attempt": 1,
        "last_step": 6,
        "state": "running",
        "tags": ["a", "b"],
    }
    assert client.run(first.id).items() >= (expected | {"config": {"x": 1}}).items()


def test_a_name_never_joins_runs_and_the_environment_can_give_the_id(watch, monkeypatch):
    assert watch(mlp(), name="same").id != watch(mlp(), name="same").id
    monkeypatch.setenv("LAYERWATCH_RUN_ID", "from-the-environment")
    assert watch(mlp()).id == "from-the-environment"
    assert watch(mlp(), id="given").id == "given"


def test_an_optimizer_that_never_steps_gives_a_warning(watch, notices):
    model = nn.Linear(8, 1)
    watch(model, sgd(model), start_step=1)
    for _ in range(1500):
        model(batch())
    (warning,) = notices.warnings
    assert "1000 training passes without an optimizer step" in warning


def test_an_optimizer_of_another_model_gives_no_false_update(watch, read, client):
    model = mlp()
    optimizer = torch.optim.SGD([parameter.detach().clone() for parameter in model.parameters()])
    run = watch(model, optimizer)
    train(model, optimizer, 1)
    assert (len(read(run, kind="param")), read(run, kind="update")) == (4, [])
    assert client.run(run.id)["skipped"] == {"the optimizer holds other tensors": 4}


def test_a_parameter_left_out_of_the_optimizer_does_not_move(watch, read):
    model = mlp()
    optimizer = sgd(model[0])
    run = watch(model, optimizer)
    train(model, optimizer, 1)
    assert [record["ratio"] for record in read(run, layer="2", kind="update")] == [0, 0]
