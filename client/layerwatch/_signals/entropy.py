"""The entropy of distributions that are given by their logarithms."""

from torch import Tensor

# The exponential of less is zero or denormal, which is slow, and minus infinity would give NaN.
_LEAST_LOGARITHM = -80.0


def entropy(logarithms: Tensor) -> Tensor:
    """Along the last dimension. `torch.special.entr` takes several times as long on a CPU."""
    kept = logarithms.clamp(min=_LEAST_LOGARITHM)
    return -kept.exp().mul_(kept).sum(-1)
