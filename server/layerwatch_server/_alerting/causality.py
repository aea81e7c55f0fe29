"""Whether a model's positions can see later ones."""

from collections.abc import Mapping

from layerwatch_proto.messages import LayerInfo
from layerwatch_proto.signals import ATTENTION_AHEAD
from layerwatch_server._alerting.steps import Step

# Of the queries, the share that see the next position.
_MASKED_SHARE, _OPEN_SHARE = 0.05, 0.8


def is_causal(step: Step, layers: Mapping[str, LayerInfo]) -> bool:
    """All of its attention is masked, or it has none and one recurrence, which runs forward."""
    if shares := step.signals.get(ATTENTION_AHEAD):
        return all(each.max < _MASKED_SHARE for each in shares.values())
    recurrent = [each for each in layers.values() if each.type in ("LSTM", "GRU", "RNN")]
    return len(recurrent) == 1 and not any("reverse" in p.name for p in recurrent[0].parameters)


def sees_ahead(step: Step) -> bool:
    """Any of its attention is not masked."""
    shares = step.signals.get(ATTENTION_AHEAD, {})
    return any(each.mean > _OPEN_SHARE for each in shares.values())


def open_layers(step: Step) -> list[str]:
    """Its attention layers, if none is masked. A decoder beside an encoder has some that are."""
    shares = step.signals.get(ATTENTION_AHEAD, {})
    return list(shares) if all(each.mean > _OPEN_SHARE for each in shares.values()) else []
