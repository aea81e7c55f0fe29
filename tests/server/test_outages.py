"""What the server could not hear raises no alert, and what it can still tell does."""

import json

import msgpack
import pytest

from layerwatch_server._access import TokenVerifier
from layerwatch_server._alerting.rule import Rule
from layerwatch_server._alerting.rule_registry import RuleRegistry
from layerwatch_server._health import HealthState
from layerwatch_server._ingest.fair_queue import QueuedMessage
from layerwatch_server._ingest.handler import MessageHandler
from layerwatch_server._services import Services
from layerwatch_server._settings import ServerSettings
from layerwatch_server._store.access import AccessStore
from layerwatch_server._store.folder import open_folder
from tests.support.wire import columns, part


class Scene:
    """The real intake and stores, with a clock that the test moves."""

    def __init__(self, stores, pool):
        self.pool = pool
        verifier = TokenVerifier(AccessStore(stores.folder), False)
        self.services = Services(
            stores,
            verifier,
            RuleRegistry(stores.control),
            None,
            ServerSettings(),
            HealthState(),
            "",
        )
        self.now, self.seq = 1e9, 0
        self.restart()

    def restart(self):
        self.handler = MessageHandler(self.services, self.pool, set)

    def say(self, kind, peer=b"job", is_stored=True, **fields):
        frame = msgpack.packb({"v": 1, "type": kind, "stream": "a-stream"} | fields)
        with self.handler.receiving():
            self.handler.receive(QueuedMessage(peer, b"", memoryview(frame)), self.now)
        group = self.handler.take_group()
        assert "Refusal" not in repr(group.replies)
        if is_stored and group.watermarks:
            group.append_to(self.services.stores)
        self.handler.engine.settle(self.now, 60)

    def greet(self, peer=b"job"):
        self.say("hello", peer, run="run", name="", relayed=peer != b"job")
        self.say("declare", peer, first=0, series=[["train", "", "metric", "x"]])

    def step(self, peer=b"job", **options):
        self.seq += 1
        self.say("batch", peer, seq=self.seq, parts=columns(part(1000 * self.seq)), **options)

    def wait(self, seconds, heartbeats=False):
        for _ in range(seconds // 5):
            self.now += 5
            if heartbeats:
                self.say("heartbeat")
            self.tick()

    def tick(self):
        for _ in range(2):
            self.handler.tick(self.now)
            self.handler.engine.settle(self.now, 60)

    def events(self):
        found = self.services.stores.control.alerts.events(0, 99)
        return [(json.loads(each.body)["rule"], each.type) for each in found]


@pytest.fixture
def scene(tmp_path, pool):
    with open_folder(tmp_path) as stores:
        begun = Scene(stores, pool)
        begun.greet()
        for _ in range(8):
            begun.step()
            begun.wait(5)
        yield begun


@pytest.mark.parametrize("outage", ["server", "network"])
def test_an_outage_is_no_stall_and_does_not_dull_the_stall_detector(scene, outage):
    if outage == "server":
        scene.restart()
        scene.now += 8 * 3600
    else:
        scene.wait(280)
    scene.greet()
    scene.wait(5, heartbeats=True)
    scene.step()
    before = scene.events()
    assert "run_stalled" not in repr(before)
    scene.wait(620, heartbeats=True)
    assert scene.events()[len(before) :] == [("run_stalled", "fired")]


def test_a_server_that_was_held_up_does_not_blame_its_runs(scene):
    scene.now += 100
    scene.tick()
    assert scene.events() == []
    scene.wait(65)
    assert scene.events() == [("run_lost", "fired")]


def test_a_job_that_died_with_the_server_between_its_two_commits_is_lost(scene):
    scene.step(is_stored=False)
    scene.restart()
    scene.wait(70)
    assert scene.events() == [("run_lost", "fired")]


def test_uploads_for_a_job_that_was_cut_off_raise_nothing_more(scene):
    for _ in range(3):
        scene.wait(100)
        scene.greet(b"sync")
        scene.step(b"sync")
    assert scene.events() == [("run_lost", "fired"), ("run_lost", "resolved")]


def test_a_damaged_segment_of_a_live_run_does_not_stop_ingest(scene, tmp_path):
    scene.step()
    scene.services.stores.records.compact(lambda: False, "all")
    (path,) = tmp_path.glob("segments/*/*")
    path.write_bytes(b"damaged")
    scene.restart()
    scene.wait(5)
    scene.greet()
    scene.step()
    assert "DamageError" in scene.services.health.rule_errors["engine"]


def test_a_stall_goes_on_firing_over_a_restart_until_a_step_is_taken(scene):
    scene.wait(620, heartbeats=True)
    scene.restart()
    scene.wait(10)
    scene.greet()
    scene.wait(30, heartbeats=True)
    assert scene.events() == [("run_stalled", "fired")]
    scene.step()
    assert scene.events()[1:] == [("run_stalled", "resolved")]


@pytest.fixture
def awaiting(scene):
    scene.services.rule_registry.put_rule(
        Rule(name="gone", tensor="x", absent=True, for_seconds=120)
    )
    scene.step()
    return scene


@pytest.mark.parametrize("outage", ["restart", "held up"])
def test_records_are_not_absent_while_the_server_is(awaiting, outage):
    if outage == "restart":
        awaiting.wait(35, heartbeats=True)
        awaiting.step()
        awaiting.restart()
    awaiting.now += 3600
    awaiting.wait(5)
    awaiting.greet()
    awaiting.wait(110, heartbeats=True)
    assert awaiting.events() == []
    awaiting.wait(20, heartbeats=True)
    assert awaiting.events() == [("gone", "fired")]


def test_an_absence_goes_on_firing_over_a_restart_until_a_record_comes(awaiting):
    awaiting.wait(130, heartbeats=True)
    awaiting.restart()
    awaiting.greet()
    awaiting.wait(30, heartbeats=True)
    assert awaiting.events() == [("gone", "fired")]
    awaiting.step()
    assert awaiting.events()[1:] == [("gone", "resolved")]
