"""One training under several kinds of parallelism. test_distributed.py runs it in torchrun."""

import copy
import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import layerwatch

STEPS = 3
CHECKS = [layerwatch.checks.nan_guard(), layerwatch.checks.finite(), layerwatch.checks.in_range(-9)]


def build():
    torch.manual_seed(0)
    # The last layer's one row leaves a rank with an empty shard.
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 1))


def unwatched(*args, **options):
    return nullcontext(SimpleNamespace(id=None))


def train(model, share=0, shares=1, watch=layerwatch.watch, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    with watch(model, optimizer, every=1, **options) as run:
        for step in range(STEPS):
            x = torch.randn(8, 8, generator=torch.Generator().manual_seed(step))
            model(x.chunk(shares)[share]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return run.id


def sharded(model, mesh):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def split(model, mesh, **style):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(**style), "2": RowwiseParallel()})


def collectives(function):
    with torch.profiler.profile() as profile:
        function()
    return sorted(event.name for event in profile.events() if event.name.startswith("c10d::"))


def two_ranks(rank):
    mesh = init_device_mesh("cpu", (2,))
    odd_one = build()
    odd_one[0].weight.data += rank
    found = {
        "ddp": train(nn.parallel.DistributedDataParallel(build()), rank, 2),
        "fsdp": train(sharded(build(), mesh), rank, 2, checks=CHECKS),
        "tensor parallel": train(split(build(), mesh)),
        "tensor parallel with DTensor outputs": train(split(build(), mesh, use_local_output=False)),
        "a rank that differs": train(odd_one),
        "collectives": [
            collectives(lambda: train(split(build(), mesh), watch=watch, checks=CHECKS))  # noqa: B023
            for watch in (unwatched, layerwatch.watch)
        ],
    }
    identity = nn.Identity()
    with layerwatch.watch(identity) as run:
        identity(DTensor.from_local(torch.ones(2), mesh, [Partial()]))
    found["partial"] = run.id
    compiled = nn.parallel.DistributedDataParallel(copy.deepcopy(build()))
    found["compiled ddp"] = train(torch.compile(compiled, backend="aot_eager"), rank, 2)
    model = sharded(build(), mesh)
    found["one shard"] = train(model, rank, 2, server=None if rank == 0 else False)
    return found


def four_ranks(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    return {
        "hybrid sharding": train(sharded(build(), mesh), rank, 4),
        "fsdp and tensor parallel": train(
            sharded(split(build(), mesh["tensor"]), mesh["data"]), rank // 2, 2
        ),
    }


if __name__ == "__main__":
    dist.init_process_group("gloo")
    runs = {2: two_ranks, 4: four_ranks}[dist.get_world_size()](dist.get_rank())
    dist.barrier()
    if dist.get_rank() == 0:
        json.dump(runs, sys.stdout)
    dist.destroy_process_group()
