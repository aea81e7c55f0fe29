"""What the alerts need to know of a module's class."""

import re

from torch import nn

from layerwatch._torch.modules import RunningNorm, children, parameters
from layerwatch_proto import messages

# By name, so that other libraries' classes count too, such as `NewGELUActivation` or `DropPath`.
_RECTIFIER = re.compile(r"(?<!Leaky)(?<![PR])ReLU|GELU|SiLU|Swish|Hardswish|Mish")
_DROPS = re.compile(r"Drop|StochasticDepth")
_RATES = ("p", "drop_prob", "dropout")


def role_of(module: nn.Module) -> str:
    name = type(module).__name__
    is_bare_leaf = not children(module) and not parameters(module)
    if _depends_on_mode(module):
        return messages.MODAL
    if is_bare_leaf and _RECTIFIER.search(name):
        return messages.RECTIFIER
    if isinstance(module, nn.Tanh):
        return messages.TANH
    if isinstance(module, nn.Sigmoid):
        return messages.SIGMOID
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return messages.EMBEDDING
    if not children(module) and "Norm" in name:
        return messages.NORM
    if is_bare_leaf and not type(module).__module__.startswith("torch."):
        return messages.CUSTOM
    return ""


def _depends_on_mode(module: nn.Module) -> bool:
    state = vars(module)
    if isinstance(module, RunningNorm):
        return bool(state.get("track_running_stats"))
    drops = isinstance(module, nn.MultiheadAttention | nn.RNNBase) or _DROPS.search(
        type(module).__name__
    )
    return bool(drops) and any(isinstance(r, float) and r > 0 for r in map(state.get, _RATES))
