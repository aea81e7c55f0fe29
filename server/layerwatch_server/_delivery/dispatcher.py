"""Keeps one worker running for each destination."""

from collections.abc import Sequence

from layerwatch_server._delivery.alertmanager import AlertmanagerNotifier
from layerwatch_server._delivery.apprise import AppriseNotifier
from layerwatch_server._delivery.notifier import Notifier
from layerwatch_server._delivery.slack import SlackNotifier
from layerwatch_server._delivery.webhook import WebhookNotifier
from layerwatch_server._delivery.worker import DeliveryWorker
from layerwatch_server._store.control import ControlStore

NOTIFIERS: dict[str, type[Notifier]] = {
    "webhook": WebhookNotifier,
    "slack": SlackNotifier,
    "alertmanager": AlertmanagerNotifier,
    "apprise": AppriseNotifier,
}


class Dispatcher:
    """Starts and stops delivery workers to match the configured destinations.

    The thread that applies the configuration calls `use`. Any thread may read `workers`.
    """

    def __init__(self, control: ControlStore) -> None:
        self.workers: list[DeliveryWorker] = []
        self._control = control

    def use(self, notifiers: Sequence[Notifier], public_url: str) -> None:
        wanted = [notifier.destination for notifier in notifiers]
        kept = []
        for worker in self.workers:
            worker.public_url = public_url
            if worker.destination in wanted:
                kept.append(worker)
            else:
                worker.stop()
        running = [worker.destination for worker in kept]
        new = [each for each in notifiers if each.destination not in running]
        self.workers = kept + [DeliveryWorker(self._control, each, public_url) for each in new]
