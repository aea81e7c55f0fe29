"""Links to the dashboard. Those to the user's private server sign the browser in."""

import os
import sys
import webbrowser

from layerwatch._query.client import Client
from layerwatch_proto import tickets


def link(client: Client, run_id: str | None = None) -> str:
    """For standard output. The server must have answered the client."""
    return tickets.link(client.url, run_id, client._http.auth.owner_token, sys.stdout)


def open_in_browser(client: Client, run_id: str | None = None) -> None:
    # Without a screen, `webbrowser` would start a text browser in this terminal.
    if sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        # Other users can see a command's arguments, so this link is a brief one.
        webbrowser.open(tickets.link(client.url, run_id, client._http.auth.owner_token))
