"""The one line that a missing extra gives."""

from importlib.util import find_spec

_SERVER = (
    "duckdb",
    "fastapi",
    "fastapi_offline",
    "plotly",
    "prometheus_client",
    "pyarrow",
    "uvicorn",
)
_MODULES = {
    "torch": ("torch",),
    "server": _SERVER,
    "clickhouse": ("clickhouse_connect",),
    "demo": ("torch", "sklearn", *_SERVER),
    "lightning": ("pytorch_lightning",),
    "pandas": ("pandas",),
    "tensorboard": ("tensorboard",),
    "transformers": ("transformers", "accelerate"),
}


class MissingExtraError(ImportError):
    """A feature needs one of layerwatch's extras, and that is not installed."""


def require(extra: str, feature: str, *further: str) -> None:
    """`further` names modules of the extra that only this feature needs."""
    for module in (*_MODULES[extra], *further):
        if find_spec(module) is None:
            raise MissingExtraError(
                f"{feature} needs {module}: install layerwatch's `{extra}` extra, "
                f'as with pip install ".[{extra}]" in its folder'
            )
