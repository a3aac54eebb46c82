"""HTML in which every plain string is text, so that nothing has to remember to escape."""

import html
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

# Control characters, those that reorder text, and surrogates, which UTF-8 cannot hold.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_VOID = ("meta", "link")


@dataclass(frozen=True)
class Markup:
    html: str


Content: TypeAlias = "Markup | str | Iterable[Content] | None"


def tag(name: str, /, *children: Content, **attributes: str | bool) -> Markup:
    """`class_` stands for class, and `aria_label` for aria-label. An attribute that is False is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{"" if value is True else _escape(value)}"'
        for key, value in attributes.items()
        if value is not False
    )
    return Markup(f"<{name}{written}>" + ("" if name in _VOID else f"{_render(children)}</{name}>"))


def badge(status: str) -> Markup:
    return tag("span", status, class_=f"badge {status_class(status)}")


def status_class(status: str) -> str:
    return status.lower().replace(" ", "-")


def table(header: Iterable[Content], rows: Iterable[Iterable[Content]], kind: str) -> Markup:
    """Each row's first item heads it. A table that is too wide scrolls by itself."""
    head = tag("thead", tag("tr", (tag("th", item, scope="col") for item in header)))
    body = (tag("tr", tag("th", first, scope="row"), (tag("td", item) for item in rest)) for first, *rest in rows)
    return tag("div", tag("table", head, tag("tbody", body), class_=kind), class_="scroll")


def _render(content: Content) -> str:
    if isinstance(content, Markup):
        return content.html
    if isinstance(content, str):
        return _escape(content)
    return "".join(map(_render, content or ()))


def _escape(text: str) -> str:
    return html.escape(_UNSHOWABLE.sub("\ufffd", text))
