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
    content = secrets.token_bytes(_KEY_BYTES) + z85.decode(server_key)
    return _PREFIX + base64.urlsafe_b64encode(content).decode().rstrip("=")


def keys_of(token: str) -> Keys:
    if not _FORM.fullmatch(token):
        raise ValueError(MALFORMED)
    content = base64.urlsafe_b64decode(token.removeprefix(_PREFIX) + "==")
    secret = z85.encode(hashlib.sha256(b"layerwatch curve " + token.encode()).digest())
    return Keys(secret, zmq.curve_public(secret), z85.encode(content[_KEY_BYTES:]))
