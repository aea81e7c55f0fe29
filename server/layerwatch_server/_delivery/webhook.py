"""A signed webhook, after the Standard Webhooks specification."""

import json
from datetime import UTC, datetime

from layerwatch_server._delivery.notifier import Destination, HttpNotifier, Notice

_FEWEST_SECRET_CHARS = 32


class WebhookNotifier(HttpNotifier):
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
                "`secret` must be 24 or more bytes in base64, as from `openssl rand -base64 32`"
            ) from None

    def send(self, notice: Notice) -> None:
        happened, now = datetime.fromtimestamp(notice.time, UTC), datetime.now(UTC)
        data = notice.alert | {"link": notice.link}
        body = json.dumps(
            {"type": f"alert.{notice.type}", "timestamp": happened.isoformat(), "data": data}
        )
        headers = {
            "content-type": "application/json",
            "webhook-id": notice.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(notice.id, now, body),
        }
        self.post(self.destination.url, content=body, headers=headers)
