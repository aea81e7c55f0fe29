import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

from layerwatch import check_model
from tests.support.training import Apply, Residual, batch, finish, mlp, script, sgd, train


def problems(model, inputs=None, **options):
    report = check_model(model, batch() if inputs is None else inputs, quiet=True, **options)
    return [(problem.kind, problem.layer) for problem in report.problems]


def test_the_table_has_each_layers_shape_and_statistics(capsys):
    model = mlp()
    model.add_module("[red]x", nn.Identity())
    report = check_model(model, batch(), loss=torch.sum)
    assert [row["layer"] for row in report.layers] == ["0", "1", "2", "[red]x", ""]
    hidden, row = model[0](batch()), report.layers[0]
    assert (row["shape"], row["dtype"], row["parameters"]) == ([6, 16], "float32", 144)
    expected = [hidden.mean().item(), hidden.std().item(), hidden.min().item()]
    assert [row["mean"], row["std"], row["min"]] == pytest.approx(expected, rel=1e-4)
    assert report.layers[2]["grad_rms"] == 1
    printed = capsys.readouterr().out
    assert report.ok
    assert all(text in printed for text in ("float32[6, 16]", "[red]x", "No problems."))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 8, max_norm=0.1)
        self.body = nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout())
        self.rnn = nn.GRUCell(8, 8)
        self.calls, self.seen, self.total = 0, [], torch.zeros(())
        self.tail = lambda x: self.rnn(x)

    def forward(self, ids):
        self.calls += 1
        self.total += 1
        self.seen.append(random.random() + np.random.rand())
        return self.tail(self.body(self.body(self.table(ids.add_(1)))))


def test_it_leaves_the_model_the_batch_and_the_generators_as_they_were():
    def outcome(is_checked):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        model, ids = Stateful(), torch.arange(6)
        model.rnn.bias_ih.grad = torch.ones(24)
        weights = list(model.parameters())
        if is_checked:
            assert problems(model, ids) == []
            assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
        model(ids).sum().backward()
        gradients = [each.grad for each in model.parameters()]
        return model.state_dict(), gradients, model.calls, model.seen, model.total, ids

    torch.testing.assert_close(outcome(True), outcome(False), rtol=0, atol=0)


def test_printing_draws_no_random_number():
    source = """
        import random, torch, layerwatch
        check, state = layerwatch.check_model, random.getstate()
        check(torch.nn.Linear(2, 2), torch.eye(2))
        assert random.getstate() == state
    """
    assert "No problems." in finish(script(source))[0]


def test_a_run_does_not_notice_it(offline):
    model = Residual()
    run = offline(model, optimizer := sgd(model), every=1)
    train(model, optimizer, 1)
    assert problems(model) == []
    train(model, optimizer, 1)
    assert list(run.dataframe("head", "output")[["step", "numel"]].itertuples(index=False)) == [
        (0, 24),
        (1, 24),
    ]
    assert b"layerwatch" not in pickle.dumps(model)


def test_layers_that_never_ran_and_parameters_without_gradient():
    model = Residual()
    model.spare = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    model.blocks[0].act = Apply(torch.Tensor.detach)
    model.blocks[1].norm.requires_grad_(False)
    assert problems(model) == [
        ("never_ran", "spare"),
        ("no_gradient", "blocks.0.norm"),
        ("no_gradient", "blocks.0.fc"),
    ]
    rounded = nn.Sequential(nn.Linear(8, 8), Apply(torch.round), nn.Linear(8, 4))
    assert problems(rounded) == [("no_gradient", "0")]


def stack(depth, activation=nn.ReLU, initialise=nn.init.kaiming_normal_):
    linears = [nn.Linear(64 if number else 8, 64) for number in range(depth)]
    for linear in linears:
        initialise(linear.weight)
    return nn.Sequential(*(each for linear in linears for each in (linear, activation())))


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: stack(2, initialise=nn.init.zeros_), "compute the same"),
        (lambda: stack(2, initialise=lambda w: nn.init.constant_(w, 0.1)), "compute the same"),
        (lambda: stack(4, initialise=nn.init.normal_), "scales its input by"),
        (lambda: stack(4, initialise=lambda w: nn.init.normal_(w, std=1e-4)), "scales its input"),
        (lambda: stack(3, nn.Tanh, lambda w: nn.init.normal_(w, std=2)), "saturated"),
        (lambda: stack(12, nn.Sigmoid, nn.init.xavier_normal_), "times smaller"),
        (lambda: nn.Sequential(Apply(lambda x: 255 * x), mlp()), "normalised"),
    ],
)
def test_poor_initialisation(build, said):
    (problem,) = check_model(build(), batch(), quiet=True).problems
    assert problem.kind == "poor_initialization"
    assert said in problem.message


@pytest.mark.parametrize("function", [torch.sqrt, lambda x: (1e4 * x.detach()).exp()])
def test_non_finite_values(function):
    model = nn.Sequential(nn.Linear(8, 8), Apply(function))
    assert problems(model) == [("non_finite", "1")]


def first(module):
    model = Apply(lambda x: module(x)[0])
    model.inner = module
    return model


@pytest.mark.parametrize(
    ("middle", "layer"),
    [
        (nn.Softmax(0), "1"),
        (Apply(lambda x: x - x.detach().mean(0)), "1"),
        (Apply(lambda x: x.reshape(5, -1, 8).transpose(0, 1)), "1"),
        (Apply(lambda x: x.flip(0).cumsum(0).flip(0)), "1"),
        (first(nn.LSTM(8, 8)), "1.inner"),
        (nn.TransformerEncoderLayer(8, 2, 16), "1.self_attn"),
    ],
)
def test_samples_that_leak_into_each_other(middle, layer):
    model = nn.Sequential(nn.Embedding(20, 8), middle, nn.Linear(8, 4))
    assert problems(model, torch.arange(20).view(4, 5)) == [("batch_leak", layer)]


def zero_start():
    model = Residual()
    nn.init.zeros_(model.blocks[0].fc.weight)
    nn.init.zeros_(model.head.weight)
    return model


@pytest.mark.parametrize(
    ("build", "shape", "options"),
    [
        (lambda: stack(20), (6, 8), {}),
        (lambda: nn.BatchNorm1d(8, track_running_stats=False), (6, 8), {}),
        (zero_start, (6, 8), {}),
        (lambda: nn.Sequential(mlp(), nn.Dropout(), nn.BatchNorm1d(4), nn.Softmax(1)), (4, 8), {}),
        (lambda: nn.TransformerEncoderLayer(8, 2, batch_first=True), (5, 5, 8), {}),
        (
            lambda: nn.TransformerEncoderLayer(8, 2).requires_grad_(False),
            (5, 3, 8),
            {"batch_dim": 1},
        ),
        (lambda: nn.LSTM(8, 8, 3, batch_first=True), (3, 5, 8), {}),
        (
            lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 4, 3)).bfloat16(),
            (3, 8, 9),
            {},
        ),
        pytest.param(lambda: torch.jit.script(mlp()), (6, 8), {}, marks=pytest.mark.torchscript),
        (lambda: torch.compile(mlp()), (6, 8), {}),
    ],
)
def test_sound_models_have_no_problems(build, shape, options):
    model = build()
    inputs = batch(0, shape).to(next(model.parameters()).dtype)
    report = check_model(model, inputs, quiet=True, **options)
    assert (report.problems, report.notes) == ([], [])


def test_a_language_model_with_keywords_and_its_own_loss():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2))
    ids = torch.randint(50, (3, 7))
    inputs = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    assert problems(model, inputs, loss=lambda output: output.loss) == []


@pytest.mark.parametrize("inputs", [batch()[:1], torch.ones(3, 8)])
def test_it_says_when_leaks_cannot_be_tested(inputs):
    assert "were not tested" in str(check_model(mlp(), inputs, quiet=True))


def test_an_error_names_the_layer_and_restores_the_model():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(7, 4))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="last layer to begin was `1`"):
        check_model(model, batch())
    torch.testing.assert_close(model.state_dict(), before)
    assert not model._forward_hooks


def test_no_real_parameter_gets_a_gradient():
    model, head = Apply(lambda x: x @ model.pair[0] + model.pair[1]), nn.Linear(4, 1)
    model.pair = model.a, model.b = nn.Parameter(batch(1, (8, 4))), nn.Parameter(torch.ones(4))
    real = [*model.parameters(), *head.parameters()]
    assert problems(model, loss=lambda output: head(output).sum() + real[0].sum()) == []
    assert [(each.grad, each.requires_grad) for each in real] == [(None, True)] * 4


def test_masks_lengths_and_packed_batches_are_no_leak():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert (
        problems(layer, (batch(0, (6, 6, 8)), nn.Transformer.generate_square_subsequent_mask(6)))
        == []
    )
    rnn, lengths = nn.GRU(8, 4), torch.tensor([6, 4, 3, 2])
    packed = nn.utils.rnn.pack_padded_sequence(batch(0, (6, 4, 8)), lengths)
    assert "not tested" in str(check_model(rnn, packed, quiet=True))

    class Packing(nn.GRU):
        def forward(self, x, lengths):
            return super().forward(nn.utils.rnn.pack_padded_sequence(x, lengths, True))[1]

    report = check_model(Packing(8, 5), (batch(0, (4, 6, 8)), lengths), quiet=True)
    assert (report.problems, report.notes) == ([], [])
