"""A token holds a secret and its server's public key, so one string secures both ports."""

import base64
import hashlib
import re
import secrets
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

_PREFIX = "lw_"
_FORM = re.compile(rf"{_PREFIX}[0-9A-Za-z_-]{{86}}")
_KEY_BYTES = 32
MALFORMED = "the token is not one that `layerwatch-server token create` printed, or is cut short"


@dataclass(frozen=True)
class Keys:
    """The CURVE keys that follow from a token, in Z85.

    The server stores only `public`, from which the token cannot be found.
    """

    secret: bytes = field(repr=False)
    public: bytes
    server: bytes


def create(server_key: bytes) -> str:
    return _joined(secrets.token_bytes(_KEY_BYTES), server_key)


def create_for_owner() -> str:
    """A private server's own keys follow from its owner's token, so one file serves both ends."""
    seed = secrets.token_bytes(_KEY_BYTES)
    return _joined(seed, _server_keys(seed)[0])


def is_for_owner(token: str) -> bool:
    return keys_of(token).server == private_server_keys(token)[0]


def private_server_keys(token: str) -> tuple[bytes, bytes]:
    """The public and the secret one."""
    return _server_keys(_content(token)[:_KEY_BYTES])


def keys_of(token: str) -> Keys:
    server_key = z85.encode(_content(token)[_KEY_BYTES:])
    secret = z85.encode(hashlib.sha256(b"layerwatch curve " + token.encode()).digest())
    return Keys(secret, zmq.curve_public(secret), server_key)


def _server_keys(seed: bytes) -> tuple[bytes, bytes]:
    secret = z85.encode(hashlib.sha256(b"layerwatch server " + seed).digest())
    return zmq.curve_public(secret), secret


def _joined(seed: bytes, server_key: bytes) -> str:
    return _PREFIX + base64.urlsafe_b64encode(seed + z85.decode(server_key)).decode().rstrip("=")


def _content(token: str) -> bytes:
    if not _FORM.fullmatch(token):
        raise ValueError(MALFORMED)
    return base64.urlsafe_b64decode(token.removeprefix(_PREFIX) + "==")
