"""Builds elements. Strings only ever become text, so no name can become markup."""

import re
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element

Content = Element | str | None | Iterable["Content"]
# A browser would drop or misread these.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f]")


def h(selector: str, /, *children: Content, **attributes: object) -> Element:
    """As in `h("p.faint", "text", child)`. An attribute's underscores become hyphens."""
    tag, *classes = selector.split(".")
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    element = Element(tag, named | ({"class": " ".join(classes)} if classes else {}))
    for each in _flat(children):
        if isinstance(each, Element):
            element.append(each)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + _CONTROLS.sub("\ufffd", each)
        else:
            element.text = (element.text or "") + _CONTROLS.sub("\ufffd", each)
    return element


def table(headings: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    body = (h("tr", (h("td", cell) for cell in row)) for row in rows)
    return h("div.scroll", h("table", h("tr", (h("th", each) for each in headings)), body))


def prose(text: str) -> Content:
    """Messages put names between backticks."""
    return [h("code", x) if at % 2 else x for at, x in enumerate(re.split("`([^`]*)`", text))]


def number(value: float | None) -> str:
    return "not finite" if value is None or value != value else f"{value:.4g}"


def _flat(content: Content) -> Iterator[Element | str]:
    if isinstance(content, Element | str):
        yield content
    elif content is not None:
        for each in content:
            yield from _flat(each)
