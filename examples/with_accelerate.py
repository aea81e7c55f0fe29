"""LAYERWATCH_SERVER=local accelerate launch examples/with_accelerate.py"""

import digits
import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import layerwatch

accelerator = Accelerator(gradient_accumulation_steps=2)
model = digits.network()
model, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.Adam(model.parameters(), lr=3e-3),
    DataLoader(digits.datasets()[0], 32, shuffle=True),
)

# The prepared optimizer brings its loss scaler, if there is one.
with layerwatch.watch(model, optimizer, name="accelerate", project="examples") as run:
    for _ in range(digits.epochs()):
        for images, labels in loader:
            with accelerator.accumulate(model):
                loss = cross_entropy(model(images), labels)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                run.log(loss=loss)
accelerator.print(f"run {run.id}")
accelerator.end_training()
