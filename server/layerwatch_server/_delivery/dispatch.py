"""Keeps one courier at work for each destination."""

from collections.abc import Sequence

from layerwatch_server._delivery.alertmanager import AlertmanagerNotifier
from layerwatch_server._delivery.courier import Courier
from layerwatch_server._delivery.notifier import Notifier
from layerwatch_server._delivery.others import AppriseNotifier
from layerwatch_server._delivery.slack import SlackNotifier
from layerwatch_server._delivery.webhook import WebhookNotifier
from layerwatch_server._store.control import ControlStore

NOTIFIERS: dict[str, type[Notifier]] = {
    "webhook": WebhookNotifier,
    "slack": SlackNotifier,
    "alertmanager": AlertmanagerNotifier,
    "apprise": AppriseNotifier,
}


class Dispatch:
    def __init__(self, control: ControlStore) -> None:
        self.couriers: list[Courier] = []
        self._control = control

    def use(self, notifiers: Sequence[Notifier], public_url: str) -> None:
        wanted = [notifier.destination for notifier in notifiers]
        kept = []
        for courier in self.couriers:
            courier.public_url = public_url
            if courier.destination in wanted:
                kept.append(courier)
            else:
                courier.stop()
        running = [courier.destination for courier in kept]
        new = [each for each in notifiers if each.destination not in running]
        self.couriers = kept + [Courier(self._control, each, public_url) for each in new]
