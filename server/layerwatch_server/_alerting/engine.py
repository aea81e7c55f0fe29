"""Runs the rules on one stream."""

import logging
from collections.abc import Sequence

from layerwatch_proto.parts import Parts
from layerwatch_server._alerting import incidents
from layerwatch_server._alerting.nonfinite import NonFinite
from layerwatch_server._alerting.rule import Rule, Window
from layerwatch_server._catalogue import Catalogue
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.rows import StreamRow

logger = logging.getLogger("layerwatch_server")

RULES: Sequence[type[Rule]] = [NonFinite]


class StreamRules:
    def __init__(
        self, control: ControlStore, stream: StreamRow, catalogue: Catalogue, errors: dict[str, str]
    ) -> None:
        self._control = control
        self._stream = stream
        self._catalogue = catalogue
        self._errors = errors
        self._states = {r.name: control.alerts.rule_state(stream.number, r.name) for r in RULES}
        self._rules = [rule(self._states[rule.name]) for rule in RULES]

    def evaluate(self, parts: Parts, now: float) -> None:
        """Call inside the transaction that notes the batch, so that no batch counts twice."""
        if not len(parts):
            return
        catalogue, stream = self._catalogue, self._stream
        window = Window(now, parts.rows, catalogue.series, catalogue.layers, stream.start_step)
        for rule in self._rules:
            try:
                findings, state = list(rule.evaluate(window)), rule.state()
            except Exception as error:
                if rule.name not in self._errors:
                    logger.exception("rule %s failed; ingest and the other rules go on", rule.name)
                self._errors[rule.name] = f"{type(error).__name__}: {error}"[:500]
                continue
            for finding in findings:
                incidents.apply(self._control, stream, rule.name, finding, now)
            if state != self._states[rule.name]:
                self._control.alerts.save_rule_state(stream.number, rule.name, state)
                self._states[rule.name] = state
