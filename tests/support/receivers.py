"""Local receivers of alerts."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    time: float
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Receiver(ThreadingHTTPServer):
    """Gives its `answers` in turn, then 200. An answer is a status, or None to hang."""

    def __init__(self, *answers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/s3cret"
        self.answers = list(answers)
        self.requests = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        status = self.server.answers.pop(0) if self.server.answers else 200
        self.server.requests.append(Request(time.monotonic(), dict(self.headers), body))
        if status is None:
            self.server.closing.wait()
            return
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "3")
        self.end_headers()

    def log_message(self, *arguments):
        pass
