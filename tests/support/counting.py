"""Logged values from which a lost or doubled record shows."""

import pytest

from layerwatch._transport import link
from layerwatch_proto import limits
from tests.support.marks import full

SEEDS = [0, *full(1, 2, 3, 4)]
METRICS = 40


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(link, "_FIRST_PATIENCE", 0.5)
    monkeypatch.setattr(link, "_LONGEST_PATIENCE", 1.0)
    monkeypatch.setattr(limits, "HEARTBEAT_SECONDS", 0.5)
    monkeypatch.setattr(limits, "LOST_AFTER_SECONDS", 4.0)


def log_step(run, step):
    run.set_step(step)
    run.log({f"m{number}": step + number / 64 for number in range(METRICS)})


def stored_steps(client, run_id):
    """A record that was stored twice would merge, and have two elements."""
    records = client.frames.records(run_id)
    assert (records.numel == 1).all()
    assert (records["mean"] == records.step + records.tensor.str[1:].astype(int) / 64).all()
    assert client.run(run_id)["attempt"] == 0
    return records.groupby("step").size().to_dict()
