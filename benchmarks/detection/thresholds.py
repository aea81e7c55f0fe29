"""The published fixed thresholds of SageMaker Debugger and OLMo-core, on the same records."""

import numpy as np

from layerwatch_proto.messages import DEAD_UNITS, TANH
from layerwatch_proto.parts import l2
from layerwatch_server._store.folder import Stores

_SPIKE_STEPS, _SPIKE_SIGMAS = 128, 6


def alarms(stores: Stores, run_id: str) -> list[tuple[int, str | None]]:
    """The step and the layer of each, in order."""
    run = stores.control.runs.find(run_id)
    (stream,) = stores.control.runs.streams(run.number)
    series = stores.control.structure.series(run.number)
    roles = {layer.name: layer.role for layer in stores.control.structure.layers(run.number, 0)}
    rows = np.concatenate(
        [each.parts.rows for _, each, _ in stores.records.replay(run.number, stream.number, 0)]
    )
    kind, tensor, role = (
        np.array(values)[rows["series"]]
        for values in zip(
            *((n.kind, n.tensor, roles.get(n.layer, "")) for n in series), strict=True
        )
    )
    with np.errstate(all="ignore"):
        ratio = l2(rows) / rows["weight_l2"]
    is_alarm = (rows["nans"] + rows["infs"] > 0) & (kind != "state")
    is_alarm |= (kind == "param_grad") & (rows["abs_mean"] < 1e-7)
    is_alarm |= (tensor == DEAD_UNITS) & (rows["mean"] > 0.5)
    # Half of the outputs at the ends of the range, and the rest spread evenly.
    is_alarm |= (kind == "output") & (role == TANH) & (rows["abs_mean"] > 0.75)
    is_alarm |= (kind == "update") & ((ratio > 10) | (ratio < 1e-8))
    is_alarm |= np.isin(kind, ("input", "output")) & (rows["zeros"] == rows["numel"])
    found = [(int(row["step"]), series[row["series"]].layer) for row in rows[is_alarm]]

    losses = rows[(kind == "metric") & (tensor == "loss")]
    for index in range(_SPIKE_STEPS, len(losses)):
        before = losses["mean"][index - _SPIKE_STEPS : index]
        if losses["mean"][index] > before.mean() + _SPIKE_SIGMAS * before.std():
            found.append((int(losses["step"][index]), None))
    return sorted(found, key=lambda alarm: alarm[0])
