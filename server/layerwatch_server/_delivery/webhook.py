"""A signed webhook, after the Standard Webhooks specification."""

import json
from datetime import UTC, datetime

from layerwatch_server._delivery.notifier import Destination, HttpNotifier, Notification

_FEWEST_SECRET_CHARS = 32


class WebhookNotifier(HttpNotifier):
    """Posts an alert as JSON, signed with the destination's secret."""

    def __init__(self, destination: Destination) -> None:
        from standardwebhooks import Webhook

        super().__init__(destination)
        secret = (destination.secret or "").removeprefix("whsec_")
        try:
            if len(secret) < _FEWEST_SECRET_CHARS:
                raise ValueError(secret)
            self._signer = Webhook(secret)
        except ValueError:
            raise ValueError(
                "a webhook needs a `secret` of 24 or more bytes in base64, "
                "as from `openssl rand -base64 32`"
            ) from None

    def send(self, notification: Notification) -> None:
        happened, now = datetime.fromtimestamp(notification.time, UTC), datetime.now(UTC)
        data = notification.alert | {"link": notification.link}
        body = json.dumps(
            {"type": f"alert.{notification.type}", "timestamp": happened.isoformat(), "data": data}
        )
        headers = {
            "content-type": "application/json",
            "webhook-id": notification.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(notification.id, now, body),
        }
        self.post(self.destination.url, content=body, headers=headers)
