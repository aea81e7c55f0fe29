"""What a failed check raises."""

from pathlib import Path


class CheckError(RuntimeError):
    """An attribute is None where it does not apply. `saved` is the NaN guard's file."""

    def __init__(
        self,
        message: str,
        *,
        check: str | None = None,
        step: int | None = None,
        layer: str | None = None,
        kind: str | None = None,
        tensor: str | None = None,
        saved: Path | None = None,
    ) -> None:
        super().__init__(message)
        self.check = check
        self.step = step
        self.layer = layer
        self.kind = kind
        self.tensor = tensor
        self.saved = saved
