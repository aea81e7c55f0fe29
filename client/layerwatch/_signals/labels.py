"""Recovers labels from the gradient at a model's output, at a sample of its positions.

Under cross-entropy, a position's gradient has one large negative entry, which is its label. It is
all zero where the position does not count. The labels never leave the process.
"""

import math
import re
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerwatch._hooks.walk import Named
from layerwatch._kernels import layouts
from layerwatch._recording.signal_log import Value, fact
from layerwatch._signals.entropy import entropy
from layerwatch_proto import signals
from layerwatch_proto.parts import Array

_MOST_POSITIONS, _FEWEST_POSITIONS, _MOST_ELEMENTS = 512, 32, 1 << 21
_MOST_IDS = 1 << 19
_NOT_TOKENS = ("mask", "position", "type", "segment", "length", "index")
DECODER = "decoder_input_ids"
# Beside a source, a target is the decoder's input. Without one, it is the labels.
_SOURCE = re.compile("src|source|enc")
_DECODED = re.compile("decoder"), re.compile("dec|tgt|trg|target")
# The label's share of the gradient's magnitude is a half, or less with smoothed or mixed labels.
_LABEL_SHARE = 0.2
# A gradient by the logits sums to zero, but for this share in bfloat16.
_BALANCE = 0.05
# Of the positions that count, this share must show a label. A policy's loss pushes both ways.
_LABELLED_SHARE = 0.8
_SHORTEST_PADDING, _MOST_FILLERS = 4, 16
# Of an id's occurrences, this share must lie in such runs.
_FILLER_SHARE = 0.75
# In a batch of more rows, padding fills several.
_FEW_ROWS = 4
# Texts that end in this many different tokens have no end token. A chat's turns may have two.
_FEWEST_ENDS = 3
# A prime, so that the positions keep to no column.
_JITTER = 7919


class Positions(NamedTuple):
    """Some of an output's positions: one from each of `count` equal stretches."""

    # Without the classes' dimension, which is `axis`.
    shape: tuple[int, ...]
    axis: int
    classes: int
    count: int  # type: ignore[assignment]
    turn: int

    @staticmethod
    def of(output: Tensor, tokens: Sequence[Tensor], turn: int) -> "Positions":
        sizes = list(output.shape)
        is_like_tokens = [
            (*sizes[:1], *sizes[2:]) == each.shape != output.shape[:2] for each in tokens
        ]
        axis = 1 if output.ndim > 3 or any(is_like_tokens) else output.ndim - 1
        classes = sizes.pop(axis)
        count = min(_MOST_POSITIONS, max(_MOST_ELEMENTS // classes, _FEWEST_POSITIONS))
        return Positions(tuple(sizes), axis, classes, min(count, math.prod(sizes)), turn)

    def flat(self, numbers: "Tensor | Array") -> "Tensor | Array":
        """`numbers` counts up to `count`, so that a device and the host find the same."""
        total = math.prod(self.shape)
        jitter = (numbers * numbers + self.turn) * _JITTER % (total // self.count)
        return numbers * total // self.count + jitter

    def take(self, tensor: Tensor) -> Tensor:
        """As float32, by position and class."""
        rest, index = self.flat(torch.arange(self.count, device=tensor.device)), []
        for size in self.shape[:0:-1]:
            index.append(rest % size)
            rest = rest // size
        return tensor.detach().movedim(self.axis, -1)[(rest, *index[::-1])].float()


def may_be_scores(output: Tensor) -> bool:
    is_dense = layouts.is_plain(output) and output.is_floating_point()
    return is_dense and 2 <= output.ndim <= 5 and output.numel() > len(output)


def scores_among(outputs: Named) -> tuple[str, Tensor] | None:
    found = [each for each in outputs if may_be_scores(each[1])]
    return next((each for each in found if each[0] == "logits"), found[0] if found else None)


def tokens_among(inputs: Named) -> Named:
    """Those that may be token ids. A decoder's come first, and are named as such."""
    found = [
        (name, each)
        for name, each in inputs
        if each.dtype in (torch.int64, torch.int32) and layouts.is_plain(each)
        if each.ndim == 2 and 0 < each.numel() <= _MOST_IDS
        if not any(word in name for word in _NOT_TOKENS)
    ]
    has_source = any(_SOURCE.search(name) for name, _ in found)
    own = [each for name, each in found if _DECODED[has_source].search(name)][:1]
    return [(DECODER, each) for each in own] + [x for x in found if not own or x[1] is not own[0]]


def aligned(inputs: Named, positions: Positions) -> tuple[Tensor | None, Tensor | None]:
    """The tokens, and the targets, that have an id for each position."""
    own = [each for each in inputs if each[1].numel() == math.prod(positions.shape)]
    tokens, targets = (
        next((each for name, each in own if _is_target(name) == wanted), None)
        for wanted in (False, True)
    )
    return tokens, targets


def compare(scores: Tensor, gradient: Tensor) -> Tensor:
    """By position: the label, the gradient there, its sum, its magnitude, a loss and an entropy."""
    least, labels = gradient.min(1)
    # Of probabilities themselves, and not of their softmax. Only a CPU can say so without a wait.
    is_share = (scores.amin(1) >= 0) & ((scores.sum(1) - 1).abs() < _BALANCE / 5)
    if not scores.is_cpu or is_share.any():
        scores = scores.where(~is_share[:, None], scores.log())
    logarithms = scores.log_softmax(1)
    losses, entropies = -logarithms.gather(1, labels[:, None])[:, 0], entropy(logarithms)
    sums = gradient.sum(1), gradient.abs().sum(1)
    return torch.stack([labels.float(), least, *sums, losses, entropies])


def describe(
    positions: Positions, compared: Array, tokens: Array | None, targets: Array | None
) -> Iterator[Value]:
    """`tokens` and `targets` are inputs of the model that have an id for each position."""
    labels, least, sums, magnitudes, losses, entropies = compared
    is_counted = magnitudes > 0
    if tokens is not None and targets is not None:
        yield from _of_targets(tokens, targets)
    if not np.isfinite(magnitudes).all():
        return
    if not is_counted.any():
        if tokens is not None:
            yield Value(signals.COUNTED_SHARE, is_counted)
        return
    # With log-probabilities, the label's entry is the only one.
    is_balanced = (np.abs(sums) < _BALANCE * magnitudes) | (-least > (1 - _BALANCE) * magnitudes)
    is_labelled = is_counted & is_balanced & (-least > _LABEL_SHARE * magnitudes)
    # Where the model is sure, rounding takes the label's entry away.
    is_judged = is_counted & (magnitudes > 1e-3 * magnitudes.max())
    has_labels = is_labelled[is_judged].mean() > _LABELLED_SHARE
    yield fact(signals.CLASSES, positions.classes * has_labels)
    if not has_labels:
        return
    places = np.asarray(positions.flat(np.arange(positions.count)))[is_labelled]
    labels = labels[is_labelled].astype(np.int64)
    yield Value(signals.COUNTED_SHARE, is_counted)
    yield Value(signals.OUTPUT_ENTROPY, entropies[is_counted])
    is_second = yield from _against_inputs(places, labels, tokens, targets)
    ids = tokens if targets is None else targets
    length = math.prod(positions.shape[1:]) if ids is None else ids.shape[1]
    rows = np.unique(places % length if is_second else places // length, return_inverse=True)[1]
    yield Value(signals.ROW_LOSS, np.bincount(rows, losses[is_labelled]) / np.bincount(rows))


def describe_given(tokens: Array, targets: Array) -> Iterator[Value]:
    """For a causal model of Transformers that returns no logits. It shifts its labels by one."""
    yield from _of_targets(tokens, targets)
    following = np.append(targets[:, 1:], np.full((len(targets), 1), -1), axis=1).ravel()
    places = np.arange(0, len(following), len(following) // _MOST_POSITIONS | 1)
    yield Value(signals.COUNTED_SHARE, following[places] >= 0)
    places = places[following[places] >= 0]
    yield from _against_inputs(places, following[places], tokens, targets)


def _of_targets(tokens: Array, targets: Array) -> Iterator[Value]:
    """Facts about the labels as they were given, which need no sample."""
    is_counted = targets >= 0
    if not is_counted.any():
        yield fact(signals.NO_LABELS)
    elif tokens.shape == targets.shape and (targets == tokens)[is_counted].all():
        rows = np.flatnonzero(is_counted.any(axis=1) & ~is_counted[:, -1])
        ends = targets.shape[1] - is_counted[rows, ::-1].argmax(axis=1)
        last, fillers = (np.unique(tokens[rows, ends - back]) for back in (1, 0))
        if len(last) >= _FEWEST_ENDS and len(fillers) == 1 and fillers[0] not in targets:
            yield fact(signals.NO_END)


def _against_inputs(
    places: Array, labels: Array, tokens: Array | None, targets: Array | None
) -> Generator[Value, None, bool]:
    """Returns whether the batch is their second dimension."""
    ids, is_second = tokens if targets is None else targets, False
    if tokens is not None:
        matches, is_second = _matches(tokens, places, labels)
        yield from map(Value, signals.LABEL_MATCHES, matches)
    if ids is not None:
        is_padding = _is_padding(ids.T).T if is_second else _is_padding(ids)
        yield Value(signals.PADDING_SHARE, _is_filler(is_padding.ravel()[places], labels))
    return is_second


def _is_target(name: str) -> bool:
    return "label" in name or "target" in name


def _matches(tokens: Array, places: Array, labels: Array) -> tuple[Array, bool]:
    """For each offset, whether each label is the token there. And whether the batch is second."""
    offsets, found = np.arange(len(signals.LABEL_MATCHES))[:, None], []
    rows, columns = np.divmod(places, tokens.shape[1])
    for ids, items, times in ((tokens, rows, columns), (tokens.T, columns, rows)):
        is_inside = times + offsets[-1] < ids.shape[1]
        ahead = ids[items[is_inside], times[is_inside] + offsets]
        # A run of one token, as of padding, would match at any offset.
        found.append((ahead == labels[is_inside])[:, (ahead != ahead[0]).any(axis=0)])
    shifted = [each[1:].sum(axis=1).max() for each in found]
    is_second = bool(shifted[1] > max(2 * shifted[0], len(labels) / 2))
    return found[is_second], is_second


def _is_padding(ids: Array) -> Array:
    """A run of one id that fills one end of its row. An image's background fills both."""
    ends = [np.logical_and.accumulate(each == each[:, :1], axis=1) for each in (ids, ids[:, ::-1])]
    left, right = (each & (each.sum(axis=1) >= _SHORTEST_PADDING)[:, None] for each in ends)
    is_background = left[:, :1] & right[:, :1] & (ids[:, :1] == ids[:, -1:])
    # Rows are padded on one side, where rules and indentation stand on both.
    found: Array = max(left, right[:, ::-1], key=np.sum) & ~is_background
    # Indentation fills rows' ends too, but spaces stand everywhere else as well.
    for filler in np.unique(ids[found])[:_MOST_FILLERS]:
        is_alone = (found & (ids == filler)).any(axis=1).sum() == 1 and len(ids) > _FEW_ROWS
        if is_alone or found[ids == filler].mean() < _FILLER_SHARE:
            found &= ids != filler
    return found


def _is_filler(is_padding: Array, labels: Array) -> Array:
    """Padding has one label in all rows."""
    values, counts = np.unique(labels[is_padding], return_counts=True)
    return is_padding & (labels == values[counts.argmax()]) if len(values) else is_padding
