"""Python imports this by itself, in each process of a program that `layerwatch run` has started."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec


def _start() -> None:
    # The program sees the path that it would have had.
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [each for each in sys.path if each != here]
    own = sys.modules.pop(__name__)
    try:
        # This file has hidden the system's.
        if find_spec(__name__) is not None:
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)
    if find_spec("layerwatch") is not None:
        import_module("layerwatch._launcher.process").start()
    elif os.environ.get("LAYERWATCH_LAUNCHED") == str(os.getpid()):
        print(f"layerwatch: not watching: {sys.executable} lacks layerwatch", file=sys.stderr)


_start()
