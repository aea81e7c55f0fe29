"""The schema of the control database: one script for each version."""

from pathlib import Path

_SCRIPTS = sorted(Path(__file__).parent.glob("*.sql"), key=lambda p: int(p.stem.partition("_")[0]))
MIGRATIONS = [path.read_text() for path in _SCRIPTS]
