import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import require_program

expect.set_options(timeout=30_000)

VIEWPORT = {"width": 1400, "height": 1000}


class Tab:
    """A page of the dashboard. An error in its console fails the test."""

    def __init__(self, page):
        self.page = page
        self.errors, self.requests, self._listeners = [], [], []
        self.on("pageerror", lambda error: self.errors.append(str(error)))
        self.on("console", self._note)
        self.on("request", lambda request: self.requests.append(request.url))

    def __getattr__(self, name):
        return getattr(self.page, name)

    def on(self, event, listener):
        self._listeners.append((event, listener))
        self.page.on(event, listener)

    def release(self):
        """Undo all that a test can change of the page, so that the next one can have it."""
        for event, listener in self._listeners:
            self.page.remove_listener(event, listener)
        self.page.evaluate("try { localStorage.clear() } catch {}")
        self.page.goto("about:blank")
        self.page.set_viewport_size(VIEWPORT)
        self.page.emulate_media(color_scheme="light")
        self.page.mouse.move(0, 0)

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
        """By each line's label, the shade of the column that begins at each step, if it has one."""
        drawn = self.traces("Layers against steps")[trace]
        labels = self.page.locator(".heatmap .label bdi").all_text_contents()
        return {
            label: {x: z for x, z in zip(drawn["x"], row, strict=False) if z is not None}
            for label, row in zip(labels, drawn["z"], strict=True)
        }

    def _note(self, message):
        # The browser itself logs each refused request.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.errors.append(message.text)


# While Playwright runs, its thread has an event loop, which other tests must not find.
@pytest.fixture(scope="module")
def page():
    """One for all of a module's tests, since a new one takes seconds to compile Plotly."""
    chromium = require_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield browser.new_page(viewport=VIEWPORT)


@pytest.fixture
def tab(page):
    opened = Tab(page)
    yield opened
    opened.release()
    assert opened.errors == []


@pytest.fixture
def quick_polls(tab):
    """Two a second. The dashboard's own pause grows with the time that a load takes."""
    with tab.add_init_script(
        "{ const wait = setTimeout; window.setTimeout = (f, ms) => wait(f, Math.min(ms, 500)); }"
    ):
        yield
