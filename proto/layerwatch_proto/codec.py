"""Messages to bytes and back."""

import itertools
from typing import Any, cast

import msgpack
import msgspec

from layerwatch_proto import limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import ClientMessage, ServerMessage


def encode(message: ClientMessage | ServerMessage) -> bytes:
    fields = msgspec.to_builtins(message, builtin_types=(bytes,))
    return cast(bytes, msgpack.packb({"v": limits.VERSION, **fields}))


def decode_from_client(frame: bytes | memoryview) -> ClientMessage:
    return cast(ClientMessage, _decode(frame, ClientMessage))


def decode_from_server(frame: bytes | memoryview) -> ServerMessage:
    return cast(ServerMessage, _decode(frame, ServerMessage))


def check_config(text: str) -> None:
    """Refuse a run's config unless it is a JSON object that the API can send back."""
    if len(text.encode()) > limits.CONFIG_BYTES:
        raise ProtocolError("over_limit", f"config is over {limits.CONFIG_BYTES} bytes")
    try:
        # Unlike `json`, msgspec refuses NaN, numbers out of range and lone surrogates.
        level: list[Any] = [msgspec.json.decode(text, type=dict[str, Any])]
    except (msgspec.DecodeError, RecursionError) as error:
        raise ProtocolError("malformed", f"config is not a JSON object: {error}") from None
    for _ in range(limits.CONFIG_DEPTH):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list)
        ]
    if level:
        raise ProtocolError("over_limit", f"config nests over {limits.CONFIG_DEPTH} levels")


def _decode(frame: bytes | memoryview, expected: Any) -> object:
    fields = _unpack(frame)
    try:
        _check_version(fields.get("v"))
        try:
            return msgspec.convert(fields, expected, builtin_types=(bytes,))
        except msgspec.ValidationError as error:
            raise ProtocolError("malformed", str(error)) from None
    except ProtocolError as error:
        stream, seq = fields.get("stream"), fields.get("seq")
        error.stream = stream[:64] if isinstance(stream, str) else None
        error.seq = seq if type(seq) is int else None
        raise


def _unpack(frame: bytes | memoryview) -> dict[str, Any]:
    if len(frame) > limits.MESSAGE_BYTES:
        raise ProtocolError(
            "too_large", f"the message has {len(frame)} bytes; the limit is {limits.MESSAGE_BYTES}"
        )
    containers = itertools.count(1)

    def counted(container: object) -> object:
        if next(containers) > limits.CONTAINERS:
            raise ProtocolError(
                "too_large", f"the message has over {limits.CONTAINERS} arrays and maps"
            )
        return container

    try:
        fields = msgpack.unpackb(
            frame,
            max_array_len=limits.ARRAY_ITEMS,
            max_map_len=limits.MAP_ITEMS,
            max_ext_len=0,
            object_hook=counted,
            list_hook=counted,
        )
    except ValueError as error:
        cause = str(error) or type(error).__name__
        raise ProtocolError("malformed", f"the message is not valid msgpack: {cause}") from None
    if not isinstance(fields, dict):
        raise ProtocolError("malformed", "the message is not a msgpack map")
    return fields


def _check_version(version: object) -> None:
    if type(version) is not int:
        raise ProtocolError("malformed", "the message has no integer version `v`")
    if version != limits.VERSION:
        raise ProtocolError(
            "unknown_version",
            f"protocol version {version} is unknown; this side speaks version {limits.VERSION}",
        )
