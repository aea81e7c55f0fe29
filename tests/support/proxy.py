"""A TCP proxy that mistreats what passes through it."""

import random
import socket
import threading
import time
from collections import Counter
from contextlib import suppress


class Proxy:
    """`odds` are those of each fault for each piece. `bytes_per_second` slows the way up."""

    def __init__(self, port, seed=0, odds=0.0, bytes_per_second=None):
        self.faults, self.seen = Counter(), bytearray()
        self.odds, self.bytes_per_second = odds, bytes_per_second
        self._port, self._chance = port, random.Random(seed)
        self._connections = []
        self._listening = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listening.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listening.shutdown(socket.SHUT_RDWR)
        self._listening.close()

    def cut_all(self):
        for each in self._connections:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listening.accept()[0]
                self._connections.append(near)
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _connect(self):
        return socket.create_connection(("127.0.0.1", self._port))

    def _serve(self, near):
        sent = bytearray()
        with suppress(OSError), near, self._connect() as far:
            back = threading.Thread(target=self._carry, args=[far, near, None], daemon=True)
            back.start()
            self._carry(near, far, sent)
            back.join()
        # The whole conversation again, as from a client that has been cloned.
        if self.odds:
            with suppress(OSError), self._connect() as again:
                again.sendall(sent)
                self.faults["replayed"] += 1
                time.sleep(0.2)

    def _carry(self, source, target, sent):
        with suppress(OSError):
            while piece := source.recv(16384):
                fault = self._chance.choice(["cut", "stalled", "repeated"])
                fault = fault if self._chance.random() < self.odds else None
                self.faults[fault] += 1
                if fault == "cut":
                    target.sendall(piece[: self._chance.randrange(len(piece))])
                    break
                time.sleep(self._chance.uniform(0.1, 0.8) if fault == "stalled" else 0)
                target.sendall(piece * (2 if fault == "repeated" else 1))
                if sent is not None:
                    sent += piece
                    self.seen += piece
                    time.sleep(len(piece) / self.bytes_per_second if self.bytes_per_second else 0)
        for each in (source, target):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
