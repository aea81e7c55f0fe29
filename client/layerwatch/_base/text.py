"""Users' text, made fit for the wire and for messages."""

import hashlib
from collections.abc import Collection
from difflib import get_close_matches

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


def nearest(wrong: object, names: Collection[str]) -> str:
    """The end of a sentence that refuses a name."""
    close = get_close_matches(str(wrong), names, cutoff=0.4) or [n for n in names if n][:3]
    return f"; the nearest are {', '.join(map(repr, close))}" if close else ""


def require_among(argument: str, value: object, names: Collection[str]) -> None:
    if not isinstance(value, str) or value not in names:
        raise ValueError(f"`{argument}`: {value!r} is not known{nearest(value, names)}")


def quoted(layer: str) -> str:
    return f"`{layer}`" if layer else "the model"
