"""The protocol's version and limits. proto/README.md states each of them."""

VERSION = 1

MESSAGE_BYTES = 8 << 20
# ZeroMQ drops the connection on a frame past this size, before the server can answer.
FRAME_BYTES = 16 << 20
ARRAY_ITEMS = 4096
MAP_ITEMS = 64
# Arrays and maps in one message. Each takes a byte to send, and sixty times that to hold.
CONTAINERS = 250_000

# What one connection may have waiting for its turn.
WAITING_BYTES = 32 << 20
WAITING_MESSAGES = 2048
STREAMS_PER_CONNECTION = 64
LIVE_STREAMS = 20_000

NAME_CHARS = 512
RUN_ID_CHARS = 128
TEXT_CHARS = 2000
TAGS = 64
CHECKS = 256
DIMENSIONS = 16
# Of a stream's inputs and outputs. Further ones have records only.
SKETCHED_TENSORS = 32
# Of a table: its columns, and each one's points in a profile. Then a stream's tables.
COLUMNS, POINTS, TABLES = 4096, 128, 8
FEATURES_NAMED = 8
CONFIG_BYTES = 1 << 20
CONFIG_DEPTH = 32

SERIES_PER_RUN = 250_000
LAYERS_PER_RUN = 100_000
RANKS = 1 << 20
# Steps and counts stay exact as JSON numbers and as float64.
LARGEST_COUNT = 2**53 - 1

HEARTBEAT_SECONDS = 5.0
LOST_AFTER_SECONDS = 60.0

DEFAULT_HTTP_PORT = 7766
DEFAULT_INGEST_PORT = 7767
