"""Users' text, made fit for the wire."""

import hashlib

from layerwatch_proto import limits


def as_text(text: str, limit: int = limits.TEXT_CHARS) -> str:
    """File names can hold lone surrogates, which UTF-8 cannot."""
    return text[:limit].encode(errors="backslashreplace").decode()[:limit]


def as_name(text: str) -> str:
    """A name that is too long ends in a digest, so that it stays distinct."""
    encoded = text.encode(errors="backslashreplace")
    name = encoded.decode()
    if len(name) <= limits.NAME_CHARS:
        return name
    return f"{name[: limits.NAME_CHARS - 9]}~{hashlib.sha256(encoded).hexdigest()[:8]}"
