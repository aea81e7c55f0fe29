"""Which groups of detectors have the data that they need, and what would supply the rest."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from layerwatch_proto import signals
from layerwatch_proto.boundaries import measured_by
from layerwatch_proto.messages import LayerInfo, Mode
from layerwatch_server._alerting.losses import loss_kind
from layerwatch_server._store.rows import SeriesName

Status = Literal["working", "lacking"]

_KINDS = "Leave `kinds` out of `watch`, or add {} to it."
_OPTIMIZER = "Pass the optimizer: `layerwatch.watch(model, optimizer)`."
_UNCOMPILED = "Run a few hundred steps without `torch.compile`, with torch's own {}."
_ATTENTION, _EXPERTS = re.compile("Attention|Attn"), re.compile("Mo[eE]|Router|Experts")
_LANGUAGE = re.compile("CausalLM|LMHead|MaskedLM|GPT$")


class Group(NamedTuple):
    """Detectors that need the same data."""

    group: str
    detectors: list[str]
    status: Status
    remedy: str | None


def of_run(
    series: Sequence[SeriesName], layers: Mapping[str, LayerInfo], mode: Mode
) -> list[Group]:
    """Without the groups that the model has no use for."""
    return [
        Group(name, detectors.split(), *(("working", None) if has_data else ("lacking", remedy)))
        for name, has_data, remedy, detectors in _groups(series, layers, mode)
    ]


def _groups(
    series: Sequence[SeriesName], layers: Mapping[str, LayerInfo], mode: Mode
) -> Iterator[tuple[str, bool, str, str]]:
    kinds = {each.kind for each in series}
    own = {each.tensor for each in series if each.kind in ("signal", "state")}
    losses = {loss_kind(each.tensor) for each in series if each.kind == "metric"}
    types = " ".join({each.type for each in layers.values()})
    has_optimizer = any(p.in_optimizer for each in layers.values() for p in each.parameters)

    def of_signals(remedy: str) -> str:
        return remedy if "signal" in kinds else _KINDS.format('"signal"')

    yield (
        "inputs",
        "input" in kinds,
        'Call the watched model itself, with tensors, and keep "input" among any `kinds`.',
        "odd_input input_shift input_drift input_form repeated_input"
        + (
            " unfamiliar_inputs output_shift"
            if mode == "serve"
            else " duplicate_batches validation_skew"
        ),
    )
    if mode == "serve":
        return
    yield (
        "single steps",
        any(measured_by(each.kind, each.tensor) for each in series),
        "Leave `boundaries=False` out of `watch`.",
        "explosion non_finite",
    )
    yield (
        "layers",
        {"output", "param"} <= kinds,
        _KINDS.format('"output" and "param"'),
        "poor_initialization dead_units saturated_units activation_jump activation_growth "
        "weight_jump weight_growth mostly_frozen",
    )
    yield (
        "gradients",
        {"grad_output", "param_grad"} <= kinds,
        'Call `backward`, and keep "grad_output" and "param_grad" among any `kinds`.',
        "missing_gradients vanishing_gradients exploding_gradients gradient_spike",
    )
    yield (
        "updates",
        "update" in kinds,
        _KINDS.format('"update"') if has_optimizer else _OPTIMIZER,
        "update_ratio stuck_parameters rounded_updates piling_gradients unoptimized_parameters "
        "eval_mode loss_scale_collapse",
    )
    has_labels = signals.COUNTED_SHARE in own
    is_supervised = signals.CRITERION in own and (has_labels or signals.MOSTLY_TRAINS in own)
    yield (
        "loss",
        bool(losses & {"main", "other"}) or (is_supervised and signals.LOSS in own),
        "Log it: `run.log(loss=loss)`.",
        "loss_spike loss_divergence stalled_loss",
    )
    yield (
        "validation",
        "validation" in losses,
        "Log its loss: `run.log(val_loss=loss)`.",
        "overfitting",
    )
    yield (
        "objective",
        signals.CRITERION in own,
        of_signals("Compute the loss with one of torch's criteria, such as `cross_entropy`."),
        "wrong_loss",
    )
    # Such as a language model that returns only its loss.
    hides_scores = "Embedding" in types and signals.CRITERION in own and signals.CLASSES not in own
    if signals.PADDING_SHARE in own or _LANGUAGE.search(types) or hides_scores:
        yield (
            "labels",
            signals.PADDING_SHARE in own,
            of_signals("Have the model return its logits, and train it by cross-entropy."),
            "label_offset no_causal_mask padding_in_loss no_labels no_end_token",
        )
    if signals.ATTENTION_LOGIT in own or _ATTENTION.search(types):
        remedy = of_signals(_UNCOMPILED.format("attention"))
        yield "attention", signals.ATTENTION_LOGIT in own, remedy, "attention_collapse"
    if signals.EXPERT_LOAD in own or _EXPERTS.search(types):
        remedy = of_signals(_UNCOMPILED.format("`topk`"))
        yield "experts", signals.EXPERT_LOAD in own, remedy, "router_collapse"
    yield (
        "schedule and timing",
        signals.STEP_SECONDS in own,
        _KINDS.format('"signal"') if has_optimizer else _OPTIMIZER,
        "hasty_schedule slow_steps starved_model straggler memory_creep random_validation",
    )
