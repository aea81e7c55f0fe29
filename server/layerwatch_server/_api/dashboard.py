"""Serves the dashboard's files. They hold no data, and the page reads only the public API."""

import gzip
import hashlib
import mimetypes
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from string import Template
from typing import Annotated

from fastapi import FastAPI, Header, Response
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

_FOLDER = Path(__file__).parent.parent / "_dashboard"
# Plotly writes styles and draws heatmaps as images. A notebook may frame the page.
_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; base-uri 'none'; form-action 'none'"
)
_LASTING = {"Cache-Control": "max-age=31536000, immutable"}
_PLOTLY = distribution("plotly")


class _Files(StaticFiles):
    """Serves the dashboard's static files, with their cache and security headers."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_LASTING | {"Content-Security-Policy": _POLICY})
        return response


def install(app: FastAPI) -> None:
    # A browser refuses a module of another type, and some systems' tables give one.
    mimetypes.add_type("text/javascript", ".js")
    # Addresses change with the content, so a browser keeps the files, and never mixes versions.
    files = sorted(path for path in _FOLDER.rglob("*") if path.is_file())
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
    script = f"dashboard/plotly-{_PLOTLY.version}.js"
    page = Template((_FOLDER / "index.html").read_text("utf-8")).substitute(
        files=f"dashboard/{digest}", plotly=script
    )

    @app.get("/", include_in_schema=False)
    async def index() -> HTMLResponse:
        headers = {"Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer"}
        return HTMLResponse(page, headers=headers | {"Cache-Control": "no-cache"})

    @app.get(f"/{script}", include_in_schema=False)
    def plotly(accept_encoding: Annotated[str, Header()] = "") -> Response:
        is_packed = "gzip" in accept_encoding
        headers = _LASTING | {"Vary": "Accept-Encoding"}
        headers |= {"Content-Encoding": "gzip"} if is_packed else {}
        return Response(_plotly_script(is_packed), headers=headers, media_type="text/javascript")

    app.mount(f"/dashboard/{digest}", _Files(directory=_FOLDER))


@cache
def _plotly_script(is_packed: bool) -> bytes:
    script = Path(str(_PLOTLY.locate_file("plotly/package_data/plotly.min.js"))).read_bytes()
    return gzip.compress(script, compresslevel=1) if is_packed else script
