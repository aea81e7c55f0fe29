"""Whether a model's positions see later ones, and what that makes of its labels."""

import re
from collections.abc import Iterator
from functools import partial

from torch import Tensor, nn

from layerwatch._base.text import quoted
from layerwatch._checks.model.batch import Batch
from layerwatch._checks.model.leaks import UntestableError, changed, first_maker, shown_in
from layerwatch._checks.model.objective import ObjectiveReading
from layerwatch._checks.model.problems import Problem, ProblemKind
from layerwatch._signals.labels import tokens_among
from layerwatch_proto import signals

_CAUSAL = re.compile("Causal|LMHead|GPT")
_SHORTEST = 4


def objective_problems(
    model: nn.Module,
    batch: Batch,
    batch_dim: int,
    reading: ObjectiveReading | None,
    causal: bool | None,
) -> Iterator[Problem]:
    """Raises `UntestableError` once it has given all that it could find."""
    offset = reading and reading.offset
    for mistake in reading.mistakes if reading else ():
        yield _problem("wrong_loss", mistake)
    if reading and reading.counts_padding:
        yield _problem("padding_in_loss", signals.PADDING_COUNTED)
    if offset == 2:
        yield _problem("label_offset", signals.SHIFTED_TWICE)
    is_named = _CAUSAL.search(type(model).__name__) and tokens_among(batch.named)
    should_be_causal = bool(offset or is_named) if causal is None else causal
    if not should_be_causal and (offset != 0 or causal is False):
        return
    leak = _find_future_leak(model, batch, batch_dim)
    if leak and should_be_causal:
        yield leak
    # An autoencoder copies by design, and to do so it must see all of its input.
    if offset == 0 and (should_be_causal or not leak):
        yield _problem("label_offset", signals.UNSHIFTED)


def _problem(kind: ProblemKind, mistake: signals.Mistake) -> Problem:
    return Problem(kind, "", f"{mistake.said}. {mistake.advice}")


def _find_future_leak(model: nn.Module, batch: Batch, batch_dim: int) -> Problem | None:
    """It changes the later positions of the first sequence, and looks at the earlier outputs."""
    tokens, axis = tokens_among(batch.named), 1 - min(batch_dim, 1)
    given = [each for name, each in tokens if "label" not in name] or batch.tensors
    if not given or batch.is_packed or given[0].ndim < 2 or given[0].shape[axis] < _SHORTEST:
        raise UntestableError(f"the input has no {_SHORTEST} positions along dimension {axis}")
    first, length = given[0], given[0].shape[axis]
    # Early, since padding may fill the rest.
    cut = max(length // 4, 2)
    plain, again = shown_in(model, batch), shown_in(model, batch)
    other = shown_in(model, batch, partial(_change_from, first, axis, cut))
    changes = {
        key: changed(tensor, other[key][0])
        for key, (tensor, _) in plain.items()
        if key in other and length in tensor.shape and tensor.shape == other[key][0].shape
    }
    results = [key for key in changes if key[:2] == ("", "output") and changes[key].ndim > 1]
    if not results or any(changed(plain[key][0], again[key][0]).any() for key in results):
        raise UntestableError("no output has a value for each position that is the same each time")
    if not any(changes[key].any() for key in results):
        raise UntestableError("changing later positions changed no output")
    has_spread = {key: _is_early(change, length, cut) for key, change in changes.items()}
    if not has_spread[results[0]]:
        return None
    maker = first_maker(plain, has_spread)
    said = (
        f"Later positions leak into earlier ones in {quoted(maker)}: changing those from {cut} on "
        "changed the outputs before them, so the model can read its answers. Look for a missing "
        "causal mask, a convolution that is padded on both sides, or a mean over the sequence."
    )
    return Problem("future_leak", maker, said)


def _change_from(like: Tensor, axis: int, cut: int, tensor: Tensor) -> None:
    """Values from elsewhere in the batch are surely valid."""
    if (tensor.shape, tensor.dtype) == (like.shape, like.dtype) and tensor.equal(like):
        later = tensor.narrow(axis, cut, tensor.shape[axis] - cut)
        later.copy_(like.roll(1, axis).narrow(axis, cut, later.shape[axis]))


def _is_early(change: Tensor, length: int, cut: int) -> bool:
    """Whichever dimension of that length is the sequence's, since layers may transpose it."""
    dimensions = [dimension for dimension, size in enumerate(change.shape) if size == length]
    return all(bool(change.narrow(each, 0, cut).any()) for each in dimensions)
