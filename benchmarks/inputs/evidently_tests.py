"""Runs Evidently's default test of each column. It needs an environment of its own.

It takes a file of pairs of tables, and prints the columns that it flags in each, as JSON.
"""

import json
import sys

import numpy as np
import pandas as pd
from evidently import Report
from evidently.metrics import ValueDrift


def flagged(reference: np.ndarray, current: np.ndarray) -> list[int]:
    names = [f"c{at}" for at in range(reference.shape[1])]
    before, now = (pd.DataFrame(each.astype(float), columns=names) for each in (reference, current))
    report = Report([ValueDrift(column=name) for name in names], include_tests=True)
    tests = report.run(now, before).dict()["tests"]
    return [at for at, test in enumerate(tests) if test["status"] == "FAIL"]


if __name__ == "__main__":
    pairs = np.load(sys.argv[1])
    print(json.dumps([flagged(pairs[f"{n}a"], pairs[f"{n}b"]) for n in range(len(pairs) // 2)]))
