"""The demo's service of a table, one of whose columns breaks."""

from collections.abc import Callable

import torch
from sklearn.datasets import load_wine
from torch import nn

import layerwatch

REQUESTS, FAULT_REQUEST = 2600, 1500
COLUMN = "magnesium"


def serve(server: str, on_request: Callable[[], None]) -> str:
    torch.manual_seed(0)
    wine = load_wine()
    rows, kinds = torch.tensor(wine.data, dtype=torch.float32), torch.tensor(wine.target)
    model = nn.Sequential(nn.BatchNorm1d(13), nn.Linear(13, 16), nn.ReLU(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(rows), kinds).backward()
        optimizer.step()
    with layerwatch.watch(
        model.eval(),
        mode="serve",
        name="table",
        project="demo",
        server=server,
        window=0.1,
        feature_names=wine.feature_names,
    ) as run:
        for number in range(REQUESTS):
            row = rows[torch.randint(len(rows), (1,))]
            if number >= FAULT_REQUEST:
                row[0, wine.feature_names.index(COLUMN)] /= 1000
            with torch.no_grad(), run.label(f"sample-{number}"):
                model(row)
            on_request()
    return run.id
