"""Statistics computed the slow way, and the accuracy that layerwatch promises against them."""

import math

import numpy as np
import pytest
import torch

from layerwatch._kernels.base import FIELDS
from layerwatch_proto import parts


def reference(*tensors):
    """The public fields of the tensors' elements taken together."""
    values = np.concatenate([t.detach().cpu().double().reshape(-1).numpy() for t in tensors])
    finite = values[np.isfinite(values)]
    fields = {
        "numel": len(values),
        "zeros": int((values == 0).sum()),
        "nans": int(np.isnan(values).sum()),
        "infs": int(np.isinf(values).sum()),
    } | dict.fromkeys(("mean", "std", "min", "max", "abs_mean", "l2"))
    if not len(finite):
        return fields
    unit = 2.0 ** (math.frexp(np.abs(finite).max())[1] - 1)
    scaled = finite / unit
    offsets = scaled - scaled[0]
    return fields | {
        "mean": float(scaled[0] + offsets.mean()) * unit,
        "std": float(offsets.std(ddof=1)) * unit if len(finite) > 1 else None,
        "min": float(finite.min()),
        "max": float(finite.max()),
        "abs_mean": float(np.abs(scaled).mean()) * unit,
        "l2": float(np.linalg.norm(scaled)) * unit,
    }


def assert_matches(record, expected, tolerance=1e-4):
    for name, value in expected.items():
        if value is None or name in parts.COUNTS:
            assert record[name] == value, name
        else:
            slack = tolerance / 10 * expected["abs_mean"] if name == "mean" else 0
            assert record[name] == pytest.approx(value, rel=tolerance, abs=slack), name


def as_parts(kernel_rows):
    rows = np.zeros(len(kernel_rows), parts.PART)
    for column, name in enumerate(FIELDS):
        rows[name] = kernel_rows[:, column]
    return parts.Parts(rows)


def public_fields(part):
    """The public fields of a single part."""
    (row,) = part.rows
    finite = parts.finite_count(part.rows)[0]
    fields = {name: int(row[name]) for name in parts.COUNTS}
    fields |= {name: row[name] if finite else None for name in ("mean", "min", "max", "abs_mean")}
    return fields | {
        "l2": parts.l2(part.rows)[0] if finite else None,
        "std": parts.sample_std(part.rows)[0] if finite > 1 else None,
    }


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)
