"""Serves real tables, images and text to a real server, changes them, and scores the alerts."""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from itertools import compress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import layerwatch
from benchmarks import harness
from benchmarks.detection.data import augmented
from benchmarks.detection.report import share
from benchmarks.inputs import foreign, tables

BEFORE, AFTER = 3000, 1000
PARTS = ("tables", "images", "text", "healthy")


class Bench:
    """Serves streams, one request at a time."""

    def __init__(self, ingest: str, url: str, options: argparse.Namespace) -> None:
        self.ingest, self.client, self.options = ingest, layerwatch.Client(url), options
        self.random = np.random.default_rng(options.seed)

    def serve(self, model, requests: Iterable, scores: list | None = None, **options) -> list[dict]:
        """The warnings."""
        with layerwatch.watch(model, mode="serve", server=self.ingest, **options) as run:
            for number, request in enumerate(requests):
                with run.label(number), torch.inference_mode():
                    model(torch.as_tensor(request)[None])
                if scores is not None:
                    scores.append(run.score())
            assert run.flush(120)
        assert not self.client.health()["rule_errors"], self.client.health()
        alerts = self.client.alerts(run.id)
        for each in alerts if self.options.verbose else ():
            print(f"    {each['severity']} {each['rule']}: {each['message']}")
        return [each for each in alerts if each["severity"] != "info"]

    def tables(self) -> None:
        results, pairs = [], {}
        for name in tables.SOURCES:
            source = tables.table(name)
            for title, change in list(tables.CHANGES.items()) * self.options.repeats:
                start = BEFORE + int(self.random.integers(128))
                rows = source.drawn(start + AFTER, self.random)
                columns = change(source, rows[start:], self.random)
                case = f"{name}, {title}, in {', '.join(source.names[at] for at in columns)}"
                if self.options.verbose:
                    print(case)
                alerts = self.serve(tables.network(source.rows), rows, feature_names=source.names)
                named = [each["features"][0]["index"] for each in alerts if each["features"]]
                pairs |= {f"{len(results)}a": rows[:start], f"{len(results)}b": rows[start:]}
                results.append((case, columns, bool(named), bool(named) and named[0] in columns))
        flagged = _evidently(pairs) if self.options.peers else [[]] * len(results)
        peer = [bool(set(x) & set(result[1])) for x, result in zip(flagged, results, strict=True)]
        print(f"changes caught: {share([result[2] for result in results])}")
        print(f"the right column first: {share([x[3] for x in results if x[2]])}")
        if self.options.peers:
            print(f"caught by Evidently, told where they begin: {share(peer)}")
            print(f"of those, caught: {share([x[2] for x in compress(results, peer)])}")
            others = [bool(set(x) - set(r[1])) for x, r in zip(flagged, results, strict=True)]
            print(f"streams in which Evidently flags a healthy column too: {share(others)}")
        for (case, _, is_caught, is_right), is_peers in zip(results, peer, strict=True):
            if not is_right:
                verdict = "misnamed" if is_caught else "missed"
                print(f"  {verdict}{', though Evidently flags it' * is_peers}: {case}")

    def images(self) -> None:
        self._foreign(foreign.images())

    def text(self) -> None:
        self._foreign(foreign.text())

    def healthy(self) -> None:
        count = self.options.requests
        for title, stream in tables.HEALTHY.items():
            rows = stream(count, self.random)
            print(f"{title}: {len(self.serve(tables.network(rows), rows))} warnings in {count:,}")
        service, count = foreign.images(), count // 4
        picks = self.random.integers(len(service.usual), size=count)
        light = 1 + 0.3 * np.sin(np.arange(count) * 2 * np.pi / 5000)
        streams = {
            "images, darker at night": (
                service.usual[n] * x for n, x in zip(picks, light.tolist(), strict=True)
            ),
            "images, with bursts": (
                augmented(service.usual[n][None])[0] for n in tables.with_bursts(picks, self.random)
            ),
        }
        for title, stream in streams.items():
            print(f"{title}: {len(self.serve(service.model, stream))} warnings in {count:,}")

    def _foreign(self, service: foreign.Service) -> None:
        peer = _relative_mahalanobis(service) if self.options.peers else None
        for title, others in service.foreign.items():
            requests = service.usual[self.random.permutation(len(service.usual))[: BEFORE + AFTER]]
            is_foreign = self.random.random(AFTER) < 0.1
            picks = self.random.integers(len(others), size=is_foreign.sum())
            requests[-AFTER:][is_foreign], scores = others[picks], []
            rules = [each["rule"] for each in self.serve(service.model, requests, scores)]
            said = f"{title}, in a tenth: AUROC {roc_auc_score(is_foreign, scores[-AFTER:]):.1%}"
            if peer is not None:
                said += f", the peer's {roc_auc_score(is_foreign, peer(requests[-AFTER:])):.1%}"
            print(f"{said}; warnings: {', '.join(rules) or 'none'}")


def _relative_mahalanobis(service: foreign.Service):
    # It imports torchvision, whose build must match torch's, and of which this method uses nothing.
    parts = (
        "",
        ".datasets",
        ".datasets.utils",
        ".transforms",
        ".transforms.functional",
        ".models.resnet",
    )
    blank = mock.MagicMock(VisionDataset=object, ImageFolder=object, ResNet=object)
    sys.modules |= {f"torchvision{part}": blank for part in parts}
    from pytorch_ood.detector import RMD

    for part in parts:
        del sys.modules[f"torchvision{part}"]

    features = torch.no_grad()(lambda x: torch.cat(list(map(service.features, x.split(256)))))
    detector = RMD(None).fit_features(features(service.known[0]), service.known[1])
    return lambda requests: detector.predict_features(features(requests))


def _evidently(pairs: dict[str, np.ndarray]) -> list[list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder) / "pairs.npz", **pairs)
        script = Path(__file__).with_name("evidently_tests.py")
        run = [sys.executable, "-m", "uv", "run", "--isolated", "--no-project"]
        # It imports a private name that pandas 3 lacks.
        run += ["--with=evidently", "--with=pandas<3"]
        output = subprocess.check_output(
            [*run, script, path], env=os.environ | {"DO_NOT_TRACK": "1"}
        )
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=2, help="of each change to each table")
    parser.add_argument("--requests", type=int, default=250_000, help="in each healthy stream")
    parser.add_argument(
        "--peers", action="store_true", help="needs pytorch-ood, and installs Evidently apart"
    )
    parser.add_argument("--verbose", action="store_true", help="print every alert")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with harness.live_server() as (server, _):
        bench = Bench(server.ingest, server.url, options)
        for part in options.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
