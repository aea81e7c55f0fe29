"""A Slack incoming webhook."""

import html

from layerwatch_server._delivery.notifier import HttpNotifier, Notification, headline, one_line

# Slack allows 3,000 characters in a section, and escaping can make one five.
_MOST_CHARS = 2900


class SlackNotifier(HttpNotifier):
    """Posts an alert to a Slack incoming webhook, at most one a second."""

    pause_seconds = 1.0

    def send(self, notification: Notification) -> None:
        """Users' names go only into plain text, with the characters of mentions escaped."""
        title = _escaped(headline(notification.alert))
        lines = (title, _escaped(one_line(notification.alert["message"])))
        blocks = [
            {"type": "section", "text": {"type": "plain_text", "text": line, "emoji": False}}
            for line in lines
        ]
        link = {"type": "mrkdwn", "text": f"<{_escaped(notification.link)}|Evidence>"}
        blocks.append({"type": "section", "text": link})
        self.post(self.destination.url, json={"text": title, "mrkdwn": False, "blocks": blocks})


def _escaped(text: str) -> str:
    return html.escape(text, quote=False)[:_MOST_CHARS]
