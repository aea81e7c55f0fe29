"""Trains in a fork for each private name of torch's, in which layerwatch does not find that name.

The name is taken from torch while layerwatch looks for it, and then put back, as if torch had
renamed it everywhere else. Prints a line of JSON for each. Without arguments, it prints the names.
"""

import copy
import json
import logging
import os
import pkgutil
import sys
import traceback
from contextlib import contextmanager
from operator import attrgetter

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from layerwatch._torch import private


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False))


def train(model, watch, is_compiled):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    run = watch(model, optimizer, scaler=scaler, server=False, every=2)
    call = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
    for step in range(3):
        scaler.scale(call(torch.full((3, 4), step + 1.0)).square().mean()).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    return run


def outcome(start):
    import layerwatch

    train(expected := copy.deepcopy(start), lambda *args, **options: None, is_compiled=False)
    said, found = [], {}
    handler = logging.Handler()
    handler.emit = lambda record: said.append(handler.format(record))
    logging.getLogger("layerwatch").addHandler(handler)
    for how in ("eager", "compiled"):
        with train(model := copy.deepcopy(start), layerwatch.watch, how == "compiled") as run:
            frame = run.dataframe().query("kind != 'signal'")
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
        found[how] = {f"{r.step} {r.layer} {r.kind} {r.tensor}": r.l2 for r in frame.itertuples()}
    return found | {"said": said, "needed": private.needed}


@contextmanager
def taken_away(name):
    module, _, path = name.partition(":")
    owner, _, last = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner}")
    try:
        value = getattr(owner, last)
        delattr(owner, last)
    except (AttributeError, TypeError):  # Native, inherited or another build's.
        raise AttributeError(name) from None
    try:
        yield
    finally:
        setattr(owner, last, value)


def hide(names):
    def resolve(name):
        if name not in names:
            return pkgutil.resolve_name(name)
        with taken_away(name):
            return pkgutil.resolve_name(name)

    def getter(attribute):
        is_hidden = any(name.endswith(f".{attribute}") and ":" not in name for name in names)
        return attrgetter("taken_away" if is_hidden else attribute)

    private.resolve_name, private.attrgetter = resolve, getter


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    start = Model()
    # This loads the compiler once for all forks. Autograd, once used, may not survive a fork.
    with torch.no_grad():
        torch.compile(start, backend="aot_eager")(torch.ones(3, 4))
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    import numba, pandas  # noqa: E401, F401, I001

    for names in sys.argv[1:] or [""]:
        if (child := os.fork()) == 0:
            # Torch remakes its thread pool after a fork. Left to autograd's threads, that races.
            torch.set_num_threads(1)
            hide(names.split())
            try:
                print(json.dumps(outcome(start)), flush=True)
            except BaseException:
                print(json.dumps({"error": traceback.format_exc()}), flush=True)
            os._exit(0)
        os.waitpid(child, 0)


if __name__ == "__main__":
    main()
