"""A dead, slow or refusing server never blocks training, and nothing is lost uncounted."""

import random
import shutil
import signal
import socket
import threading

import msgpack
import pytest
import zmq

import layerwatch
from layerwatch._recording import buffer_queue
from layerwatch._transport import link
from layerwatch_proto import limits
from tests.support.marks import full
from tests.support.ports import free_port
from tests.support.servers import wait_for
from tests.support.training import assert_training_unchanged, mlp, sgd, steps_of, train


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(link, "_FIRST_PATIENCE", 0.3)
    monkeypatch.setattr(link, "_LONGEST_PATIENCE", 0.6)


def losses(server, run):
    return [(r["step"], r["numel"]) for r in server.client.records(run.id, kind="metric")]


def once_each(steps):
    return [(step, 1) for step in range(steps)]


def test_records_arrive_without_a_flush_even_from_an_open_step(watch, client):
    model = mlp()
    run = watch(model, sgd(model))
    model(model[0].weight[:2])
    wait_for(lambda: run.id in [each["id"] for each in client.runs()])
    wait_for(lambda: client.records(run.id, kind="output"))


def test_an_idle_run_sends_heartbeats(watch, client, monkeypatch):
    monkeypatch.setattr(limits, "HEARTBEAT_SECONDS", 0.1)
    run = watch(mlp())
    assert run.flush()
    first = client.run(run.id)["last_seen"]
    wait_for(lambda: client.run(run.id)["last_seen"] > first)


def test_a_dead_server_changes_nothing_and_is_reported_once(watch, notices, monkeypatch, spool):
    monkeypatch.setattr(link, "_WARN_AFTER_SECONDS", 0.1)
    address = f"tcp://127.0.0.1:{free_port()}"
    run = assert_training_unchanged(watch, mlp, lambda m, o: train(m, o, 5), server=address)
    assert not run.flush(0.1)
    (warning,) = wait_for(lambda: notices.warnings)
    assert f"the server at {address} does not answer" in warning
    run.close(timeout=0.2)
    # A step has 2 records of the model, 6 of its layers, 12 of parameters, and a learning rate.
    # It also counts dead units at step 0, and checks for a carried gradient at the others.
    # The flight recorder adds the input, two outputs with their gradients, and a parameter's.
    # Each step has 6 signals and 2 facts beside them. The first has no wait, and one fact more.
    assert (
        f"{5 * (22 + 6 + 6) - 1 + 10 + 1} records wait in {spool}: `layerwatch sync`"
        in notices.warnings[1]
    )
    assert not run.flush()


def test_a_server_that_starts_late_gets_everything(watch, own_server):
    model = mlp()
    optimizer = sgd(model)
    run = watch(model, optimizer, server=own_server.address)
    train(model, optimizer, 30, run)
    assert not run.flush(0.1)
    own_server.start()
    assert run.flush()
    assert losses(own_server, run) == once_each(30)


@pytest.mark.parametrize("how", [signal.SIGKILL, *full(signal.SIGTERM)])
def test_a_restart_loses_and_repeats_nothing(watch, own_server, how):
    model = mlp()
    optimizer = sgd(model)
    run = watch(model, optimizer, server=own_server.start().address)
    for _ in range(2):
        train(model, optimizer, 20, run)
        run.flush(0.015)
        own_server.stop(how)
        train(model, optimizer, 20, run)
        own_server.start()
    run.close()
    assert losses(own_server, run) == once_each(80)
    assert own_server.client.run(run.id).items() >= {"state": "finished", "attempt": 0}.items()


def test_a_stalled_server_costs_counted_drops_and_bounded_memory(watch, own_server, notices):
    model = mlp()
    optimizer = sgd(model)
    options = {"every": 1, "queue_bytes": 50_000, "histograms_every": 0, "spool_bytes": 0}
    options |= {"boundaries": False, "kinds": ["output", "param", "param_grad", "update", "input"]}
    run = watch(model, optimizer, server=own_server.start().address, **options)
    assert run.flush()
    own_server.process.send_signal(signal.SIGSTOP)
    for _ in range(20):
        train(model, optimizer, 10, run)
        assert not run.flush(0.02)
    assert run._sender._streams[0].backlog.bytes < 2 * 50_000
    own_server.process.send_signal(signal.SIGCONT)
    assert run.flush()
    train(model, optimizer, 1, run)
    assert run.flush()

    stored, records = own_server.client.run(run.id), own_server.client.records(run.id)
    per_step = sum(record["step"] == 0 for record in records)
    facts = len(own_server.client.steps(run.id))
    # The API does not list the facts for the alerts: one a step, and another every tenth.
    unlisted = sum((step > 0) + (step % 10 == 0) for step in steps_of(records))
    measured = 201 * (per_step + 1) + 200 + 21
    assert len(records) + facts + unlisted + stored["dropped"]["queue full"] == measured
    inputs = [record for record in records if (record["kind"], record["layer"]) == ("input", "")]
    assert stored["dropped"]["sketches: queue full"] == 201 - len(inputs)
    assert [gap["last_step"] for gap in stored["gaps"] if "profiles" not in gap["reason"]] == [
        199,
        199,
    ]
    assert steps_of(records)[-1] == 200
    assert sum("dropping records" in warning for warning in notices.warnings) == 1


def test_a_sender_that_falls_behind_costs_counted_drops(watch, read, client, monkeypatch):
    monkeypatch.setattr(buffer_queue, "_BUFFER_NUMBERS", 300)
    monkeypatch.setattr(buffer_queue, "_QUEUE_NUMBERS", 1000)
    run = watch(mlp())
    # Holding the lock keeps the sender out.
    with run._capture.buffers.lock:
        for _ in range(100):
            run.log(loss=1.0)
    (record,) = read(run)
    dropped = client.run(run.id)["dropped"]["sender too slow"]
    assert (record["numel"] + dropped, dropped > 0) == (100, True)


def test_a_server_that_lost_its_data_gets_the_rest_of_the_run(watch, own_server, notices):
    model = mlp()
    optimizer = sgd(model)
    run = watch(model, optimizer, server=own_server.start().address)
    train(model, optimizer, 3, run)
    assert run.flush()
    own_server.stop()
    shutil.rmtree(own_server.data)
    own_server.start()
    train(model, optimizer, 2, run)
    assert run.flush()
    assert losses(own_server, run) == [(3, 1), (4, 1)]
    assert len(own_server.client.layers(run.id)) == 4
    assert list(own_server.client.run(run.id)["dropped"]) == ["lost by the server"]
    assert any("has lost this run's earlier records" in warning for warning in notices.warnings)


def test_something_that_is_not_a_layerwatch_server(watch):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"tcp://127.0.0.1:{mute.getsockname()[1]}"
        run = assert_training_unchanged(watch, mlp, lambda m, o: train(m, o, 3), server=address)
        assert not run.flush(0.3)
        run.close(timeout=0.1)


@pytest.fixture
def relay(connect):
    """A stand-in address whose messages pass through a function, in both directions."""
    front, back = zmq.Context.instance().socket(zmq.DEALER), connect().socket
    front.linger = 0
    port = front.bind_to_random_port("tcp://127.0.0.1")
    stop, threads = threading.Event(), []

    def carry(change):
        while not stop.is_set():
            for source in zmq.select([front, back], [], [], 0.05)[0]:
                for message in change(msgpack.unpackb(source.recv())):
                    target = back if source is front else front
                    if target.poll(100, zmq.POLLOUT):
                        target.send(msgpack.packb(message))

    def start(change):
        threads.append(threading.Thread(target=carry, args=[change]))
        threads[0].start()
        return f"tcp://127.0.0.1:{port}"

    yield start
    stop.set()
    threads[0].join()
    front.close()


def test_lost_and_repeated_messages(relay, server):
    chance = random.Random(0)
    model = mlp()
    optimizer = sgd(model)
    address = relay(lambda message: [message] * chance.choice([0, 1, 1, 1, 2]))
    with layerwatch.watch(model, optimizer, server=address) as run:
        for _ in range(30):
            train(model, optimizer, 2, run)
            run.flush(0.02)
        assert run.flush(60)
    assert losses(server, run) == once_each(60)


def test_a_lost_declaration_costs_no_record(relay, server):
    lost = []

    def lose_the_first(message):
        if message["type"] == "declare" and not lost:
            lost.append(message)
            return []
        return [message]

    with layerwatch.watch(mlp(), server=relay(lose_the_first)) as run:
        run.log(loss=1.0)
    assert lost
    assert losses(server, run) == once_each(1)


def test_a_refused_batch_becomes_a_gap_and_the_run_goes_on(relay, server, notices):
    def spoil(message):
        if message.get("step") == 1 and "parts" in message:
            message["parts"]["mean"] = b""
        return [message]

    with layerwatch.watch(mlp(), server=relay(spoil)) as run:
        for step in range(3):
            run.set_step(step)
            run.log(loss=1.0)
            assert run.flush()
    assert losses(server, run) == [(0, 1), (2, 1)]
    assert server.client.run(run.id)["dropped"] == {"refused: malformed": 1}
    (warning,) = notices.warnings
    assert "column `mean`" in warning


def test_a_step_larger_than_a_message_is_split(watch, client):
    run = watch(mlp())
    run.log({f"{number:0200}": number for number in range(45_000)})
    assert run.flush(120)
    assert client.records(run.id, tensor=f"{44_999:0200}")[0]["mean"] == 44_999
    assert client.run(run.id)["dropped"] == {}
