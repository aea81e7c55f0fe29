"""Makes the README's picture from the demo's runs: python docs/screenshot.py"""

import os
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from layerwatch._cli.demo.show import fill
from layerwatch._transport import local_server
from layerwatch_proto import owner_token, tickets

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    os.environ |= {"LAYERWATCH_DIR": folder, "LOGNAME": "demo"}
    process, server = local_server.start(Path(folder, "data"), Path(folder, "log"), ports=(0, 0))
    try:
        run = fill(server.ingest)["jolted"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 1065})
        page.goto(tickets.link(server.url, run, owner_token.find_or_create()))
        page.wait_for_selector("main[aria-busy=false]")
        page.screenshot(path=Path(__file__).with_name("dashboard.png"))
    finally:
        process.terminate()
        process.wait()
