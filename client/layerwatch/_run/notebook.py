"""A run's dashboard in a notebook cell."""

import html
import sys
from typing import Any
from urllib.parse import urlsplit

from layerwatch_proto import loopback, tickets


class View:
    """A dashboard's address, which a notebook embeds.

    Notebooks are shared, so it holds no token. For a private server it holds a brief ticket.
    """

    def __init__(self, server_url: str, run_id: str, height: int, owner_token: str | None) -> None:
        # A tunnel to a private server ends on loopback too. Another host's page gets no ticket.
        is_near = loopback.is_loopback(urlsplit(server_url).hostname or "")
        self.url = tickets.link(server_url.rstrip("/"), run_id, owner_token if is_near else None)
        self._height = height
        self._shown_in: int | None = None

    def __repr__(self) -> str:
        return self.url

    def _repr_html_(self) -> str:
        url = html.escape(self.url)
        return (
            f'<iframe src="{url}" title="layerwatch" width="100%" height="{self._height}" '
            'style="border: 0"></iframe>'
        )

    def _ipython_display_(self) -> None:
        """Once a cell, though `show` has displayed it and it is the cell's value too."""
        if (shell := _shell()) is not None and self._shown_in != shell.execution_count:
            self._shown_in = shell.execution_count
            shell.display_pub.publish({"text/html": self._repr_html_(), "text/plain": self.url})


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
