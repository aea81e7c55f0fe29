"""The one line that a missing extra gives."""

from importlib.util import find_spec

_MODULES = {
    "torch": ("torch",),
    "server": ("duckdb", "fastapi", "pyarrow", "uvicorn"),
    "demo": ("torch", "sklearn", "duckdb", "fastapi", "pyarrow", "uvicorn"),
    "lightning": ("pytorch_lightning",),
    "pandas": ("pandas",),
    "tensorboard": ("tensorboard",),
    "transformers": ("transformers", "accelerate"),
}


class MissingExtraError(ImportError):
    pass


def require(extra: str, feature: str) -> None:
    for module in _MODULES[extra]:
        if find_spec(module) is None:
            raise MissingExtraError(
                f"{feature} needs {module}: install layerwatch's `{extra}` extra, "
                f'as with pip install ".[{extra}]" in its folder'
            )
