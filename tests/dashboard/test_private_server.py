"""The owner's browser gets into a private server by any printed link, and by nothing else."""

import re
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from playwright.sync_api import expect

from layerwatch_proto import tickets
from tests.support.servers import Server
from tests.support.training import mlp


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    private = Server(tmp_path_factory.mktemp("private") / "data", is_private=True).start()
    yield private
    private.stop()


def test_the_printed_link_signs_in_for_good(tab, server, watch):
    watch(mlp(), name="mine").close()
    row, sign_in = tab.get_by_role("link", name="mine"), tab.get_by_role("heading", name="Sign in")
    old_link = f"{server.url}/#/?ticket={tickets.for_seconds(server.owner_token, -1)}"
    tab.goto(old_link)
    expect(sign_in).to_be_visible()
    expect(tab.locator("pre").first).to_have_text(f"layerwatch open --url {server.url}")

    tab.goto(re.search(r"open (http\S+)", server.log.read_text())[1])
    expect(row).to_be_visible()
    assert tab.url == f"{server.url}/#/"
    server.stop()
    server.start()
    tab.goto("about:blank")
    tab.goto(old_link)
    expect(row).to_be_visible()

    tab.get_by_role("button", name="Sign out").click()
    tab.get_by_label("Token").fill(server.owner_token)
    tab.keyboard.press("Enter")
    expect(row).to_be_visible()
    assert server.owner_token not in tab.evaluate("JSON.stringify(localStorage)")
    assert not [each for each in tab.requests if "lwt_" in each.partition("#")[0]]


def test_a_notebook_shows_the_run_and_opens_it_in_a_tab(tab, server, watch, tmp_path):
    cell = watch(mlp(), name="framed").show()._repr_html_()
    assert server.owner_token[3:40] not in cell
    (tmp_path / "index.html").write_text(cell)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as notebook:
        Thread(target=notebook.serve_forever, args=[0.01], daemon=True).start()
        tab.goto(f"http://localhost:{notebook.server_port}")
        notebook.shutdown()
    frame = tab.frame_locator("iframe")
    expect(frame.get_by_role("heading", name="framed")).to_be_visible()
    expect(frame.get_by_role("banner")).to_contain_text("admin")
    with tab.context.expect_page() as opened:
        frame.get_by_role("button", name="Open in a tab").click()
    with opened.value as own:
        expect(own.get_by_role("heading", name="framed")).to_be_visible()
        own.evaluate("localStorage.clear()")
