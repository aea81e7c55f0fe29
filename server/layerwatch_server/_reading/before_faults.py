"""Keeps what an alert has found in the inputs out of the baseline that they are shown against."""

from collections.abc import Callable

from layerwatch_proto.messages import Profile, Sketch
from layerwatch_server._alerting import public
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.rows import RunRow

_LASTING = ("input_shift", "output_shift", "unfamiliar_inputs")
_MOST_ALERTS = 200


def is_before_faults(
    stores: Stores, run: RunRow, first_step: int = 0
) -> Callable[[Sketch | Profile], bool]:
    """A test for `takewhile`. In serving, a step is a whole window, and a label tells more."""
    rows = stores.control.alerts.matching(run.number, None, limit=_MOST_ALERTS)
    alerts = [public.of_row(row, run) for row in rows]
    findings = [each for alert in alerts for each in (alert, *alert["effects"])]
    # One from before the baseline began has been accepted.
    lasting = [x for x in findings if x["rule"] in _LASTING and x["since"] >= first_step]
    if (first := min(lasting, key=lambda each: each["since"], default=None)) is None:
        return lambda _: True
    step, label = first["since"], first["label"]

    def test(each: Sketch | Profile) -> bool:
        is_within = each.step == step == first_step if label is None else each.label != label
        return bool(each.step < step or (each.step == step and is_within))

    return test
