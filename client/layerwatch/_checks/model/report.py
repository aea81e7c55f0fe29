"""The result of `check_model`, and its table."""

import io
from dataclasses import dataclass
from typing import Any

from layerwatch._base.notices import one_line
from layerwatch._checks.model.problems import Problem
from layerwatch._checks.model.trial import Trial

_NUMBERS = ("mean", "std", "min", "max", "zero_share", "grad_rms")


@dataclass(frozen=True, repr=False)
class ModelReport:
    """What `check_model` measured in each layer, and the problems that it found."""

    # One for each output of a layer, in the order in which they were computed.
    layers: list[dict[str, Any]]
    problems: list[Problem]
    # What could not be tested, and why.
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        return f"<layerwatch report: {len(self.layers)} outputs, {len(self.problems)} problems>"

    def __str__(self) -> str:
        findings = [f"{each.kind}: {each.message}" for each in self.problems] or ["No problems."]
        return "\n".join([self._table(), *(one_line(line, 1000) for line in findings + self.notes)])

    def _table(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Column, Table
        from rich.text import Text

        numbers = (Column(name, justify="right") for name in ("parameters", *_NUMBERS))
        table = Table("layer", "type", "output", *numbers, box=box.ASCII2, show_edge=False)
        for row in self.layers:
            name = "" if row["tensor"] == "0" else f"{row['tensor']}: "
            cells = [
                row["layer"] or "(model)",
                row["type"],
                f"{name}{row['dtype']}{row['shape'] or []}",
                f"{row['parameters']:,}" if row["parameters"] else "",
                *("" if row[each] is None else f"{row[each]:.3g}" for each in _NUMBERS),
            ]
            table.add_row(*(Text(one_line(cell)) for cell in cells))
        text = io.StringIO()
        Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
        return text.getvalue()


def rows_of(trial: Trial) -> list[dict[str, Any]]:
    """As in records, the statistics are over the finite elements."""
    sizes: dict[object, int] = {}
    for each in trial.parameters:
        sizes[each.layer] = sizes.get(each.layer, 0) + int(each.values.numel)
    rows = []
    for each in trial.outputs.values():
        values = each.values
        moments = {"mean": values.mean, "std": values.std, "min": values.min, "max": values.max}
        rows.append(
            {
                "layer": each.layer.name,
                "type": each.layer.module_type.__name__,
                "tensor": each.name,
                "shape": each.shape,
                "dtype": str(each.dtype).removeprefix("torch."),
                "parameters": sizes.pop(each.layer, 0),
                **{n: v if values.finite > (n == "std") else None for n, v in moments.items()},
                "zero_share": values.zeros / values.numel if values.numel else None,
                "nans": int(values.nans),
                "infs": int(values.infs),
                "grad_rms": None if each.gradient is None else each.gradient.rms,
            }
        )
    return rows
