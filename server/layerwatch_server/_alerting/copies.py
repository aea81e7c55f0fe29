"""Finds the parts of a model that are untrained copies of others, as a target network is."""

from collections import defaultdict
from collections.abc import Mapping

from layerwatch_proto.messages import LayerInfo


def originals(layers: Mapping[str, LayerInfo]) -> dict[str, str]:
    """For each layer inside such a copy, the layer that it is a copy of.

    A frozen block among trained ones is none, and nor is a single layer.
    """
    if len({p.in_optimizer for each in layers.values() for p in each.parameters}) < 2:
        return {}
    forms: defaultdict[str, list[tuple[object, ...]]] = defaultdict(list)
    trained = set()
    for name in sorted(name for name, each in layers.items() if each.parameters):
        parts, own = name.split("."), layers[name].parameters
        for depth in (n for n in range(1, len(parts)) if not parts[n - 1].isdecimal()):
            outer = ".".join(parts[:depth])
            forms[outer].append((*parts[depth:], *((p.name, *(p.shape or ())) for p in own)))
            if any(p.in_optimizer for p in own):
                trained.add(outer)
    by_form = {tuple(forms[name]): name for name in sorted(trained) if len(forms[name]) > 1}
    copies = {n: by_form.get(tuple(form)) for n, form in forms.items() if n not in trained}
    return {
        name: original + name[len(copy) :]
        for copy, original in copies.items()
        if original is not None
        for name in layers
        if name == copy or name.startswith(f"{copy}.")
    }
