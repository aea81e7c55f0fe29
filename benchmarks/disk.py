"""What a real training run takes on disk, with the default settings and nothing replayed.

python -m benchmarks.disk [--steps 2000]
"""

import argparse
import tempfile
from pathlib import Path

import layerwatch
from benchmarks import load, recording
from layerwatch._transport import local_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "data")
        process, server = local_server.start(data, Path(name, "log"), ports=(0, 0))
        try:
            run = recording.train(steps, server.ingest)
            records = len(layerwatch.Client(server.url).frames.records(run))
        finally:
            process.terminate()
            process.wait()
        size = load.folder_bytes(data)
    print(f"{records:,} records in a folder of {size:,} bytes: {size / records:.1f} each")


if __name__ == "__main__":
    main()
