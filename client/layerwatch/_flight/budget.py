"""Chooses the boundaries that a model can afford, from the time that its first steps take."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import median

from layerwatch._base.stopwatch import now
from layerwatch._hooks.boundaries import Part
from layerwatch._hooks.layers import Layer

# A model begins with at most this many, and keeps that many blocks whatever their time in Python.
MOST_BOUNDARIES, _SURE_BLOCKS = 128, 8
# Likewise of the layers beside the blocks, where it has any.
_SURE_OTHERS = 4
# The first steps compile and allocate, so they are not timed.
_WARM_STEPS, _TIMED_STEPS = 2, 7
# What a boundary and its gradient take in Python, with cold caches, and the share of a step for
# further ones.
_HOOK_SECONDS, _HOOK_SHARE = 200e-6, 0.01
# Bytes read in a second, and the share of a step for reading: on a CPU, and on a device.
_SPEEDS, _READING_SHARES = (10e9, 2e12), (0.005, 0.01)
# So many lie in a cache, and take no longer than their hooks.
_FREE_BYTES = 2 << 20


class Budget:
    """Times a model's first steps, and then says which of its parts stay boundaries."""

    def __init__(self) -> None:
        self._starts: list[float] = []

    def note_step(self) -> bool:
        """Call as a step begins. True once, when enough of them have been timed."""
        if len(self._starts) > _WARM_STEPS + _TIMED_STEPS:
            return False
        self._starts.append(now())
        return len(self._starts) > _WARM_STEPS + _TIMED_STEPS

    def affordable(
        self, parts: Sequence[Part], bytes_read: Mapping[Layer, int], is_on_device: bool
    ) -> set[Layer]:
        """`bytes_read` covers all steps so far. A part that it lacks costs nothing."""
        seconds = median(b - a for a, b in pairwise(self._starts[_WARM_STEPS:]))
        steps = len(self._starts) - 1
        room = (
            max(_READING_SHARES[is_on_device] * seconds * _SPEEDS[is_on_device], _FREE_BYTES)
            * steps
        )
        further = int(_HOOK_SHARE * seconds / _HOOK_SECONDS)
        kept = {part.layer for part in parts if part.layer not in bytes_read}
        for part, is_sure in by_priority([each for each in parts if each.layer in bytes_read]):
            # On a CPU a block's work dwarfs its output. On a device it may not.
            fits = bytes_read[part.layer] <= room or (
                is_sure and part.is_block and not is_on_device
            )
            if fits and (is_sure or further > 0):
                kept.add(part.layer)
                room, further = room - bytes_read[part.layer], further - (not is_sure)
        return kept


def by_priority(parts: Sequence[Part]) -> list[tuple[Part, bool]]:
    """Each part, and whether it is among those that are kept whatever their time in Python."""
    blocks = [part for part in parts if part.is_block] or list(parts)
    places = {part: at for at, part in enumerate(parts)}
    first, last = (places[blocks[0]], places[blocks[-1]]) if blocks else (0, 0)
    # The nearest before the first block shows what that one was given, and what it sent back.
    others = sorted(
        (part for part in parts if part not in blocks),
        key=lambda part: min(abs(places[part] - first), abs(places[part] - last) + 0.5),
    )
    blocks = _spread(blocks)
    sure = [*blocks[:_SURE_BLOCKS], *others[:_SURE_OTHERS]]
    rest = [*blocks[_SURE_BLOCKS:], *others[_SURE_OTHERS:]]
    return [(part, True) for part in sure] + [(part, False) for part in rest]


def _spread(parts: list[Part]) -> list[Part]:
    """In an order of which any beginning lies evenly over the depth, and holds the last one."""
    count, order, pieces = len(parts), dict[int, None](), 1
    while len(order) < count:
        order |= dict.fromkeys(-(-count * piece // pieces) - 1 for piece in range(pieces, 0, -1))
        pieces *= 2
    return [parts[at] for at in order]
