"""Changes other libraries' functions in such a way that our errors never reach the program."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from layerwatch._base.notices import guarded


def before(owner: object, name: str, listener: Callable[..., object]) -> Callable[[], None]:
    """Calls the listener with each call's arguments. The result takes the patch off again."""
    original, listen = getattr(owner, name), guarded(listener)

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        listen(*args, **kwargs)
        return original(*args, **kwargs)

    return replace(owner, name, patched)


def after(owner: object, name: str, listener: Callable[..., object]) -> None:
    """Calls the listener with each call's result and arguments."""
    original, listen = getattr(owner, name), guarded(listener)

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        listen(result, *args, **kwargs)
        return result

    replace(owner, name, patched)


def replace(owner: object, name: str, patched: object) -> Callable[[], None]:
    original = getattr(owner, name)
    setattr(owner, name, patched)

    def restore() -> None:
        # Another patch may lie around this one by now, and still calls it.
        if getattr(owner, name) is patched:
            setattr(owner, name, original)

    return restore
