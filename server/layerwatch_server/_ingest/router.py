"""The ROUTER socket, with CURVE and ZAP if the server authenticates."""

import logging
from contextlib import suppress

import zmq
from zmq.auth.thread import ThreadAuthenticator

from layerwatch_proto import codec, limits
from layerwatch_proto.messages import ServerMessage
from layerwatch_server._access import TokenVerifier
from layerwatch_server._errors import StartupError, address_error
from layerwatch_server._health import HealthState
from layerwatch_server._ingest.memory_limit import MemoryLimiter

logger = logging.getLogger("layerwatch_server")

# Messages that ZeroMQ holds for each client. Past it, TCP makes the client wait.
_QUEUED_PER_CLIENT = 4


class RouterSocket:
    """The ZeroMQ socket that clients send to. Only one thread at a time may use it."""

    def __init__(self, host: str, port: int, verifier: TokenVerifier, health: HealthState) -> None:
        self._verifier = verifier
        self._health = health
        # The last connection that spoke through each descriptor.
        self._peers: dict[int, bytes] = {}
        self._context = zmq.Context()
        self._socket = socket = self._context.socket(zmq.ROUTER)
        socket.linger = 1000
        socket.backlog = 1024
        socket.rcvhwm = _QUEUED_PER_CLIENT
        socket.maxmsgsize = limits.FRAME_BYTES
        # Not ZeroMQ's heartbeats: one that falls due on a broken connection can abort the process.
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = int(limits.LOST_AFTER_SECONDS)
        socket.ipv6 = ":" in host
        # With a domain, ZeroMQ refuses its unversioned protocol, as which a web page's POST passes.
        socket.zap_domain = b"layerwatch"
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.start()
        if verifier.is_required:
            socket.curve_publickey, socket.curve_secretkey = verifier.server_keys()
            socket.curve_server = True
            self._authenticator.configure_curve_callback("layerwatch", self)
        self._memory_limiter = MemoryLimiter(socket, health)
        try:
            socket.bind(f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}")
        except zmq.ZMQError as error:
            self.close()
            raise StartupError(address_error(host, port, "--ingest-port", error.errno)) from None
        self.address = socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def callback(self, domain: str, key: bytes) -> bool:
        """The authenticator asks this of each new connection."""
        is_known = self._verifier.grant(key) is not None
        if not is_known and self._health.count_refusal("unknown_token"):
            logger.warning("refused a connection whose token is unknown or revoked")
        return is_known

    def wait(self, seconds: float) -> bool:
        return bool(self._socket.poll(int(seconds * 1000)))

    def receive(self) -> tuple[bytes, bytes, list[zmq.Frame]] | None:
        """The connection, its token's key, and the frames of the next message, if one waits."""
        try:
            peer, *frames = self._socket.recv_multipart(zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return None
        self._memory_limiter.note_handed_over(frames)
        with suppress(zmq.ZMQError):
            self._peers[int(frames[-1].get(zmq.SRCFD))] = peer.bytes
        key = str(frames[0].get("User-Id")).encode() if self._verifier.is_required else b""
        return peer.bytes, key, frames

    def connected_peers(self) -> set[bytes]:
        is_open = self._memory_limiter.is_open
        return {peer for descriptor, peer in self._peers.items() if is_open(descriptor)}

    def send(self, peer: bytes, message: ServerMessage) -> None:
        self._socket.send_multipart([peer, codec.encode(message)])

    def close(self) -> None:
        self._socket.disable_monitor()
        self._memory_limiter.stop()
        self._socket.close()
        self._authenticator.stop()
        self._context.term()
