"""A mixture of experts whose router sends nearly all tokens to the same few."""

from msgspec import field

from layerwatch_proto import signals
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, and_others, quoted
from layerwatch_server._alerting.lasting import Lasting
from layerwatch_server._alerting.steps import Reading, Step

# Routers are often lopsided at first, and even out.
_SETTLING_STEPS = 100
_SAMPLES = 10
# It has collapsed if it uses no more experts than this many times those that one token takes.
_CHOSEN_FACTOR = 1.3
# Or no more than this share of all.
_USED_SHARE = 1 / 8


class RouterCollapse(Detector[Settings]):
    """Most of a router's experts get next to no tokens."""

    name = "router_collapse"
    plot = Plot.of_signal(signals.EXPERT_LOAD, None, "max")
    defaults = Settings()
    can_lag = worsens = True

    lasting: Lasting = field(default_factory=Lasting)

    def on_step(self, step: Step) -> None:
        loads = step.signals.get(signals.EXPERT_LOAD)
        if not loads or step.number < _SETTLING_STEPS:
            return
        collapsed = {layer: each for layer, each in loads.items() if _has_collapsed(each)}
        finding = None
        if collapsed:
            worst = min(collapsed, key=lambda layer: _experts_in_use(collapsed[layer]))
            load = collapsed[worst]
            finding = Finding(
                step=step.number,
                since=step.number,
                layer=self.layout.origin(worst),
                summary=f"The router {quoted(worst)}{and_others(len(collapsed), 'router')} "
                f"collapsed: about {_experts_in_use(load):.0f} of its {load.numel} experts do the "
                f"work, and one gets {load.max:.0%} of the tokens.",
                advice="Add a load-balancing loss, or raise its weight. In Transformers it takes "
                "`output_router_logits=True`.",
                measure="experts in use",
                observed=_experts_in_use(load),
                expected=load.numel,
            )
        self.lasting.judge(self, step.number, finding, _SAMPLES)


def _experts_in_use(load: Reading) -> float:
    """As many as would give this spread, if they shared the tokens evenly."""
    return load.numel / (1 + (load.spread / load.mean) ** 2)


def _has_collapsed(load: Reading) -> bool:
    chosen = load.mean * load.numel
    fewest = max(_CHOSEN_FACTOR * chosen, _USED_SHARE * load.numel)
    return 0 < 2 * chosen <= load.numel + 1e-3 and _experts_in_use(load) <= fewest
