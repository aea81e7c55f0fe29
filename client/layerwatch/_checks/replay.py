"""Saves calls of a layer, so that they can be run again."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from layerwatch._hooks.layers import Layer
from layerwatch._hooks.walk import Named
from layerwatch._torch.modes import unobtrusive
from layerwatch._torch.tensors import map_nested


def taken(args: tuple[Any, ...], kwargs: dict[str, Any], inputs: Named) -> dict[str, Any]:
    """Copies, since the call or a later one may overwrite its inputs."""
    with unobtrusive():
        args, kwargs = map_nested(Tensor, _copy, (args, kwargs))
        gpus = {tensor.device for _, tensor in inputs if tensor.is_cuda}
        states = {"cpu": torch.get_rng_state()} | {
            str(device): torch.cuda.get_rng_state(device) for device in gpus
        }
    return {"args": args, "kwargs": kwargs, "random_states": states}


def save(call: dict[str, Any], layer: Layer, step: int, folder: Path) -> Path:
    module = layer.module()
    with unobtrusive():
        # `state_dict` would gather shards, and wait for ranks that never come.
        weights = {name: _copy(parameter) for name, parameter in layer.all_parameters()}
        buffers = {} if module is None else {n: _copy(b) for n, b in module.named_buffers()}
    facts = {"layer": layer.name, "step": step, "training": bool(module and module.training)}
    return write(facts | call | {"state": weights | buffers}, step, folder)


def write(contents: dict[str, Any], step: int, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    # Ranks and runs may share the folder.
    descriptor, name = tempfile.mkstemp(".pt", f"step-{step}-", folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            torch.save(contents, file)
    except BaseException:
        Path(name).unlink()
        raise
    return Path(name)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
