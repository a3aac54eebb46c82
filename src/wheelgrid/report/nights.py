"""The history by night."""

from collections.abc import Sequence
from datetime import UTC, datetime

from wheelgrid.model.history import Night, Trend, trends
from wheelgrid.report.markup import Content, Markup, badge, status_class, table, tag

_NIGHTS_SHOWN = 30
_MARKS = {"passed": "\u2713", "failed": "\u2715", "error": "!"}


def latest_news(nights: Sequence[Night]) -> Content:
    """What the last night changed."""
    if not nights:
        return None
    news = _news(nights) or tag("p", "No cell has turned red or green.", class_="quiet")
    warnings = [tag("p", badge("warning"), warning) for warning in nights[-1].warnings]
    return tag("section", tag("h2", f"Night of {_moment(nights[-1].started)}"), warnings, news, id="news")


def history_by_night(nights: Sequence[Night]) -> Content:
    if not nights:
        return None
    shown = nights[-_NIGHTS_SHOWN:][::-1]
    cell_ids = dict.fromkeys(cell_id for night in shown for cell_id in night.cells)
    header = [None, *(tag("time", f"{n.started.astimezone(UTC):%m-%d}", title=_moment(n.started)) for n in shown)]
    rows = ([tag("code", cell_id), *(_square(night, cell_id) for night in shown)] for cell_id in cell_ids)
    earlier = (
        tag("details", tag("summary", _moment(night.started)), news, class_="night")
        for back, night in enumerate(shown[1:], 1)
        if (news := _news(nights[:-back]))
    )
    note = tag("p", f"{len(shown)} of {len(nights)} nights, the latest first.", class_="quiet")
    return tag("section", tag("h2", "History"), note, table(header, rows, "nights"), earlier, id="history")


def _news(nights: Sequence[Night]) -> Markup | None:
    """One bad nightly tells the same story of many cells, so that is told once."""
    stories: dict[tuple[str, datetime, str, str | None], list[Trend]] = {}
    for trend in trends(nights):
        blame = nights[-1].cells[trend.cell].blame
        stories.setdefault((trend.kind, trend.since, trend.describe_changes(), blame), []).append(trend)
    order = ("newly failing", "still failing", "fixed")
    items = [
        tag(
            "li",
            badge(kind.capitalize()),
            tag("code", ", ".join(trend.cell for trend in group)),
            tag("small", f" red since {_moment(since)}") if kind != "newly failing" else None,
            tag("p", changes),
            blame and tag("p", blame),
        )
        for (kind, since, changes, blame), group in sorted(stories.items(), key=lambda story: order.index(story[0][0]))
    ]
    return tag("ul", items, class_="news") if items else None


def _square(night: Night, cell_id: str) -> Content:
    if not (cell := night.cells.get(cell_id)):
        return None
    framework = f"{cell.framework.name} {cell.framework.version}" if cell.framework else None
    title = "\n".join(filter(None, (cell.status, framework, f"commit {cell.commit[:10]}", cell.cause)))
    return tag("span", _MARKS.get(cell.status, "-"), class_=f"square {status_class(cell.status)}", title=title)


def _moment(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
