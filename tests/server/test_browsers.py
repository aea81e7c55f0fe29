"""A web page cannot drive a local server, and a reverse proxy can serve a shared one."""

import re
import socket
import ssl
import subprocess
from contextlib import suppress
from urllib.parse import urljoin

import httpx
import msgpack
import pytest

import layerwatch
from layerwatch_server._errors import StartupError
from layerwatch_server._serve import Options, _origins
from tests.support.ports import free_port
from tests.support.servers import Server, require_program
from tests.support.training import ROOT
from tests.support.wire import part


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:7766"}, 200),
        ({"Host": "[::1]:9999"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ({"Host": "rebound.example"}, 400),
        ({"Host": "localhost.rebound.example"}, 400),
        ({"Host": "127.0.0.1.rebound.example"}, 400),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 400),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}, 403),
    ],
)
def test_host_and_origin(http, headers, status):
    response = http.get("/runs", params={"limit": 1}, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_a_pages_post_changes_nothing(http, client):
    body, before = {"seconds": 60}, client.silences()
    assert (
        http.post("/silences", json=body, headers={"Origin": "http://a.example"}).status_code == 403
    )
    assert client.silences() == before


def test_a_pages_post_to_the_ingest_port_is_not_a_message(server):
    """ZeroMQ's first protocol has no greeting, so `P` reads as the length of a first frame."""
    hello = msgpack.packb(
        {"v": 1, "type": "hello", "stream": "from-a-page", "run": "page", "name": ""}
    )
    with socket.create_connection(("127.0.0.1", server.ingest_port), timeout=10) as page:
        request = (
            b"PNST / HTTP/1.1\r\n\r\n".ljust(ord("P") + 1) + bytes([len(hello) + 1, 0]) + hello
        )
        page.sendall(request)
        with suppress(ConnectionResetError):
            while answer := page.recv(4096):
                assert b"welcome" not in answer
    assert "page" not in [run["id"] for run in server.client.runs()]


def test_beyond_loopback_names_are_checked_unless_tokens_are(tmp_path):
    def origins(auth, insecure, names=()):
        return _origins(Options(tmp_path, "0.0.0.0", 0, 0, None, auth, insecure, names), False)

    assert origins(True, False).own_names is None
    assert "localhost" in origins(False, True).own_names
    assert origins(True, False, ["Lab.example.org:443"]).public_names == {"lab.example.org"}
    with pytest.raises(StartupError, match="add --auth"):
        _origins(
            Options(tmp_path, "localhost", 0, 0, None, False, False, ["lab.example.org"]), True
        )
    with pytest.raises(StartupError, match="takes a name"):
        origins(True, False, ["https://lab.example.org/"])


def test_the_api_docs_load_nothing_from_elsewhere(server):
    page = httpx.get(f"{server.url}/docs")
    assert "http" not in page.text
    addresses = re.findall(r"""(?:href=|src=|url: )["']([^"']+)""", page.text)
    assert len(addresses) == 4
    assert all(httpx.get(urljoin(str(page.url), each)).status_code == 200 for each in addresses)


def test_the_manuals_nginx_serves_tls_under_a_path_prefix(tmp_path, connect, monkeypatch):
    nginx, port = require_program("nginx"), free_port()
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    making = [require_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    making += ["-keyout", key, "-out", certificate, "-subj", "/CN=localhost"]
    subprocess.run(
        [*making, "-addext", "subjectAltName=DNS:localhost"], check=True, capture_output=True
    )
    server = Server(tmp_path / "data", flags=["--auth", "--allowed-host", "lab.example.org"])
    (site,) = re.findall(r"```nginx(.*?)```", (ROOT / "docs/access.md").read_text(), re.DOTALL)
    site = site.replace("443", f"127.0.0.1:{port}").replace(":7766", f":{server.port}")
    folders = "".join(
        f"{kind}_temp_path {tmp_path};"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (tmp_path / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {tmp_path}/pid; events {{}}"
        f"http {{ access_log off; {folders} {site.replace('/etc/ssl/lab', str(tmp_path))} }}"
    )
    token, base = server.token("write", "*"), f"https://localhost:{port}/layerwatch/"
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with subprocess.Popen([nginx, "-e", "stderr", "-c", tmp_path / "nginx.conf"]) as proxy:
        try:
            raw = connect(server.start(), token)
            raw.open()
            raw.store(part(0, 0.0, nans=1), part(1))
            client = layerwatch.Client(base, token)
            assert len(client.frames.records(raw.run)) == 2
            assert next(client.follow_alerts(after=0))["alert"]["rule"] == "non_finite"
            trust = ssl.create_default_context(cafile=certificate)
            with httpx.Client(verify=trust, trust_env=False, follow_redirects=True) as browser:
                for file in re.findall(r'(?:src|href)="(.*?)"', browser.get(base).text):
                    assert browser.get(urljoin(base, file)).status_code == 200
                (own,) = browser.get(f"{base}openapi.json").json()["servers"]
                assert urljoin(f"{base}openapi.json", own["url"]) == base
                public = {"Host": "lab.example.org", "Origin": "https://lab.example.org"}
                assert browser.get(f"{base}api/v1/health", headers=public).status_code == 200
        finally:
            proxy.terminate()
            server.stop()
