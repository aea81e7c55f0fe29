"""Users' config, as what can be stored."""

import argparse
import dataclasses
import enum
import json
import math
import os
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch

from layerwatch._base.notices import Refuse
from layerwatch._base.text import as_text
from layerwatch_proto import limits
from layerwatch_proto.masking import masked


def config_json(config: object, refuse: Refuse) -> str:
    """A JSON object, with secrets masked. An entry that cannot be stored is refused alone."""
    entries = {} if config is None else _as_mapping(config)
    if entries is None:
        raise TypeError(
            f"`config` must be a dict, a dataclass or a namespace, not {type(config).__name__}"
        )
    encoded: dict[str, str] = {}
    for key in entries:
        try:
            value = _Converter(refuse).convert(entries[key], _text(key), 2)
            encoded[_text(key)] = json.dumps(masked({_text(key): value}), ensure_ascii=False)[1:-1]
        except Exception as error:
            refuse(_text(key), str(error))
    sizes = {key: len(text.encode()) + 1 for key, text in encoded.items()}
    excess = sum(sizes.values()) + 2 - limits.CONFIG_BYTES
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if excess > 0:
            refuse(key, f"the config is over {limits.CONFIG_BYTES} bytes")
            excess -= sizes[key]
            del encoded[key]
    return "{" + ",".join(encoded.values()) + "}"


def _text(value: object) -> str:
    return as_text(str(value), limits.CONFIG_BYTES)


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    # Transformers' configs, pydantic models and named tuples. The first also hides tokens.
    for method in ("to_dict", "model_dump", "_asdict"):
        if hasattr(type(value), method):
            return _as_mapping(getattr(value, method)())
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


class _TooLargeError(ValueError):
    """An entry is past a limit, and is refused as a whole."""


class _Converter:
    """Turns one entry into what JSON can hold. A member that cannot be read loses only itself."""

    def __init__(self, refuse: Refuse) -> None:
        self._refuse = refuse
        self._budget = limits.CONFIG_BYTES // 2

    def convert(self, value: Any, path: str, depth: int) -> Any:
        self._spend(1)
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, np.ndarray | np.generic | torch.Tensor):
            self._spend(math.prod(value.shape))
            value = value.tolist()
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return int(value) if abs(value) < 2**63 else str(value)
        if isinstance(value, float):
            # JSON has no NaN or Infinity, so they become those words.
            return float(value) if math.isfinite(value) else json.dumps(value)
        entries = _as_mapping(value)
        if entries is None and not isinstance(value, Sequence | Set):
            return _text(os.fspath(value) if isinstance(value, os.PathLike) else value)
        if isinstance(value, str | bytes):
            return _text(value)
        if depth > limits.CONFIG_DEPTH:
            raise _TooLargeError(f"it nests over {limits.CONFIG_DEPTH} levels, or contains itself")
        if entries is not None:
            return {_text(key): item for key, item in self._members(entries, entries, path, depth)}
        items = sorted(value, key=str) if isinstance(value, Set) else value
        readable = dict(self._members(items, range(len(items)), path, depth))
        return [readable.get(index) for index in range(len(items))]

    def _members(
        self, container: Any, keys: Iterable[Any], path: str, depth: int
    ) -> Iterator[tuple[Any, Any]]:
        """OmegaConf resolves each as it is read, and raises for one that is not set."""
        for key in keys:
            try:
                yield key, self.convert(container[key], f"{path}.{key}", depth + 1)
            except _TooLargeError:
                raise
            except Exception as error:
                self._refuse(_text(f"{path}.{key}"), str(error))

    def _spend(self, items: int) -> None:
        self._budget -= items
        if self._budget < 0:
            raise _TooLargeError("it has too many items")
