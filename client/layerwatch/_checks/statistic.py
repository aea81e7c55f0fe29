"""Users' own statistics."""

from collections.abc import Callable, Iterable
from typing import Any

from layerwatch._base import arguments
from layerwatch._base.notices import one_line
from layerwatch._base.text import quoted
from layerwatch._checks.tap import Host, Seen, Tap
from layerwatch._checks.target import CALL_KINDS, TENSOR_KINDS, Target, Where
from layerwatch._hooks.backward import Gradients
from layerwatch._hooks.calls import Call
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.selection import Patterns
from layerwatch._recording import metrics
from layerwatch._recording.recorder import Recorder
from layerwatch._steps.moment import Moment
from layerwatch._torch.modes import unobtrusive


class Statistic:
    """A function whose values `watch` records, with the kind `statistic`.

    Args:
        function: Of a tensor, or for the kinds `forward` and `backward`, of `(module, inputs,
            outputs)`. It returns a number, a tensor, a dict of them, or None for no value.
        name: Defaults to the function's.
        layers, exclude: As for `watch`. By default, every layer.
        kinds: Any of `input`, `output`, `grad_input`, `grad_output`, `param` and `param_grad`,
            or of `forward` and `backward`.
        tensors: Names or globs, to choose among a layer's tensors.
        every: Defaults to the run's.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        *,
        layers: Patterns | None = None,
        exclude: Patterns | None = None,
        kinds: str | Iterable[str] = "output",
        tensors: str | Iterable[str] = (),
        every: int | None = None,
    ) -> None:
        self._name = arguments.function_name(function, name)
        self._function = function
        self._where = Where.checked(
            (*TENSOR_KINDS, *CALL_KINDS),
            kinds=kinds,
            layers=layers,
            exclude=exclude,
            tensors=tensors,
            every=every,
        )

    def __repr__(self) -> str:
        return f"<layerwatch.Statistic {self._name!r}>"


def taps_for(given: Any, host: Host, recorder: Recorder, every: int) -> dict[Tap, int]:
    """Each with its interval. A bare function stands for itself on every layer's output."""
    statistics = [
        each if isinstance(each, Statistic) else Statistic(each)
        for each in arguments.listed("statistics", given, Statistic | Callable)
    ]
    taps = [_StatisticTap(each, host, recorder) for each in statistics]
    for position, tap in enumerate(taps):
        if any(tap.collides_with(other) for other in taps[:position]):
            raise ValueError(f"two statistics of one layer are named {tap.name!r}: pass `name=`")
    return {tap: each._where.every or every for tap, each in zip(taps, statistics, strict=True)}


class _StatisticTap(Tap):
    """Calls one statistic's function in one run, and records what it returns."""

    def __init__(self, statistic: Statistic, host: Host, recorder: Recorder) -> None:
        target = Target(host.tree.layers, statistic._where)
        super().__init__(f"the statistic `{statistic._name}`", host, target)
        self.name = statistic._name
        self._function = statistic._function
        self._recorder = recorder

    def collides_with(self, other: "_StatisticTap") -> bool:
        ours, theirs = self.target, other.target
        overlaps = ours.kinds & theirs.kinds and ours.layers & theirs.layers
        return self.name == other.name and bool(overlaps)

    def tensor(self, seen: Seen) -> None:
        if seen.moment.is_repeat and seen.site.kind == "param_grad":
            return
        self._record(seen.site.layer, f"{seen.site.kind}/{seen.name}", seen.moment, seen.value())

    def forward(self, call: Call) -> None:
        sides = (*call.args, *call.kwargs.values()), call.output
        self._record(call.layer, "forward", call.moment, call.layer.module(), *sides)

    def backward(self, layer: Layer, inputs: Gradients, outputs: Gradients, moment: Moment) -> None:
        self._record(layer, "backward", moment, layer.module(), inputs, outputs)

    def _record(self, layer: Layer, subject: str, moment: Moment, *arguments: Any) -> None:
        def refuse(name: str, reason: str) -> None:
            said = f"{self.title} has no value for {quoted(layer.name)}: {reason}"
            self.host.notices.warn(self.title, one_line(said))
            site = layer.sites["statistic"]
            self._recorder.skip(site, f"{name}/{subject}", "the function failed")

        try:
            with unobtrusive():
                result = self._function(*arguments)
        except Exception as error:
            refuse(self.name, f"{type(error).__name__}: {error}")
            return
        for name, value in () if result is None else metrics.named({self.name: result}, refuse):
            self._recorder.value(layer.name, "statistic", f"{name}/{subject}", value, moment)
