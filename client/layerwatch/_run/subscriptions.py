"""Which of layerwatch's own observers want what, and how often."""

from collections.abc import Mapping
from functools import partial

from layerwatch._base.notices import Notices
from layerwatch._hooks.late_hooks import LateHooksCheck
from layerwatch._hooks.layers import Layer, Site
from layerwatch._hooks.observer import Subscription
from layerwatch._hooks.selection import Selection
from layerwatch._hooks.surgery import SurgeryCheck
from layerwatch._recording.recorder import Recorder
from layerwatch._recording.survey import Survey


def for_records(
    recorder: Recorder,
    survey: Survey,
    selection: Selection,
    every: int,
    inputs_every: int,
    kinds_every: Mapping[str, int],
) -> list[Subscription]:
    def is_due_every(interval: int, site: Site) -> bool:
        is_due = kinds_every.get(site.kind, every) == interval
        return is_due and site in selection and not _is_model_input(site)

    def wants_input(site: Site) -> bool:
        return site in selection and _is_model_input(site)

    return [
        *(
            Subscription(recorder, partial(is_due_every, interval), interval, interval)
            for interval in sorted({every, *kinds_every.values()})
        ),
        Subscription(recorder, wants_input, inputs_every, every, reaches_layers=False),
        Subscription(survey, survey.wants, every, every),
    ]


def for_blind_spots(
    layers: list[Layer], recorder: Recorder, selection: Selection, every: int, notices: Notices
) -> list[Subscription]:
    observers = SurgeryCheck(layers, recorder, notices), LateHooksCheck(layers, selection, notices)
    return [Subscription(observer, observer.wants, every, every) for observer in observers]


def _is_model_input(site: Site) -> bool:
    return site.layer.is_root and site.kind == "input"
