"""LAYERWATCH_SERVER=local python examples/served_table.py

Serves a classifier of tumours. From request 2,000 on, one column is -1 in a tenth of the rows.
"""

import torch
from sklearn.datasets import load_breast_cancer
from torch import nn

import layerwatch

data = load_breast_cancer()
rows, labels = torch.tensor(data.data, dtype=torch.float32), torch.tensor(data.target)
torch.manual_seed(0)
model = nn.Sequential(nn.BatchNorm1d(30), nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(60):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(rows), labels).backward()
    optimizer.step()

held_back = 0
with layerwatch.watch(
    model.eval(), mode="serve", name="tumours", project="examples", feature_names=data.feature_names
) as run:
    for number in range(3200):
        row = rows[torch.randint(len(rows), (1,))]
        if number >= 2000 and torch.rand(()) < 0.1:
            row[0, 1] = -1
        with torch.inference_mode(), run.label(f"patient-{number}"):
            model(row)
        held_back += (run.score() or 0) > 2
print(f"{held_back} requests would have gone to a person")
print("run", run.id)
