"""ClickHouse's embedded engine behind its HTTP interface, as a process that a test can kill.

It stands in for a server. Its cluster `lab` is one shard with no replication: statements are
parsed as they come, and then run without `ON CLUSTER` and `Replicated`.
"""

import base64
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlsplit

PASSWORD = "s3cret/with?odd#signs"
# A shard at the engine's own port counts as local, and is read with no connection.
CONFIG = """<clickhouse><tcp_port>{port}</tcp_port><remote_servers><lab><shard><replica>
    <host>127.0.0.1</host><port>{port}</port></replica></shard></lab></remote_servers></clickhouse>"""
NO_SETTINGS = re.compile(r"query|query_id|wait_end_of_query|client_protocol_version|.*http_.*")
REPLICATION = re.compile(
    r"ON CLUSTER `lab`|Replicated(?=\w*MergeTree)|'/clickhouse/[^']*', '{replica}'(, )?"
)


class StandIn:
    def __init__(self, folder, port):
        self.folder, self.port, self.process = folder, port, None
        self.url = f"clickhouse://default:{quote(PASSWORD, safe='')}@127.0.0.1:{port}"

    def start(self):
        self.folder.mkdir(exist_ok=True)
        command = [sys.executable, __file__, self.folder, str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        with self.process.stdout as output:
            assert output.readline() == b"ready\n"
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        parameters = dict(parse_qsl(urlsplit(self.path).query))
        body = self.body()
        credentials = base64.b64decode(self.headers.get("Authorization", " ").partition(" ")[2])
        status, answer = 403, b"Code: 516. DB::Exception: Authentication failed"
        if credentials.decode() == f"default:{PASSWORD}":
            try:
                status, answer = 200, self.answer(parameters, body)
            except RuntimeError as error:
                status, answer = 500, str(error).encode()
        self.send_response(status)
        if code := status != 200 and re.search(rb"Code: (\d+)", answer):
            self.send_header("X-ClickHouse-Exception-Code", code[1].decode())
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def body(self):
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        chunks = []
        while chunks[-1:] != [b""]:
            chunks.append(self.rfile.read(int(self.rfile.readline(), 16)))
            self.rfile.readline()
        return b"".join(chunks)

    def answer(self, parameters, body):
        statement, data = parameters.get("query"), body
        if statement is None:
            text, mark, data = body.partition(b"FORMAT Arrow\n")
            statement = (text + mark).decode()
        with closing(self.server.connect()) as engine, tempfile.NamedTemporaryFile() as file:
            for name, value in parameters.items():
                if not NO_SETTINGS.fullmatch(name):
                    engine.query(f"SET {name} = '{value}'")
            if statement.startswith("INSERT"):
                Path(file.name).write_bytes(data)
                statement = statement.replace(
                    "FORMAT Arrow", f"FROM INFILE '{file.name}' FORMAT Arrow"
                )
            elif "ON CLUSTER" in statement:
                engine.query(f"EXPLAIN AST {statement}")
            return engine.query(REPLICATION.sub("", statement), "TabSeparated").bytes()

    def log_message(self, *facts):
        pass


def main(folder, port):
    import chdb

    (config := Path(folder, "config.xml")).write_text(CONFIG.format(port=port))
    server = ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
    server.connect = lambda: chdb.connect(f"{folder}/data?config-file={config}")
    # The engine lives while one connection does.
    with closing(server.connect()):
        print("ready", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
