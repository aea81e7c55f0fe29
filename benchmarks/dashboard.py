"""How long the dashboard takes to draw the heatmap of a large run, in Chromium.

    python -m benchmarks.dashboard [--samples 10000] [--json]

A real transformer of 1,000 layers is replayed into the real server, with all that the defaults
record. Each time is from a new tab's navigation to the frame after the heatmap is drawn. The
browser has Plotly's script in its cache, except on a `first_visit`. The server caches no answer.
Beside it stands the same page for a run of ten samples, which is the fixed cost.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import BrowserContext, sync_playwright

import layerwatch
from benchmarks import load
from layerwatch._cli.dashboard import link
from layerwatch._transport import local_server

# Each has nine layers.
_BLOCKS = 111
_REPEATS = 7
_VIEWPORT = {"width": 1440, "height": 900}
_NOTE_WHEN_DRAWN = """
window.drawn = new Promise((resolve) => {
  const observer = new MutationObserver(() => {
    if (!document.querySelector(".heatmap image")) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
  });
  observer.observe(document, { childList: true, subtree: true });
});
"""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument(
        "--data", type=Path, help="keep the runs in this folder, and use them again"
    )
    options = parser.parse_args()
    if (chromium := shutil.which("chromium")) is None:
        sys.exit("this needs `chromium` on the PATH")
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        data = options.data or Path(name, "data")
        process, server = local_server.start(data, Path(name, "log"), ports=(0, 0))
        try:
            client = layerwatch.Client(server.url)
            if not client.runs():
                _load(server.ingest, options.samples)
                client.compact()
            browser = playwright.chromium.launch_persistent_context(
                Path(name, "profile"), executable_path=chromium, viewport=_VIEWPORT
            )
            result = _measure(browser, client)
            browser.close()
        finally:
            process.terminate()
            process.wait()
    load.report(result, options.json)


def _load(address: str, samples: int) -> None:
    from benchmarks.recording import record

    recording = record(blocks=_BLOCKS)
    print(f"loading {samples * recording.records_per_sample:,.0f} records", file=sys.stderr)
    for number, count in enumerate((samples, 10)):
        load.drive(recording, address, [number], count, count)


def _measure(browser: BrowserContext, client: layerwatch.Client) -> dict[str, float]:
    last_step = client.run("run-0")["last_step"]
    places = {
        "heatmap": "run-0",
        "ten_samples": "run-1",
        "all_layers_unfolded": "run-0?fold=none",
        "zoomed_to_a_tenth": f"run-0?shade=value&from={last_step // 2}&to={last_step * 6 // 10}",
    }
    first_visit = _milliseconds(browser, link(client, "run-0"))
    times: dict[str, list[float]] = {name: [] for name in places}
    for _ in range(_REPEATS):
        for name, place in places.items():
            times[name].append(_milliseconds(browser, f"{client.url}/#/runs/{place}"))
    started = time.perf_counter()
    matrix = client.matrix("run-0", "rms", columns=400, digits=5)
    result = {"query_alone_ms": 1000 * (time.perf_counter() - started)}
    result |= {"layers": len(matrix["rows"]), "sampled_steps": (last_step + 1) / 10}
    result |= {f"{name}_ms": statistics.median(own) for name, own in times.items()}
    result |= {"first_visit_ms": first_visit, "slowest_heatmap_ms": max(times["heatmap"])}
    return result | {"against_ten_samples": result["heatmap_ms"] / result["ten_samples_ms"]}


def _milliseconds(browser: BrowserContext, url: str) -> float:
    with browser.new_page() as page:
        page.add_init_script(_NOTE_WHEN_DRAWN)
        page.goto(url, wait_until="commit")
        elapsed: float = page.evaluate("window.drawn")
        # The other plots' queries must not run into the next measurement.
        page.wait_for_selector("main[aria-busy=false]", timeout=120_000)
    return elapsed


if __name__ == "__main__":
    main()
