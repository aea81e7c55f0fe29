"""The error behind every refusal."""

from layerwatch_proto.messages import RefusalCode


class ProtocolError(Exception):
    """Why a message cannot be accepted. `stream` and `seq` identify it, where it says them."""

    def __init__(self, code: RefusalCode, detail: str) -> None:
        super().__init__(detail)
        self.code = code
        self.stream: str | None = None
        self.seq: int | None = None
