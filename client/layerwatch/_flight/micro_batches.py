"""Tells a step's micro-batches apart, and finds their rows in a tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from layerwatch._base.notices import Notices, one_line
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.subscriptions import Arguments
from layerwatch._hooks.walk import Named
from layerwatch._steps.labels import Labels, RowLabels, current_labels
from layerwatch._steps.moment import MicroBatch, Moment
from layerwatch._steps.tracker import StepTracker

# A larger batch is measured as a whole.
MOST_ROWS = 4096


class MicroBatches:
    """Numbers the rows on through a step. The training thread owns it.

    Another micro-batch begins after a backward pass, and where the program calls the same layer
    again. So an encoder and a decoder that it calls in turn share their rows.
    """

    def __init__(self, steps: StepTracker, notices: Notices) -> None:
        self.latest: MicroBatch | None = None
        self.has_gone_back = False
        # Whether the model's input has the batch in its second dimension.
        self.is_sequence_first = False
        self._steps = steps
        self._notices = notices
        self._steps_begun = -1
        self._entered: set[Layer] = set()
        self._shape: Sequence[int] = ()
        self._labels: Labels | None = None

    def of_pass(
        self, entry: Layer, inputs: Named, call: Arguments, moment: Moment, may_repeat: bool
    ) -> MicroBatch:
        """With `may_repeat`, a second call of this layer is no sign of other rows."""
        latest, labels = self.latest, current_labels.get()
        is_same_step = latest is not None and self._steps_begun == self._steps.begun
        is_again = entry in self._entered and not may_repeat
        has_other_rows = is_again or self.has_gone_back or labels not in (None, self._labels)
        if latest and latest.rows and is_same_step and not has_other_rows:
            self._entered.add(entry)
            return latest
        self._steps_begun, self._labels = self._steps.begun, labels
        self._entered, self.has_gone_back = {entry}, False
        first = _first_with_rows(inputs)
        shape = self._shape = () if first is None else first.shape
        rows = shape[self.is_sequence_first and len(shape) > 1] if shape else 0
        own = None
        if labels is None and entry.label_column is not None and call is not None:
            labels = self._from_column(entry.label_column, *call)
        if labels is not None and rows:
            rows, own = self._labelled(labels, rows, inputs)
        first_row = latest.first_row + latest.rows if latest and is_same_step else 0
        elements = 1 if first is None else first.numel()
        self.latest = MicroBatch(moment.step, first_row, rows, own, elements)
        return self.latest

    def note_sequence_first(self, output: Tensor) -> None:
        """A layer that takes its batch second has returned this."""
        leading, batch = tuple(output.shape[:2]), self.latest
        if leading == tuple(self._shape[:2]) and leading[0] != leading[1] and batch is not None:
            self.is_sequence_first = self.is_sequence_first or batch.labels is None

    def _from_column(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Labels | None:
        """A compiled graph gives what is nested under a dotted name."""
        flat = {key.rpartition(".")[2]: value for key, value in kwargs.items()}
        for holder in (flat, *args, *kwargs.values()):
            if isinstance(holder, Mapping) and name in holder:
                return Labels.of_rows(holder[name])
        said = (
            f"`label_column`: the model was not given {name!r}, so rows have no labels. Under a "
            "Transformers trainer, it takes `remove_unused_columns=False`."
        )
        self._notices.warn("labels", one_line(said), about=name)
        return None

    def _labelled(self, labels: Labels, rows: int, inputs: Named) -> tuple[int, RowLabels | None]:
        if (own := labels.take(rows)) is not None:
            return rows, own
        # The batch may be the input's second dimension, or its graphs and not their nodes.
        count = 0 if labels.rows is None else len(labels.rows)
        sizes = [size for _, each in inputs if not each.is_nested for size in each.shape[:2]]
        if count and count in (*sizes, *self._shape[:2]):
            return count, labels.rows
        said = f"{count} labels do not fit a batch of {rows} rows, which stay unlabelled"
        self._notices.warn("labels", said)
        return rows, None


def takes_sequence_first(layer: Layer) -> bool:
    """As torch's recurrent and transformer layers do by default."""
    module = layer.module()
    if isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        module = module.self_attn
    return isinstance(module, nn.MultiheadAttention | nn.RNNBase) and not module.batch_first


def row_axis(shape: Sequence[int], rows: int, is_second: bool, may_be_flat: bool) -> int | None:
    """The dimension that holds the batch, if any does.

    With `may_be_flat`, the first may hold each row's tokens or windows in turn.
    """
    if not (shape and 0 < rows <= MOST_ROWS):
        return None
    if len(shape) > 1 and shape[1] == rows and is_second:
        return 1
    if shape[0] == rows:
        return 0
    if len(shape) > 2 and shape[1] == rows and shape[0] > 1:
        return 1
    return 0 if may_be_flat and not is_second and shape[0] % rows == 0 else None


def _first_with_rows(inputs: Named) -> Tensor | None:
    for _, tensor in inputs:
        if not tensor.is_nested and tensor.ndim:
            return tensor
    return None
