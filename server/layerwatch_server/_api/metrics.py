"""The server's own numbers, for Prometheus."""

import shutil
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest

from layerwatch_server._access import Grant
from layerwatch_server._reading.projects import projects
from layerwatch_server._services import Services

_OF_PROJECTS = {
    "runs": "Runs.",
    "parts": "Stored parts of records.",
    "bytes": "Disk that its records take, as its quota counts it.",
    "quota_bytes": "The quota, if there is one.",
}


class Metrics:
    """Counts and times requests, and renders `/metrics` for one caller."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "layerwatch_http_requests", "Answered.", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "layerwatch_http_request_seconds", "Time to answer.", ["route"], registry=registry
        )

    def note_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def text(self, grant: Grant) -> bytes:
        return generate_latest(self._registry) + generate_latest(
            _ServerCollector(self._services, grant)
        )


class _ServerCollector:
    """The Prometheus collector of the server's health and of a caller's projects."""

    def __init__(self, services: Services, grant: Grant) -> None:
        self._services = services
        self._grant = grant

    def collect(self) -> Iterator[Metric]:
        health, free = self._services.health, shutil.disk_usage(self._services.stores.folder).free
        damage = self._services.stores.records.damage()
        for name, meaning, count in (
            ("parts_stored", "Parts of records committed.", health.parts_stored),
            ("commits", "Groups of batches committed.", health.commits),
            ("commit_seconds", "Time spent on those.", health.commit_seconds),
            ("workers_died", "Processes of the detectors that were replaced.", health.workers_died),
        ):
            yield CounterMetricFamily(f"layerwatch_{name}", meaning, count)
        for name, meaning, value in (
            ("storing", "0 while nothing is acknowledged.", health.store_error is None),
            ("upkeep_ok", "0 while compaction or retention fails.", health.upkeep_error is None),
            ("damaged_files", "Those that have been found.", len(damage)),
            ("config_ok", "0 while the file is refused.", health.config_error is None),
            ("live_streams", "Processes that are being followed.", health.live_streams),
            ("workers", "Processes that run the detectors.", health.workers),
            ("streams_behind", "Those whose detectors are catching up.", health.streams_behind),
            ("waiting_bytes", "Messages that wait for their turn.", health.waiting_bytes),
            ("disk_free_bytes", "Left on the data folder's disk.", free),
        ):
            yield GaugeMetricFamily(f"layerwatch_{name}", meaning, value)
        refused = CounterMetricFamily("layerwatch_refused", "Messages, by code.", labels=["code"])
        for code, count in dict(health.refused).items():
            refused.add_metric([code], count)
        yield refused
        yield from self._of_projects()

    def _of_projects(self) -> Iterator[Metric]:
        found = projects(self._services.stores, self._services.settings, self._grant.projects)
        for name, meaning in _OF_PROJECTS.items():
            family = GaugeMetricFamily(f"layerwatch_project_{name}", meaning, labels=["project"])
            for project in found:
                if project[name] is not None:
                    family.add_metric([project["name"]], project[name])
            yield family
