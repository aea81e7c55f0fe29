"""A sweep whose numbers are known."""

import json
import secrets

from tests.support.wire import part

RATES, SEEDS, STEPS = (0.3, 0.1, 0.03), 3, 40
_METRICS = [("train", "", "metric", name) for name in ("loss", "val_loss", "accuracy")]


def loss_at(step, rate, seed):
    return (1 + seed / 10) * (rate + 1 / (step + 1))


def val_loss_at(step, rate, seed):
    """Least at step 20."""
    return rate + seed / 100 + abs(step - 20) / 1000


def sweep(connect, server=None, rates=RATES, seeds=SEEDS):
    """Its project, and the runs' ids by name."""
    project, ids = secrets.token_hex(4), {}
    for rate in rates:
        for seed in range(seeds):
            name = f"trial-{len(ids) + 2}"
            config = json.dumps({"lr": rate, "seed": seed, "model": "same"})
            (raw := connect(server)).open(_METRICS, name=name, project=project, config=config)
            raw.store(
                *(part(step, loss_at(step, rate, seed)) for step in range(STEPS)),
                *(part(step, val_loss_at(step, rate, seed), 1) for step in range(0, STEPS, 10)),
                *(part(step, 1 - val_loss_at(step, rate, seed), 2) for step in range(0, STEPS, 10)),
            )
            ids[name] = raw.finish()
    return project, ids
