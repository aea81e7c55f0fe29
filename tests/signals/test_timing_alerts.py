"""The detectors of time and memory, on streams whose minutes are only numbers."""

import random

import pytest

from tests.support.wire import part

SERIES = [
    *(("train", "", "signal", name) for name in ("step_seconds", "wait_seconds", "memory_bytes")),
    *(
        ("train", "", "state", name)
        for name in ("lead_seconds", "objective.criterion", "mostly_trains")
    ),
]
USUAL = {"seconds": 1.0, "wait": 0.01, "memory": 1e9, "lead": 0.3}


def parts_of(steps, course):
    noise = random.Random(0)
    for step in steps:
        values = USUAL | course(step)
        for name in ("seconds", "wait", "lead"):
            values[name] *= noise.uniform(0.9, 1.1)
        yield from (part(step, value, n) for n, value in enumerate([*values.values(), 1, 1]))


@pytest.mark.parametrize(
    ("course", "expected"),
    [
        (lambda n: {"seconds": 1 + (n > 200)}, "slow_steps"),
        (lambda n: {"seconds": 3, "wait": 2}, "starved_model"),
        (lambda n: {"seconds": 9, "wait": 8} if n % 8 == 0 else {}, "starved_model"),
        (lambda n: {"seconds": 3, "wait": 2} if n > 200 else {}, "starved_model"),
        (lambda n: {"memory": 1e9 + 2e6 * n}, "memory_creep"),
        # A tiny run, a slow stretch, checkpoints, a cache that fills, and one larger batch.
        (
            lambda n: {"seconds": 0.01 + 0.1 * (n > 200), "wait": 0.009, "memory": 1e9 + 2e6 * n},
            None,
        ),
        (lambda n: {"seconds": 3 if 200 < n < 260 else 1}, None),
        (lambda n: {"seconds": 61, "wait": 60} if n % 50 == 0 else {}, None),
        (lambda n: {"memory": 3e9 - 2e9 * 0.99**n}, None),
        (lambda n: {"memory": 1e9 + 2e9 * (n > 300)}, None),
    ],
)
def test_a_course(connect, client, course, expected):
    (stream := connect()).open(SERIES)
    stream.store(*parts_of(range(600), course))
    assert [alert["rule"] for alert in client.alerts(stream.finish())] == [expected] * bool(
        expected
    )


@pytest.mark.parametrize(("lead", "expected"), [(0.9, ["straggler"]), (0.4, [])])
def test_a_rank_that_is_late(connect, client, lead, expected):
    streams = [connect() for _ in range(3)]
    for rank, stream in enumerate(streams):
        stream.open(SERIES, run=streams[0].run, rank=rank, world_size=3, launch="one-launch")
    for start in range(0, 600, 100):
        for stream, own in zip(streams, (0.3, lead, 0.3), strict=True):
            stream.store(*parts_of(range(start, start + 100), lambda _, own=own: {"lead": own}))
    alerts = client.alerts(streams[0].run)
    assert [alert["rule"] for alert in alerts] == expected
    assert all("Rank 1 straggles" in alert["message"] for alert in alerts)
