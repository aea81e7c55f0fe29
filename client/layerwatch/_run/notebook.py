"""A run's dashboard in a notebook cell."""

import html
import sys
from typing import Any
from urllib.parse import quote


class View:
    """A dashboard's address, which a notebook embeds. It has no token, since those are shared."""

    def __init__(self, server_url: str, run_id: str, height: int) -> None:
        self.url = f"{server_url.rstrip('/')}/#/runs/{quote(run_id, safe='')}"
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
