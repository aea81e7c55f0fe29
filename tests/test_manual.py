"""The manual keeps up with the code."""

import inspect
import re

import pytest
import typer.main

import layerwatch
from layerwatch_server._cli import app
from tests.support.training import ROOT


def quoted_in(page):
    return set(re.findall(r"`([\w-]+)[`(]", (ROOT / "docs" / page).read_text()))


def test_every_argument_and_member_is_documented():
    members = {name for name in vars(layerwatch.Run) if not name.startswith("_")}
    assert {*inspect.signature(layerwatch.watch).parameters, *members} <= quoted_in("watching.md")


def test_every_flag_and_variable_is_documented():
    options = typer.main.get_command(app).commands["serve"].params
    names = {name for option in options for name in (*option.opts, option.envvar)}
    assert names <= quoted_in("server.md")


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "proto/README.md", *(ROOT / "docs").glob("*.md")],
    ids=lambda page: page.name,
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
