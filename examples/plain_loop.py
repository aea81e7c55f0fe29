"""LAYERWATCH_SERVER=local python examples/plain_loop.py"""

import digits
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import layerwatch

training, validation = digits.datasets()
model = digits.network()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

with layerwatch.watch(model, optimizer, name="plain-loop", project="examples") as run:
    for _ in range(digits.epochs()):
        model.train()
        for images, labels in DataLoader(training, 64, shuffle=True):
            loss = cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
        model.eval()
        with torch.no_grad():
            for images, labels in DataLoader(validation, 128):
                run.log({"val/accuracy": model(images).argmax(1) == labels})
print(f"run {run.id}")
