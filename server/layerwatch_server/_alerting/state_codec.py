"""Detectors' state to bytes and back."""

import io
from typing import Any, TypeVar

import msgspec
import numpy as np

_State = TypeVar("_State")


def encode(state: object) -> bytes:
    return msgspec.msgpack.encode(state, enc_hook=_from_numpy)


def decode(data: bytes, state_type: type[_State]) -> _State:
    return msgspec.msgpack.decode(data, type=state_type, dec_hook=_to_numpy)


def _from_numpy(value: Any) -> object:
    if isinstance(value, np.generic):
        return value.item()
    buffer = io.BytesIO()
    np.save(buffer, value, allow_pickle=False)
    return buffer.getvalue()


def _to_numpy(kind: type, data: bytes) -> object:
    return np.load(io.BytesIO(data))
