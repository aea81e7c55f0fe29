"""Trainable layers that run, and get no gradient or one of zeros. Frozen ones are left alone."""

from functools import partial

import numpy as np
from msgspec import field

from layerwatch_proto import messages
from layerwatch_proto.messages import Severity
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import empty, widened
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, quoted
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.layout import holds, lineage
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.streaks import Streaks

# A layer that has gone without before, as under stochastic depth or routing, gets more time.
_SAMPLES, _SAMPLES_AT_START, _SAMPLES_IF_FICKLE = 3, 6, 15
_STEADY_SAMPLES = 10
# A weight that has lapsed in over this share of its samples is fickle.
_FICKLE_SHARE = 0.05
# Under this gradient at the output, a converged model's weights may round theirs to zero.
_FAINTEST_GRADIENT = 1e-12


class MissingGradients(Detector[Settings]):
    """Gradients stop at a layer, and do not reach the weights before it."""

    name = "missing_gradients"
    plot = Plot("param_grad", "l2")
    defaults = Settings()
    caused_by = (
        "no_labels",
        "dead_units",
        "saturated_units",
        "poor_initialization",
        "weight_jump",
        "activation_jump",
        "update_ratio",
        "loss_divergence",
        "loss_spike",
        "input_shift",
        "odd_input",
        "repeated_input",
        "vanishing_gradients",
        "weight_growth",
        "activation_growth",
        "piling_gradients",
    )
    worsens = True

    # By weight: the samples in which it had a gradient, and the lapses that it has come back from.
    present: Array = empty()
    lapses: Array = empty()
    was_missing: Array = empty()
    streaks: Streaks = field(default_factory=Streaks)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        if sample.has_overflowed or messages.SKIPPED in step.facts:
            return
        layout, width = self.layout, len(self.layout.weights)
        site = layout.site_of_weight
        has_run = np.where(
            site >= 0, np.append(sample.output.exists, False)[site], layout.weights.order < np.inf
        )
        # With the data fitted perfectly, the loss itself has no gradient.
        is_zero = layout.is_matrix & (sample.param_grad.rms == 0)
        is_zero &= sample.top_gradient > _FAINTEST_GRADIENT or not self.progress.has_converged
        is_missing = has_run & (sample.lacks_gradient | is_zero)
        has_gradient = sample.param_grad.rms > 0
        self.present = widened(self.present, width, 0) + has_gradient * sample.is_remembered
        has_lapsed = (widened(self.was_missing, width, 0) > 0) & has_gradient & (self.present > 1)
        self.lapses = widened(self.lapses, width, 0) + has_lapsed
        self.was_missing = is_missing.astype(float)
        samples = np.where(self.present >= _STEADY_SAMPLES, _SAMPLES, _SAMPLES_AT_START)
        samples = np.where(self.lapses > _FICKLE_SHARE * self.present, _SAMPLES_IF_FICKLE, samples)
        self.streaks.judge(self, sample, is_missing, samples, partial(self._finding, sample))

    def _finding(self, sample: LayerSample, columns: Array, since: int) -> Finding:
        layer, following = self._stop(sample, columns)
        severity: Severity = "warning"
        if not (sample.param_grad.rms > 0).any() and not sample.top_gradient > 0:
            layer, summary = "", f"No layer has had a gradient since step {since}."
            advice = (
                "Check that the loss depends on the output, and that `backward` comes before "
                "`step` and after `zero_grad`."
            )
        elif layer and not self.present[columns].any() and self._is_side_branch(columns, following):
            severity, summary = "info", f"The output of {quoted(layer)} does not reach the loss."
            advice = "Remove or freeze it, unless the loss should use it."
        else:
            count = len({self.layout.weights.layer(column) for column in columns.tolist()})
            got = "no gradient" if sample.lacks_gradient[columns].any() else "gradients of zeros"
            summary = (
                f"Gradients stop at {quoted(layer)} since step {since}: {count} "
                f"layer{'s' * (count > 1)} with weights got {got}."
            )
            advice = "Check for `detach`, `no_grad`, `.data`, a rounding or a product with zero."
        return Finding(
            step=sample.step,
            since=since,
            severity=severity,
            layer=self.layout.origin(layer),
            summary=summary,
            advice=advice,
            measure="gradient norm",
            observed=0.0,
        )

    def _stop(self, sample: LayerSample, columns: Array) -> tuple[str, str | None]:
        """The last layer without a gradient, and the next to run, which has one."""
        layout, sites, weights = self.layout, self.layout.sites, self.layout.weights
        ran = sample.output.exists & ~sites.is_root
        flows = ran & (sample.gradient.rms > 0)
        # The weights just after a silent layer get zeros too, though the gradient reaches them.
        cut = columns[~np.append(flows, False)[layout.site_of_weight[columns]]]
        last = weights.last(cut if len(cut) else columns)
        later = np.flatnonzero(flows & (sites.order > weights.order[last]))
        following = sites.first(later) if len(later) else None
        end = np.inf if following is None else sites.order[following]
        between = np.flatnonzero(ran & (sites.order > weights.order[last]) & (sites.order < end))
        layer = weights.layer(last)
        if len(cut):
            layer = self._last_on_graph(sample, layer, between[np.argsort(sites.order[between])])
        # A block that ends there, and has no gradient anywhere inside, is the better name.
        for outer in lineage(layer)[1:-1]:
            inside = np.array([holds(outer, name) for name, _ in sites.names], bool)
            info = layout.layers.get(outer)
            inside &= np.array([name != outer for name, _ in sites.names], bool)
            is_cut_inside = (inside & (flows | sample.is_detached)).any()
            if is_cut_inside or info is None or info.order is None:
                break
            layer = outer
        return layer, None if following is None else sites.layer(following)

    def _last_on_graph(self, sample: LayerSample, layer: str, later: Array) -> str:
        """Or the layer that left the graph, if it is one that can."""
        sites = self.layout.sites
        detached = {sites.layer(site) for site in np.flatnonzero(sample.is_detached).tolist()}
        for site in later.tolist() if layer not in detached else ():
            if sites.layer(site) in detached:
                return sites.layer(site) if sites.role[site] == messages.CUSTOM else layer
            layer = sites.layer(site)
        return layer

    def _is_side_branch(self, columns: Array, following: str | None) -> bool:
        """Such as a pooler or a second head, which no later layer takes its input from."""
        weights = self.layout.weights
        if weights.order[columns].min() == weights.order.min():
            return False
        info = None if following is None else self.layout.layers.get(following)
        if info is None:
            return True
        begins = weights.order[columns].min()
        takes = [self.layout.layers.get(source) for source in info.sources or ()]
        return bool(takes) and all(a and a.order is not None and a.order < begins for a in takes)
