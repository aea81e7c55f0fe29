"""A program that passes lines of JSON on to one MLflow run, and answers with any errors."""

import contextlib
import json
import os
import queue
import sys
import threading
import time
from importlib import import_module
from typing import Any

# So long it goes on trying once the training has ended.
_LAST_SECONDS = 60
_MOST_WAITING = 1000


def main() -> None:
    # MLflow prints to standard output too.
    answers, sys.stdout = sys.stdout, sys.stderr
    place, waiting = json.loads(input()), queue.Queue[Any]()
    threading.Thread(target=_listen, args=[waiting], daemon=True).start()
    mlflow, entities = import_module("mlflow"), import_module("mlflow.entities")
    client = None
    while message := waiting.get():
        now, step = int(time.time() * 1000), message.get("step")
        metrics = message.get("metrics", {}).items()
        try:
            client = client or mlflow.MlflowClient(place["uri"])
            client.log_batch(
                place["run_id"],
                [entities.Metric(f"layerwatch/{name}", x, now, step) for name, x in metrics],
                tags=[entities.RunTag(f"layerwatch.{k}", v) for k, v in message["tags"].items()],
                synchronous=True,
            )
        except Exception as error:
            # The training may have ended, and with it the pipe.
            with contextlib.suppress(OSError):
                print(json.dumps(str(error)), file=answers, flush=True)


def _listen(waiting: "queue.Queue[Any]") -> None:
    for line in sys.stdin:
        if not (message := json.loads(line)):
            break
        if waiting.qsize() < _MOST_WAITING:
            waiting.put(message)
    waiting.put(None)
    time.sleep(_LAST_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    main()
