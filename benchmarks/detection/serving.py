"""Requests to a served Fashion-MNIST classifier: healthy ones, planted faults, and the delay."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

import layerwatch
from benchmarks.detection import data
from benchmarks.detection.subjects import SUBJECTS
from benchmarks.detection.trial import Trial

_AT_ONCE = 2000
_HEALTHY_FIRST, _FAULTY = 3000, 300

# Each change, and whether it lasts.
FAULTS: dict[str, tuple[Callable[[Tensor], Tensor], bool]] = {
    "one request 255 times larger": (lambda x: x * 255, False),
    "one request 255 times smaller": (lambda x: x / 255, False),
    "one blank request": (torch.zeros_like, False),
    "one request of noise": (torch.randn_like, False),
    "one request without its channel dimension": (lambda x: x[0], False),
    "255 times larger": (lambda x: x * 255, True),
    "1.3 times larger": (lambda x: x * 1.3, True),
    "standardised": (lambda x: (x - 0.286) / 0.353, True),
    "inverted": (lambda x: 1 - x, True),
    "faint noise": (lambda x: x + 0.02 * torch.randn_like(x), True),
    "transposed": (lambda x: x.transpose(-1, -2), True),
    "upside down": (lambda x: x.flip(-2), True),
}


class Service:
    def __init__(self, server: str, client: layerwatch.Client, seed: int) -> None:
        trial = Trial(SUBJECTS["deep mlp/fashion"], seed, 400)
        trial.transforms.append(lambda x, y: (data.augmented(x), y))
        self.training = trial.train(server=server, name="the served model's training")
        self._model, self._images = trial.model.eval(), trial.x
        self._server = server
        self._client = client

    def false_alarms(self, requests: int) -> list[dict]:
        with self._watch("healthy requests") as run:
            self._serve(run, range(requests))
        return self._warnings(run)

    def catches(self, name: str, baseline: str | None) -> tuple[bool, int | None]:
        """Whether an alert on the input came, and how many requests from the first it named."""
        change, lasts = FAULTS[name]
        middle = _HEALTHY_FIRST + (_FAULTY if lasts else 1)
        with self._watch(name, baseline=baseline) as run:
            self._serve(run, range(_HEALTHY_FIRST))
            self._serve(run, range(_HEALTHY_FIRST, middle), change)
            self._serve(run, range(middle, _HEALTHY_FIRST + _FAULTY))
        labels = [alert["label"] for alert in self._warnings(run) if alert["layer"] == ""]
        return bool(labels), int(labels[0]) - _HEALTHY_FIRST if labels else None

    def delays(self, count: int) -> list[float]:
        """Seconds from sending a blank request's record to reading its alert over HTTP."""
        found = []
        for _ in range(count):
            with self._watch("delay") as run:
                self._serve(run, range(300))
                run.flush()
                self._serve(run, range(300, 301), torch.zeros_like)
                started = time.perf_counter()
                run.flush()
                while not self._client.alerts(run.id) and time.perf_counter() < started + 10:
                    time.sleep(0.005)
                found.append(time.perf_counter() - started)
        return found

    def _watch(self, name: str, **options: object) -> layerwatch.Run:
        return layerwatch.watch(
            self._model, mode="serve", server=self._server, name=name, **options
        )

    def _serve(
        self,
        run: layerwatch.Run,
        numbers: range,
        change: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        with torch.inference_mode():
            for start in range(0, len(numbers), _AT_ONCE):
                labels = numbers[start : start + _AT_ONCE]
                images = data.augmented(
                    self._images[torch.randint(len(self._images), (len(labels),))]
                )
                for label, image in zip(labels, images.split(1), strict=True):
                    with run.label(label):
                        self._model(change(image))

    def _warnings(self, run: layerwatch.Run) -> list[dict]:
        assert not self._client.run(run.id)["dropped"]
        return [alert for alert in self._client.alerts(run.id) if alert["severity"] != "info"]
