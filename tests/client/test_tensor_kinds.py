"""Every dtype and layout is measured correctly, or skipped with a reason."""

import threading

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from tests.support.reference import assert_matches, reference
from tests.support.training import batch, mlp, sgd, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X = batch().relu()


class Image(torch.Tensor):
    pass


def ragged(layout):
    return torch.nested.nested_tensor([X[:2], X[2:]], layout=layout)


MEASURED = {
    "float8": (lambda: X.to(torch.float8_e4m3fn), X.to(torch.float8_e4m3fn)),
    "bool": (lambda: X > 0, X > 0),
    "scalar": (lambda: X.sum(), X.sum()),
    "empty": (lambda: X[:0], X[:0]),
    "strided": (lambda: X[::2, 1::3], X[::2, 1::3]),
    "sparse": (X.to_sparse, X),
    "uncoalesced": (
        lambda: torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,)),
        torch.tensor([0, 5, 0]),
    ),
    "sparse without values": (lambda: torch.zeros(4).to_sparse(), torch.zeros(4)),
    "csr": (X.to_sparse_csr, X),
    "nested": (lambda: ragged(torch.strided), X),
    "jagged": (lambda: ragged(torch.jagged), X),
    "plain subclass": (lambda: X.as_subclass(Image), X),
    "conjugate's imaginary part": (lambda: torch.complex(X, X).conj().imag, -X),
}
SKIPPED = {
    "unsupported dtype torch.complex64": lambda: torch.complex(X, X),
    "unsupported dtype torch.qint8": lambda: torch.quantize_per_tensor(X, 0.1, 0, torch.qint8),
    "tensor on the meta device": lambda: X.to("meta"),
    "tensor subclass TwoTensor": lambda: TwoTensor(X, X),
    "mkldnn layout": X.to_mkldnn,
    "tensor without storage": lambda: torch._efficientzerotensor(3),
}


@pytest.mark.parametrize("name", MEASURED)
def test_measured(watch, read, client, name):
    make, elements = MEASURED[name]
    model = nn.Identity()
    run = watch(model, every=1)
    # A series that is known, at a step without histograms, takes a shorter way.
    for _ in range(2):
        model(make())
    records = read(run)
    assert len(records) == 4
    for record in records:
        assert_matches(record, reference(elements))
        if record["zeros"] and record["step"] == 0:
            at_zero = record["histogram"]["lower"].index(0)
            assert record["histogram"]["counts"][at_zero] == pytest.approx(record["zeros"])
    assert client.run(run.id)["skipped"] == {}


@pytest.mark.parametrize("reason", SKIPPED)
def test_skipped(watch, read, client, reason):
    model = nn.Identity()
    run = watch(model, every=1)
    for _ in range(2):
        model(SKIPPED[reason]())
    assert read(run) == []
    assert client.run(run.id)["skipped"] == {reason: 4}


def test_sparse_gradients(watch, read):
    model = nn.Embedding(50, 4, sparse=True)
    optimizer = sgd(model)
    run = watch(model, optimizer)
    model(torch.tensor([3, 3, 7])).square().sum().backward()
    optimizer.step()
    assert_matches(*read(run, kind="param_grad"), reference(model.weight.grad.to_dense()))
    assert not model.weight.grad.is_coalesced()


def test_odd_parameters_do_not_cost_the_others_their_records(watch, read, client):
    model = mlp()
    model.phase = nn.Parameter(torch.ones(2, dtype=torch.complex64))
    model.nothing = nn.Parameter(torch.ones(0))
    model.mask = nn.Parameter(torch.tensor([1, -torch.inf]), requires_grad=False)
    model.strided = nn.Parameter(torch.ones(4, 4)[::2])
    optimizer = sgd(model)
    run = watch(model, optimizer)
    train(model, optimizer, 1)
    updates = {r["tensor"]: (r["numel"], r["zeros"]) for r in read(run, layer="", kind="update")}
    assert updates == {"nothing": (0, 0), "mask": (2, 2), "strided": (8, 8)}
    assert len(read(run, layer="0", kind="update")) == 2
    assert list(client.run(run.id)["skipped"]) == ["unsupported dtype torch.complex64"]
    assert client.alerts(run.id) == []


def test_calls_from_many_threads_give_whole_records(watch, read):
    model = nn.Sequential(nn.Identity(), nn.Tanh())
    run = watch(model, every=1)

    def call(size):
        for _ in range(100):
            model(torch.full((size,), float(size)))

    threads = [threading.Thread(target=call, args=[size]) for size in (1, 2, 3, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    inputs, outputs = read(run, kind="input"), read(run, layer="1", kind="output")
    assert [record["step"] for record in inputs] == list(range(400))
    assert all(record["mean"] == record["numel"] for record in inputs)
    assert [r["numel"] for r in inputs] == [r["numel"] for r in outputs]
