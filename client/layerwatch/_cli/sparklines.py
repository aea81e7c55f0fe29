"""A series as a few characters."""

import math
from collections.abc import Collection, Sequence

from rich.text import Text

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
# Otherwise the noise of a steady layer would fill the height, as a real change does.
_LEAST_RATIO = 2.0


def sparkline(values: Sequence[float | None], nonfinite: Collection[int], is_ascii: bool) -> Text:
    """Logarithmic if all values are positive. `!` marks NaN or infinities."""
    known = [value for value in values if value is not None]
    is_log = min(known, default=0) > 0
    heights = [v if v is None else math.log(v) if is_log else v / 2 for v in values]
    levels = [height for height in heights if height is not None]
    least = min(levels, default=0)
    reach = max(max(levels, default=0) - least, math.log(_LEAST_RATIO) * is_log) or 1
    bars, line = _ASCII_BARS if is_ascii else _BARS, Text(no_wrap=True)
    for at, height in enumerate(heights):
        if at in nonfinite:
            line.append("!", "bold magenta")
        else:
            line.append(" " if height is None else bars[round((height - least) / reach * 7)])
    return line
