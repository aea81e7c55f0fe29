"""What `check_model` finds of an objective in one batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from layerwatch import check_model
from tests.support.language import CLASSES, Language, ids, next_token_loss
from tests.support.training import Apply, batch, mlp

ROWS, LABELS, TARGETS = ids(), torch.arange(6) % 4, torch.rand(6)


def problems(model, inputs, loss=None, **options):
    report = check_model(model, inputs, loss=loss, quiet=True, **options)
    return [(problem.kind, problem.layer) for problem in report.problems]


@pytest.mark.parametrize(
    ("is_causal", "offset", "expected"),
    [
        (True, 1, []),
        (False, 1, [("future_leak", "attention")]),
        (True, 0, [("label_offset", "")]),
        (True, 2, [("label_offset", "")]),
        # An autoencoder.
        (False, 0, []),
    ],
)
def test_labels_and_later_positions(is_causal, offset, expected):
    model = Language(is_causal=is_causal)
    assert problems(model, ROWS, lambda logits: next_token_loss(logits, ROWS, offset)) == expected


def test_without_a_loss_only_a_model_that_is_said_to_be_causal_leaks():
    mixing = nn.Sequential(Apply(lambda x: x.mT), nn.Conv1d(8, CLASSES, 3, padding=1))
    model = nn.Sequential(nn.Embedding(CLASSES, 8), mixing)
    assert problems(model, ROWS) == []
    assert problems(model, ROWS, causal=True) == [("future_leak", "1.1")]
    assert problems(Language(), ROWS, causal=True) == []


@pytest.mark.parametrize(("ignored", "expected"), [(0, []), (-100, [("padding_in_loss", "")])])
def test_padding(ignored, expected):
    rows = ROWS.masked_fill(torch.arange(16) > torch.arange(4, 12)[:, None], 0)
    assert (
        problems(Language(), rows, lambda x: next_token_loss(x, rows, ignore_index=ignored))
        == expected
    )


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda x: functional.cross_entropy(x.softmax(1), LABELS), "applied twice"),
        (
            lambda x: functional.cross_entropy(x.softmax(1), LABELS, label_smoothing=0.1),
            "applied twice",
        ),
        (
            lambda x: functional.binary_cross_entropy_with_logits(x[:, 0].sigmoid(), TARGETS),
            "applied twice",
        ),
        (lambda x: functional.nll_loss(x, LABELS), "wants log-probabilities"),
        (lambda x: functional.nll_loss(x.log_softmax(0), LABELS), "over the batch"),
        (lambda x: functional.nll_loss(x.log_softmax(-2), LABELS), "over the batch"),
        (lambda x: functional.nll_loss(x.softmax(0).log(), LABELS), "over the batch"),
        (lambda x: functional.nll_loss((x @ x.T).log_softmax(0), torch.arange(6)), None),
        (lambda x: functional.nll_loss(x.log_softmax(-1), LABELS), None),
        (lambda x: functional.nll_loss(x.T.log_softmax(0).T, LABELS), None),
        (lambda x: functional.nll_loss(x.sum(0).log_softmax(0), LABELS[0]), None),
        (lambda x: functional.mse_loss(x[:, :1], TARGETS), "broadcasts"),
        (lambda x: functional.l1_loss(x[:, 0], TARGETS[:, None]), "broadcasts"),
        (lambda x: (TARGETS - x[:, :1]).square().mean(), "broadcasts"),
        (lambda x: -functional.cross_entropy(x, LABELS), "wrong sign"),
        (lambda x: functional.cross_entropy(x, LABELS), None),
        (lambda x: functional.cross_entropy(x.log_softmax(1), LABELS), None),
        (lambda x: functional.nll_loss(x.softmax(1).log(), LABELS), None),
        (lambda x: functional.binary_cross_entropy(x[:, 0].sigmoid(), TARGETS), None),
        # A ranking, a policy with negative advantages, a critic, and a generator against a judge.
        (lambda x: (x[:, :1] - x[:, 0]).square().mean(), None),
        (lambda x: (functional.cross_entropy(x, LABELS, reduction="none") * -TARGETS).mean(), None),
        (lambda x: -x.square().mean(), None),
        (lambda x: -functional.cross_entropy(x @ torch.eye(4), LABELS), None),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_wrong_loss(loss, words):
    report = check_model(mlp(), batch(), loss=loss, quiet=True)
    assert [words in each.message for each in report.problems] == [True] * bool(words)


def test_cross_entropy_of_one_logit():
    loss = lambda x: functional.cross_entropy(x[:, :1], LABELS * 0)  # noqa: E731
    report = check_model(mlp(), batch(), loss=loss, quiet=True)
    assert any("a single logit" in each.message for each in report.problems)
