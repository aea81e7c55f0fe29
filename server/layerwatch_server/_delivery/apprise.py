"""Email, and the many other services that Apprise reaches."""

import logging

from layerwatch_server._delivery.notifier import (
    DeliveryError,
    Destination,
    Notification,
    Notifier,
    headline,
    one_line,
)

# Some services make mentions or links of these even when they are escaped.
_DEFUSED = str.maketrans({"<": "\u2039", ">": "\u203a", "@": "@\u200b", "]": "]\u200b"})


class AppriseNotifier(Notifier):
    """Sends an alert as plain text to any service that Apprise reaches, such as email."""

    def __init__(self, destination: Destination) -> None:
        import apprise

        super().__init__(destination)
        # Its log lines can hold the address.
        logging.getLogger("apprise").setLevel(logging.CRITICAL)
        self._apprise = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False))
        if not self._apprise.add(destination.url):
            raise ValueError("`url` is not an address that Apprise knows, such as mailto://...")

    def send(self, notification: Notification) -> None:
        import apprise

        body = one_line(notification.alert["message"]).translate(_DEFUSED)
        is_sent = self._apprise.notify(
            body=f"{body}\n\n{notification.link}",
            title=headline(notification.alert).translate(_DEFUSED),
            body_format=apprise.NotifyFormat.TEXT,
        )
        if not is_sent:
            raise DeliveryError("Apprise could not deliver it")
