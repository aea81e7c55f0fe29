import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import require_program

expect.set_options(timeout=30_000)


class Tab:
    """A page of the dashboard. An error in its console fails the test."""

    def __init__(self, page):
        self.page = page
        self.errors, self.requests = [], []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", self._note)
        page.on("request", lambda request: self.requests.append(request.url))

    def __getattr__(self, name):
        return getattr(self.page, name)

    def open(self, server, place=""):
        self.page.goto("about:blank")
        self.page.goto(f"{server.url}/#/{place}")
        return self.settled()

    def settled(self):
        self.page.wait_for_selector("main[aria-busy=false]")
        return self

    def choose(self, name, **option):
        self.page.get_by_role("combobox", name=name, exact=True).select_option(**option)
        self.settled()

    def press_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()
        self.settled()

    def plot(self, label):
        return self.page.get_by_role("img", name=label, exact=True)

    def traces(self, label):
        """What Plotly was given to draw."""
        return self.plot(label).evaluate("plot => JSON.parse(JSON.stringify(plot.data))")

    def lines(self, label):
        return {
            trace["name"]: {
                x: y for x, y in zip(trace["x"], trace["y"], strict=True) if x is not None
            }
            for trace in self.traces(label)
            if "name" in trace
        }

    def step_range(self, label):
        return self.plot(label).evaluate("plot => plot.layout.xaxis.range")

    def heatmap(self, trace=0):
        """By each line's label, the shade of the column that begins at each step."""
        drawn = self.traces("Layers against steps")[trace]
        labels = self.page.locator(".heatmap .label bdi").all_text_contents()
        return {
            label: dict(zip(drawn["x"], row, strict=False))
            for label, row in zip(labels, drawn["z"], strict=True)
        }

    def _note(self, message):
        # The browser itself logs each refused request.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.errors.append(message.text)


# While Playwright runs, its thread has an event loop, which other tests must not find.
@pytest.fixture(scope="module")
def browser():
    chromium = require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def tab(browser):
    with browser.new_context(viewport={"width": 1400, "height": 1000}) as context:
        opened = Tab(context.new_page())
        yield opened
    assert opened.errors == []
