"""One training under DeepSpeed, FSDP1, ZeRO and pipelines. test_sharding.py runs it in torchrun."""

import json
import logging
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import layerwatch
from tests.end_to_end.parallel_training import collectives, unwatched
from tests.support import faults
from tests.support.launchers import deepspeed_on_gloo

STEPS = 3
CLIP = 0.5


class Model(nn.Module):
    """Layers that are None belong to another stage. Odd sizes make every kind of padding."""

    def __init__(self, is_tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(4, 16)
        self.blocks = nn.ModuleDict({str(n): faults.Block(nn.LayerNorm) for n in range(4)})
        self.neck, self.head = nn.Linear(16, 5), nn.Linear(5, 1)
        self.stem.bias.requires_grad_(False)
        if is_tied:
            self.blocks["2"].fc.weight = self.blocks["0"].fc.weight

    def forward(self, x):
        x = self.stem(x) if self.stem else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(self.neck(x)) if self.head else x


def groups(model):
    """Three of them, with different rates."""
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    tests = (lambda n: "fc.w" in n, lambda n: "fc.b" in n, lambda n: "fc." not in n)
    return [
        {"params": [p for name, p in trained if test(name)], "lr": rate}
        for test, rate in zip(tests, (0.01, 0.02, 0.03), strict=True)
    ]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.5)


def batch(step, share=0, shares=1, dtype=torch.float32):
    x, y = faults.pairs(step, 2 * faults.ROWS)
    return x.chunk(shares)[share].to(dtype), y[:, :1].chunk(shares)[share]


def error(output, y):
    return (output.float() - y).square().mean()


class Plain:
    """A way to train: its `model` and `optimizer` go to `watch`, and `inner` is the bare model."""

    def __init__(self, wrap=None, optimize=None, clips=False, scaler=None, **options):
        self.inner = Model(**options)
        self.model = wrap(self.inner) if wrap else self.inner
        self.optimizer = optimize(self.model) if optimize else sgd(groups(self.model))
        self.clips, self.scaler = clips, scaler or torch.amp.GradScaler("cpu", enabled=False)
        self.place = (dist.get_rank(), dist.get_world_size()) if wrap else (0, 1)

    def step(self, number):
        parts = (
            [batch(number, *self.place)]
            if self.place[1] > 1
            else [batch(number, n, 2) for n in (0, 1)]
        )
        for x, y in parts:
            self.scaler.scale(error(self.model(x), y) / len(parts)).backward()
        if self.clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class DeepSpeed:
    def __init__(self, stage, zero=(), dtype=torch.float32, optimize=sgd, **config):
        deepspeed = deepspeed_on_gloo()
        self.inner, self.dtype = Model(is_tied=True), dtype
        config |= {
            "train_micro_batch_size_per_gpu": faults.ROWS,
            "gradient_clipping": config.get("gradient_clipping", CLIP),
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, **dict(zero)},
        }
        self.model, self.optimizer, *_ = deepspeed.initialize(
            model=self.inner, optimizer=optimize(groups(self.inner)), config=config
        )

    def step(self, number):
        x, y = batch(number, dist.get_rank(), dist.get_world_size(), self.dtype)
        for _ in range(self.model.gradient_accumulation_steps()):
            self.model.backward(error(self.model(x), y))
            self.model.step()


class Pipeline:
    def __init__(self):
        self.inner = self.model = model = Model()
        self.is_first = dist.get_rank() == 0
        for name in "23" if self.is_first else "01":
            del model.blocks[name]
        for name in ("neck", "head") if self.is_first else ("stem",):
            setattr(model, name, None)
        stage = PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
        self.schedule, self.optimizer = Schedule1F1B(stage, 2, error), sgd(groups(model))

    def step(self, number):
        x, y = batch(number)
        self.schedule.step(x) if self.is_first else self.schedule.step(target=y)
        self.optimizer.step()
        self.optimizer.zero_grad()


class DeepSpeedPipeline:
    def __init__(self):
        deepspeed = deepspeed_on_gloo()
        self.inner = Model()
        layers = [self.inner.stem, *self.inner.blocks.values(), self.inner.neck, self.inner.head]
        module = deepspeed.PipelineModule(layers, 2, loss_fn=error, partition_method="uniform")
        config = {"train_micro_batch_size_per_gpu": 8, "gradient_accumulation_steps": 2}
        self.model, self.optimizer, *_ = deepspeed.initialize(
            model=module, optimizer=sgd(groups(module)), config=config | {"gradient_clipping": 0}
        )

    def step(self, number):
        self.model.train_batch(iter([batch(number, n, 2) for n in (0, 1)]))


def fsdp(strategy="FULL_SHARD", **options):
    return partial(
        FullyShardedDataParallel,
        auto_wrap_policy=ModuleWrapPolicy([faults.Block]),
        sharding_strategy=ShardingStrategy[strategy],
        device_id=torch.device("cpu"),
        **options,
    )


def flat_fsdp(model):
    """Without `use_orig_params`, a unit cannot have a frozen parameter among others."""
    return fsdp()(model.requires_grad_())


def one_group(model):
    return sgd(model.requires_grad_().parameters())


def redundancy(model):
    return ZeroRedundancyOptimizer(groups(model), torch.optim.SGD, lr=0.01, momentum=0.5)


HALF = {"dtype": torch.float16, "fp16": {"enabled": True, "initial_scale_power": 10}}
BRAIN = {"dtype": torch.bfloat16, "bf16": {"enabled": True}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
# Each way, and that of `ALONE` to which it must be equal.
WAYS = {
    "ZeRO 0": (partial(DeepSpeed, 0), "tied"),
    "ZeRO 1": (partial(DeepSpeed, 1), "tied"),
    "ZeRO 2": (partial(DeepSpeed, 2), "tied"),
    "ZeRO 3": (partial(DeepSpeed, 3, {"sub_group_size": 100}), "tied"),
    "ZeRO 2, offloaded": (partial(DeepSpeed, 2, OFFLOAD), "tied"),
    "ZeRO 3, offloaded": (partial(DeepSpeed, 3, OFFLOAD), "tied"),
    "ZeRO 2 in float16": (partial(DeepSpeed, 2, **HALF), "tied"),
    "ZeRO 3 in float16": (partial(DeepSpeed, 3, **HALF), "tied"),
    "ZeRO 1 in bfloat16": (
        partial(DeepSpeed, 1, **BRAIN, data_types={"grad_accum_dtype": "fp32"}),
        "tied",
    ),
    "FSDP1": (partial(Plain, fsdp(use_orig_params=True)), "plain"),
    "FSDP1, flat": (partial(Plain, flat_fsdp, lambda model: sgd(model.parameters())), "one group"),
    "FSDP1, unsharded": (partial(Plain, fsdp("NO_SHARD", use_orig_params=True)), "plain"),
    "FSDP1, scaled": (
        lambda: Plain(fsdp(use_orig_params=True), scaler=ShardedGradScaler("cpu")),
        "plain",
    ),
    "ZeroRedundancyOptimizer": (
        partial(
            Plain, partial(nn.parallel.DistributedDataParallel, broadcast_buffers=False), redundancy
        ),
        "plain",
    ),
    "pipeline": (Pipeline, "plain"),
    "DeepSpeed's pipeline": (DeepSpeedPipeline, "plain"),
}
ALONE = {
    "plain": Plain,
    "tied": partial(Plain, clips=True, is_tied=True),
    "unclipped": partial(Plain, is_tied=True),
    "one group": partial(Plain, optimize=one_group),
}
# The block that goes wrong, on the last rank that has it.
FAULTS = [
    (way, direction, factor, block)
    for way in ("ZeRO 2", "ZeRO 3", "FSDP1, flat", "ZeroRedundancyOptimizer")
    for direction, factor, block in (("forward", "nan", 1), ("back", "nan", 2))
] + [
    ("pipeline", direction, factor, block)
    for direction in ("forward", "back")
    for factor in ("nan", "1e5")
    for block in (1, 2)
]


def train(way, watch=layerwatch.watch, steps=STEPS, **options):
    with watch(way.model, way.optimizer, **{"every": 1} | options) as run:
        for step in range(steps):
            way.step(step)
    return run.id


def with_fault(name, direction, factor, block):
    way = WAYS[name][0]()
    own = (
        getattr(way.inner.blocks, str(block), None)
        if name == "pipeline" or dist.get_rank()
        else None
    )
    with layerwatch.watch(way.model, way.optimizer) as run:
        for step in range(faults.STEP + 3):
            if own is not None:
                factors = faults.factors(float(factor) if step == faults.STEP else 1)
                getattr(own.fault, f"going_{direction}").copy_(factors)
            way.step(step)
        # The rank on which it began is heard last.
        for is_last in (False, True):
            if is_last == (own is not None):
                run.flush()
            dist.barrier()
    return run.id


def overflowing(stage):
    """The run, and which steps the engine skipped."""
    half = HALF | {"fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}}
    way, skipped = DeepSpeed(stage, **half, gradient_accumulation_steps=2), []
    with layerwatch.watch(way.model, every=1) as run:
        for step in range(10):
            way.step(step)
            skipped += [step] * bool(way.optimizer.overflow)
    return run.id, skipped


def unchanged(name):
    """For an unwatched and a watched training: the collectives, and a last output."""
    found = []
    for watch in (unwatched, layerwatch.watch):
        way = WAYS[name][0]()
        calls = collectives(partial(train, way, watch))
        with torch.no_grad():
            found.append([calls, way.model(batch(9, 0, 2)[0]).tolist()])
    return found


def refusal():
    try:
        layerwatch.watch(DeepSpeed(2).model, skip_bad_steps=True)
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    found = {f"overflowing {stage}": overflowing(stage) for stage in (2, 3)}
    found |= {f"unchanged {name}": unchanged(name) for name in ("ZeRO 2", "ZeRO 3", "FSDP1, flat")}
    found["refusal"] = refusal()
    # Without ZeRO, Adam gets one flat master for each group, and SGD one for each parameter.
    for name, optimize in (("Adam", torch.optim.Adam), ("SGD", sgd)):
        unscaled = {"fp16": {"enabled": True, "loss_scale": 1}, "gradient_clipping": 0}
        half = DeepSpeed(0, optimize=optimize, **HALF | unscaled)
        found[f"half precision, {name}"] = train(half)
    logging.getLogger("layerwatch").setLevel("ERROR")
    found |= {str(case): with_fault(*case) for case in FAULTS}
    logging.getLogger("layerwatch").setLevel("WARNING")
    # DeepSpeed's pipeline comes last, since no other engine can follow it.
    found |= {name: train(make()) for name, (make, _) in WAYS.items()}
    dist.barrier()
    if dist.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(found))
    dist.destroy_process_group()
