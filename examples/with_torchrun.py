"""LAYERWATCH_SERVER=local torchrun --standalone --nproc-per-node 2 examples/with_torchrun.py"""

import digits
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

import layerwatch

dist.init_process_group("gloo")
training = digits.datasets()[0]
sampler = DistributedSampler(training)
model = torch.nn.parallel.DistributedDataParallel(digits.network())
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

# Every rank calls `watch`, after `init_process_group`, and they form one run.
with layerwatch.watch(model, optimizer, name="torchrun", project="examples") as run:
    for epoch in range(digits.epochs()):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(training, 32, sampler=sampler):
            loss = cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
if dist.get_rank() == 0:
    print(f"run {run.id}")
dist.destroy_process_group()
