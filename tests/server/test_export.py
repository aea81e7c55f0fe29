import csv
import json

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import layerwatch
from tests.support.servers import wait_for
from tests.support.wire import part

NAMES = ["=SUM(A1)", "+1", "-2", "@x", "\t=1", " =1", 'plain, "quoted"\nline', "層"]


@pytest.fixture
def filled(connect):
    raw = connect()
    raw.open([("train", name, "output", name) for name in NAMES], run=f"={raw.run}")
    for step in (1, 0):
        raw.store(*(part(step, -1.5, n, histogram={-4095: 3}) for n in range(len(NAMES))))
    raw.store(part(2, 0.0, nans=1))
    return raw.run


def read(path):
    if path.suffix == ".jsonl":
        return list(map(json.loads, path.read_text().splitlines()))
    table = (
        pq.read_table(path)
        if path.suffix == ".parquet"
        else pa.ipc.open_stream(path.read_bytes()).read_all()
    )
    return table.to_pylist()


@pytest.mark.parametrize("form", ["parquet", "arrow", "jsonl"])
def test_an_export_equals_the_records(client, filled, tmp_path, form):
    client.export(filled, path := tmp_path / f"run.{form}", histograms=True)
    assert read(path) == [{"run_id": filled} | record for record in client.records(filled)]
    client.export(filled, path, layer="none such")
    assert read(path) == []


def test_csv_holds_no_formula_and_numbers_stay_numbers(client, filled, tmp_path):
    client.export(filled, path := tmp_path / "run.CSV")
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    expected = [f"'{name}" for name in NAMES[:6]] + NAMES[6:]
    assert [row["layer"] for row in rows[:8]] == [row["tensor"] for row in rows[:8]] == expected
    assert (rows[0]["run_id"], rows[0]["mean"], rows[-1]["mean"]) == (f"'{filled}", "-1.5", "")


def test_a_refused_export_leaves_the_file_as_it_was(client, filled, tmp_path):
    (path := tmp_path / "run.csv").write_text("earlier")
    with pytest.raises(layerwatch.QueryError, match="CSV has no place"):
        client.export(filled, path, histograms=True)
    with pytest.raises(ValueError, match="one of parquet"):
        client.export(filled, tmp_path / "run.xlsx")
    assert [each.read_text() for each in tmp_path.glob("run*")] == ["earlier"]


def test_a_files_name_cannot_break_out_of_its_header(connect, http):
    raw = connect()
    raw.open(run=f'"; x=層{raw.run}')
    header = http.get(f"/runs/{raw.run}/export").headers["content-disposition"]
    assert header == f"attachment; filename*=UTF-8''%22%3B%20x%3D%E5%B1%A4{raw.run[6:]}.parquet"


def test_an_export_whose_run_is_deleted_is_broken_and_not_short(connect, client, http):
    raw = connect()
    raw.open([("eval", f"{n:500}", "statistic", "x") for n in range(1000)])
    raw.store(*(part(step, 1.0, n) for step in range(60) for n in range(1000)))
    with http.stream("GET", f"/runs/{raw.finish()}/export?format=jsonl") as response:
        next(pieces := response.iter_bytes())
        client.delete(raw.run)
        with pytest.raises(httpx.RemoteProtocolError):
            list(pieces)


@pytest.mark.full
def test_downloads_that_nobody_reads_give_up_their_slots(own_server, connect):
    raw = connect(own_server.start())
    raw.open([("eval", f"{n:500}", "statistic", "x") for n in range(1000)])
    raw.store(*(part(step, 1.0, n) for step in range(60) for n in range(1000)))
    url = f"{own_server.url}/api/v1/runs/{raw.finish()}/export?format=jsonl"
    with httpx.stream("GET", url) as first, httpx.stream("GET", url) as second:
        wait_for(lambda: own_server.log.read_text().count("has stopped reading") == 2, 120)
        assert httpx.get(f"{url}&max_step=0", timeout=30).text.count("\n") == 1000
        for stalled in (first, second):
            with pytest.raises(httpx.TransportError):
                stalled.read()
