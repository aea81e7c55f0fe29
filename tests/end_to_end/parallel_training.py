"""One training under several kinds of parallelism. test_distributed.py runs it in torchrun."""

import copy
import json
import logging
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import layerwatch
from tests.support import faults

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


def with_one_bad_rank(rank, wrap, where, factor, **options):
    """The run's id, and whether the bad step left every rank's model as it was."""
    torch.manual_seed(0)
    model = faults.Model(norm=nn.BatchNorm1d if options else nn.LayerNorm)
    forward, optimizer = wrap(model), faults.adam(model)
    with layerwatch.watch(model, optimizer, **options) as run:
        train = partial(faults.train, model, optimizer, run, forward=forward)
        train(None, None, steps=faults.STEP)
        before = copy.deepcopy(model.state_dict())
        train(where if rank else None, faults.factors(factor), steps=1, at=[0])
        pairs = zip(before.values(), model.state_dict().values(), strict=True)
        is_kept = torch.tensor(all(torch.equal(*map(local, pair)) for pair in pairs))
        train(None, None, steps=3)
        # The rank on which it began is heard last.
        for turn in range(2):
            if turn == rank:
                run.flush()
            dist.barrier()
    dist.all_reduce(is_kept, dist.ReduceOp.MIN)
    return run.id, bool(is_kept)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def bad_ranks(rank, mesh):
    ddp = partial(nn.parallel.DistributedDataParallel, broadcast_buffers=False)
    skipping = {"skip_bad_steps": True}

    def fsdp(model):
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        return model

    return {
        "a NaN on one rank": with_one_bad_rank(rank, ddp, "backward", faults.NAN),
        "an explosion on one rank": with_one_bad_rank(rank, ddp, "forward", 1e3),
        "a skipped spike": with_one_bad_rank(rank, ddp, "backward", 1e5, **skipping),
        "a skipped NaN, sharded": with_one_bad_rank(rank, fsdp, "forward", faults.NAN, **skipping),
    }


def with_a_changed_weight(rank, ranks, factor, **options):
    """The model itself is watched, as under a trainer."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(6)))
    forward, optimizer = nn.parallel.DistributedDataParallel(model), faults.adam(model)
    with layerwatch.watch(model, optimizer, every=2, dense_steps=0, **options) as run:
        for step in range(70):
            if step == 30 and rank in ranks:
                model[3][0].weight.data[0, 0] *= factor
            x = torch.randn(16, 8, generator=torch.Generator().manual_seed(2 * step + rank))
            (forward(x) - x / 4).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        # The replica is heard first.
        for turn in (1, 0):
            if turn == rank:
                run.flush()
            dist.barrier()
    return run.id


def replicas(rank):
    return {
        "alike replicas": with_a_changed_weight(rank, [], 1),
        "every replica": with_a_changed_weight(rank, [], 1, every_replica=True),
        "a drifting replica": with_a_changed_weight(rank, [1], 1.05),
        "a NaN weight": with_a_changed_weight(rank, [0, 1], torch.nan),
    }


def alone_in_skipping(rank):
    """Whether it trained, and did not hang."""
    with mock.patch("layerwatch._flight.ranks._PATIENCE_SECONDS", 0.2):
        model = nn.parallel.DistributedDataParallel(build())
        train(model, rank, 2, server=False, skip_bad_steps=rank == 0)
    return not torch.equal(model.module[0].weight, build()[0].weight)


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
    logging.getLogger("layerwatch").setLevel("ERROR")
    found |= replicas(rank)
    return found | bad_ranks(rank, mesh) | {"alone in skipping": alone_in_skipping(rank)}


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
