"""Rollups give the answers of the records, whatever happens to those."""

import random
import secrets
from itertools import chain

import pytest

from tests.support.marks import full_rows
from tests.support.servers import Server, wait_for
from tests.support.wire import part

RANKS, STEPS = 8, 700
SMALL = {
    "_upkeep.rolling._FEWEST_ROWS": 0,
    "_upkeep.rolling._FEWEST_BUCKETS": 2,
    "_upkeep.rolling._BUCKET_RECORDS": 4,
    "_upkeep.rolling._LEVEL_BITS": 3,
    "_upkeep.rolling._TURN_ROWS": 1000,
    "_upkeep.rolling._STEP_ROWS": 16,
    "_store.rollups.TILE_ROWS": 300,
}
NEVER = {"_upkeep.rolling._FEWEST_ROWS": float("inf")}


class Twins:
    """Two servers that get the same messages. Only the first makes rollups."""

    def __init__(self, connect, folder, store):
        flags = ["--store", f"chdb://{folder}/chdb"] if store == "chdb" else []
        self.rolled, self.plain = Server(folder / "a", flags=flags), Server(folder / "b")
        self.rolled.constants |= SMALL
        self.plain.constants |= NEVER
        self.connect, self.run, self.streams = connect, secrets.token_hex(8), {}
        self.folder = self.rolled.data / "rollups"

    def open(self, ranks, **hello):
        place = {"run": self.run, "world_size": ranks, "launch": secrets.token_hex(4)} | hello
        for rank in range(ranks):
            series = [
                ("train", "a", "output", "0", rank, ranks),
                ("train", "b", "output", "0", rank % 2, min(ranks, 2)),
                ("train", "a", "param", "weight", 0, 1),
            ]
            self.streams[rank] = [self.connect(each) for each in (self.rolled, self.plain)]
            for raw in self.streams[rank]:
                raw.open(series, rank=rank, **place)

    def send(self, steps, ranks=None):
        for rank in ranks or self.streams:
            parts = [measured(step, rank, series) for step in steps for series in range(3)]
            for raw in self.streams[rank]:
                raw.store(*parts)

    def finish(self):
        for raw in chain(*self.streams.values()):
            raw.finish()

    def assert_alike(self):
        rolled, plain = (answers(each.client, self.run) for each in (self.rolled, self.plain))
        assert rolled == plain
        return rolled


def measured(step, rank, series):
    """Replicas agree, but for a few that drift or hold a NaN."""
    is_odd = random.Random(f"{step} {rank} {series}").random() < 0.01
    own = random.Random(f"{step} {series} {(rank, rank % 2, 0)[series]} {is_odd and rank}")
    value, nans = own.gauss(0, 1) * (1 + 50 * is_odd), int(is_odd and step % 3 == 0)
    histogram = {own.randrange(50): 3} if step % 10 == 0 else {}
    return part(step, value, series, numel=4, nans=nans, histogram=histogram)


def answers(client, run):
    windows = [{}, {"min_step": 13, "max_step": 590}]
    choices = [(3, "rms", "extreme"), (11, "mean", "min"), (40, "nans", "max"), (999, "max", "max")]
    return {
        "matrices": [
            client.matrix(run, field, kind=kind, columns=columns, reduce=how, **window)
            for window in windows
            for columns, field, how in choices
            for kind in ("output", "param")
        ],
        "series": client.series(run, "std", points=50),
        "records": client.records(run, min_step=280, max_step=330),
        "histograms": client.histograms(run, layer="a", kind="output"),
    }


@pytest.fixture
def twins(request, connect, tmp_path):
    made = Twins(connect, tmp_path, getattr(request, "param", "duckdb"))
    for each in (made.rolled, made.plain):
        each.start()
    yield made
    made.plain.stop()
    made.rolled.stop()
    assert "Traceback" not in made.rolled.log.read_text()


@pytest.mark.parametrize(
    ("twins", "ranks"),
    [
        ("duckdb", RANKS),
        *full_rows(("duckdb", 1), ("duckdb", 3), ("chdb", RANKS)),
    ],
    indirect=["twins"],
)
def test_rollups_follow_a_live_run_late_records_a_restart_and_a_resume(twins, ranks):
    twins.open(ranks)
    twins.send([step for step in range(400) if not 290 <= step < 300])
    wait_for(lambda: any(twins.folder.glob("*/index.json")))
    twins.assert_alike()
    twins.rolled.client.compact()
    twins.send(range(290, 300), [ranks - 1])
    twins.assert_alike()
    twins.send(range(400, STEPS))
    twins.rolled.client.compact()
    twins.assert_alike()
    twins.rolled.stop()
    twins.rolled.constants |= NEVER
    twins.rolled.start()
    twins.assert_alike()
    twins.open(ranks, start_step=310)
    twins.send(range(310, 320), [0])
    twins.assert_alike()
    twins.rolled.stop()
    twins.rolled.constants |= SMALL
    twins.rolled.start()
    twins.assert_alike()
    twins.rolled.client.compact()
    twins.assert_alike()


def test_plots_are_read_from_the_rollups_alone_and_name_the_rank(twins):
    twins.open(RANKS)
    twins.send(range(STEPS))
    for raw in twins.streams[5]:
        raw.store(part(STEPS, 1e9))
    twins.finish()
    twins.rolled.client.compact()
    before = twins.assert_alike()
    assert before["matrices"][6]["ranks"][0][-1] == 5
    assert any(before["matrices"][7]["nonfinite"])
    for path in twins.rolled.data.glob("segments/*/*"):
        path.write_bytes(b"")
    assert answers(twins.rolled.client, twins.run) == before


def test_damaged_rollups_are_made_anew_and_deleted_with_their_run(twins):
    twins.open(RANKS)
    twins.send(range(STEPS))
    twins.finish()
    twins.rolled.client.compact()
    for path in (damaged := set(twins.folder.glob("*/*.parquet"))):
        data = bytearray(path.read_bytes())
        data[100:-3000:50] = bytes(len(data[100:-3000:50]))
        path.write_bytes(data)
    twins.assert_alike()
    wait_for(lambda: not damaged & set(twins.folder.glob("*/*.parquet")))
    twins.rolled.client.delete(twins.run)
    wait_for(lambda: not any(twins.folder.iterdir()))


@pytest.mark.full
def test_thinning_replaces_the_rollups(twins):
    twins.open(RANKS)
    twins.send(range(2000))
    twins.finish()
    twins.rolled.client.compact()
    for each in (twins.rolled, twins.plain):
        each.stop()
        each.configure("[storage]\nthin_after_days = 0").start()
        wait_for(lambda each=each: each.client.run(twins.run)["thinned"])
    twins.assert_alike()
