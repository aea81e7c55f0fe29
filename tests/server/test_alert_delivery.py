"""Events, acknowledgements, silences and destinations, with real receivers on loopback."""

import base64
import email
import email.policy
import hashlib
import hmac
import itertools
import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest
from aiosmtpd.controller import Controller

from tests.support.ports import free_port
from tests.support.receivers import Receiver
from tests.support.servers import Server, wait_for
from tests.support.wire import part

KEY = bytes(range(32))
SECRET = f"whsec_{base64.b64encode(KEY).decode()}"
HOSTILE = "<!channel> @all <b>*x*</b>\r\nBcc: a@b.c"


@pytest.fixture
def stack():
    with ExitStack() as entered:
        yield entered


@pytest.fixture
def receiver(stack):
    def start(*answers):
        stack.callback((started := Receiver(*answers)).close)
        return started

    return start


@pytest.fixture
def serving(tmp_path, stack):
    def start(*destinations):
        lines = ['public_url = "https://watch.example"']
        for number, fields in enumerate(destinations):
            usual = {"name": f"d{number}", "type": "webhook", "secret": SECRET, "wait_seconds": 0}
            lines += ["[[destinations]]"]
            lines += [f"{key} = {json.dumps(value)}" for key, value in (usual | fields).items()]
        server = Server(tmp_path / "data", tmp_path / "layerwatch.toml")
        server.config.write_text("\n".join(lines))
        stack.callback(server.stop)
        return server.start()

    return start


@pytest.fixture
def fire(connect):
    """Starts a run whose metric is NaN. Storing a finite step resolves its alert."""

    def start(server=None, metric="loss", **hello):
        (raw := connect(server)).open([("train", "", "metric", metric)], **hello)
        raw.store(part(0, 0.0, nans=1))
        return raw

    return start


def received(receiver, count):
    wait_for(lambda: len(receiver.requests) >= count)
    return receiver.requests


def summary(requests):
    return [(each.json["type"], each.json["data"]["run_id"]) for each in requests]


def test_events_resume_after_a_reconnection_and_a_restart(own_server, fire):
    raw = fire(own_server.start())
    fire(own_server)
    events = own_server.client.follow_alerts(raw.run, after=0)
    first = next(events)
    own_server.client.acknowledge(first["alert"]["id"], "on it")
    own_server.stop()
    own_server.start()
    raw.open()
    raw.store(part(1))
    rest = [(event["type"], event["alert"]["note"]) for event in itertools.islice(events, 2)]
    assert (first["type"], rest) == ("fired", [("acknowledged", "on it"), ("resolved", "on it")])

    url, header = f"{own_server.url}/api/v1/alerts/events?after=0", {"Last-Event-ID": "3"}
    with httpx.stream("GET", url, headers=header) as response:
        assert next(a for a in response.iter_lines() if a.startswith("event")) == "event: resolved"


def test_a_webhook_is_signed_and_hears_of_its_projects_only(serving, receiver, fire):
    hook = receiver()
    server = serving({"url": hook.url, "projects": ["g*"], "severity": "critical"})
    fire(server, project="other")
    fire(server, "accuracy", project="gpt")
    raw = fire(server, project="gpt")
    raw.store(part(1))
    assert summary(received(hook, 2)) == [("alert.fired", raw.run), ("alert.resolved", raw.run)]
    for request in hook.requests:
        signed = "{webhook-id}.{webhook-timestamp}.".format_map(request.headers).encode()
        digest = base64.b64encode(hmac.digest(KEY, signed + request.body, hashlib.sha256))
        assert request.headers["webhook-signature"] == f"v1,{digest.decode()}"
        alert = request.json["data"]
        assert alert["link"] == f"https://watch.example/#/alerts/{alert['id']}"


def test_receivers_that_fail_hang_or_ask_to_wait_delay_nothing_else(serving, receiver, fire):
    failing, busy, slow, stuck, gone, sound = (
        receiver(*answers) for answers in ((500, 503), (429,), (None,), (None,), (410,), ())
    )
    server = serving(
        *({"url": each.url} for each in (failing, busy, gone, sound)),
        {"url": slow.url, "timeout_seconds": 2},
        {"url": stuck.url, "timeout_seconds": 300},
    )
    runs = [fire(server).run for _ in range(2)]
    expected = [("alert.fired", run) for run in runs]
    for each, failures in ((sound, 0), (failing, 2), (busy, 1), (slow, 1)):
        assert summary(received(each, 2 + failures)) == expected[:1] * failures + expected
        assert len({request.headers["webhook-id"] for request in each.requests}) == 2
    assert busy.requests[1].time - busy.requests[0].time >= 3
    assert (len(stuck.requests), len(gone.requests)) == (1, 1)
    assert server.client.destinations()[2]["state"] == "gone"
    assert "s3cret" not in server.log.read_text() + str(server.client.destinations())
    assert server.stop() == 0


def test_what_is_undelivered_outlives_a_kill(serving, receiver, fire):
    hook = receiver(200, None)
    server = serving({"url": hook.url})
    runs = [fire(server).run for _ in range(3)]
    received(hook, 2)
    server.stop(signal.SIGKILL)
    server.start()
    assert [run for _, run in summary(received(hook, 4))] == [runs[n] for n in (0, 1, 1, 2)]


def test_silences_and_acknowledgements_hold_alerts_back(serving, receiver, fire):
    hook = receiver()
    server = serving({"url": hook.url})
    client = server.client
    silence = client.silence(600, project="quiet", rule="non_*", comment="known")
    held, taken, ended = (fire(server, project="quiet") for _ in range(3))
    loud = fire(server)
    assert summary(received(hook, 1)) == [("alert.fired", loud.run)]
    assert [alert["silenced"] for alert in client.alerts()] == [True, True, True, False]
    client.acknowledge(client.alerts(taken.run)[0]["id"])
    ended.store(part(1))
    client.end_silence(silence["id"])
    received(hook, 2)
    last = fire(server)
    assert [run for _, run in summary(received(hook, 3))] == [loud.run, held.run, last.run]
    assert client.silences() == []


def test_slack_gets_names_as_text(serving, receiver, fire):
    slack = receiver()
    fire(serving({"type": "slack", "url": slack.url}), f"loss {HOSTILE}", project=HOSTILE)
    message = received(slack, 1)[0].json
    texts = [block["text"] for block in message["blocks"]]
    assert [text["type"] for text in texts] == ["plain_text", "plain_text", "mrkdwn"]
    assert message["mrkdwn"] is False
    for text in (message["text"], texts[0]["text"], texts[1]["text"]):
        assert "&lt;!channel&gt;" in text
        assert not set("<>\n") & set(text)


def test_email_through_apprise(serving, fire, stack):
    letters = []

    async def keep(server, session, envelope):
        letters.append(envelope)
        return "250 OK"

    smtp = Controller(SimpleNamespace(handle_DATA=keep), "127.0.0.1", free_port())
    smtp.start()
    stack.callback(smtp.stop)
    url = f"mailto://127.0.0.1:{smtp.port}?from=watch@example.com&to=team@example.com"
    fire(serving({"type": "apprise", "url": url}), f"loss {HOSTILE}", project=HOSTILE)
    (envelope,) = wait_for(lambda: letters)
    letter = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert (envelope.rcpt_tos, letter["bcc"]) == (["team@example.com"], None)
    assert letter["subject"].startswith("[critical]")
    assert "was NaN" in letter.get_body().get_content()
    assert "<b>" not in letter.get_body().get_content()


@pytest.fixture
def alertmanager(tmp_path, stack):
    program = shutil.which("prometheus-alertmanager")
    if program is None and not os.environ.get("CI"):
        pytest.skip("needs Debian's prometheus-alertmanager")
    (tmp_path / "am.yml").write_text("route: {receiver: nobody}\nreceivers: [{name: nobody}]\n")
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={tmp_path / 'am.yml'}", f"--storage.path={tmp_path / 'am'}"]
    flags += [f"--web.listen-address={address}", "--cluster.listen-address="]
    process = stack.enter_context(subprocess.Popen([program, *flags], stderr=subprocess.DEVNULL))
    stack.callback(process.kill)
    return f"http://{address}"


def test_alertmanager_shows_an_alert_while_it_fires(serving, fire, alertmanager):
    def active():
        with suppress(httpx.ConnectError):
            return httpx.get(f"{alertmanager}/api/v2/alerts").json()

    raw = fire(serving({"type": "alertmanager", "url": alertmanager}), project=HOSTILE)
    (alert,) = wait_for(active)
    expected = {"alertname": "non_finite", "severity": "critical", "project": HOSTILE}
    assert alert["labels"].items() >= (expected | {"run_id": raw.run}).items()
    assert "was NaN" in alert["annotations"]["description"]
    raw.store(part(1))
    wait_for(lambda: active() == [])
