"""One page about a run, which needs no script and no other file."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from wheelgrid.base.errors import ConfigError
from wheelgrid.base.files import write_atomically
from wheelgrid.model.history import History, read_history
from wheelgrid.model.records import Plan
from wheelgrid.model.runfolder import RunFolder
from wheelgrid.report.cell import cell_details
from wheelgrid.report.entries import NOT_SELECTED, WORST_FIRST, Entry, count_statuses, read_entries
from wheelgrid.report.grid import grid
from wheelgrid.report.markup import Content, Markup, badge, tag
from wheelgrid.report.nights import history_by_night, latest_news
from wheelgrid.report.timeline import timeline

_EVENTS = {"pr": "Pull request", "push": "Push", "schedule": "Nightly run", "local": "Local run"}


def write_report(folder: RunFolder, history: History, replay_command: str, output: Path | None = None) -> Path:
    """A night's own run folder holds the history as of that night, which is shown in place of `history`."""
    path = output or folder.path / "report.html"
    if path.is_dir():
        raise ConfigError(f"{path} is a folder.", "Give --output a file's name.")
    plan = folder.read_plan()
    entries = read_entries(folder, plan)
    own_nights = read_history(folder.path).nights
    nights = own_nights or history.nights
    listed = sorted((e for e in entries if e.status != NOT_SELECTED), key=lambda e: WORST_FIRST.index(e.status))
    body = (
        _header(plan, entries),
        grid(entries),
        latest_news(own_nights),
        tag("section", tag("h2", "Cells"), (cell_details(e, folder, replay_command) for e in listed), _left_out(plan)),
        timeline(entries),
        None if own_nights else latest_news(nights),
        history_by_night(nights),
    )
    page = tag("html", _head(f"{_counts(entries)} - wheelgrid"), tag("body", tag("main", body)), lang="en")
    write_atomically(path, f"<!DOCTYPE html>\n{page.html}\n")
    return path


def _head(title: str) -> Markup:
    style = files("wheelgrid.report").joinpath("style.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(style)),
    )


def _header(plan: Plan, entries: Sequence[Entry]) -> Markup:
    records = [entry.record for entry in entries if entry.record]
    facts = [
        plan.ref or plan.branch,
        plan.commit[:12] + ("" if plan.source.clean else " with uncommitted changes"),
        *dict.fromkeys(f"{r.framework.name} {r.framework.version}" for r in records if r.framework),
    ]
    return tag(
        "header",
        tag("h1", _EVENTS[plan.event], " ", badge(next(iter(count_statuses(entries)), NOT_SELECTED))),
        tag("p", tag("b", _counts(entries)), (tag("span", fact) for fact in facts), class_="facts"),
        (tag("p", note, class_="quiet") for note in plan.notes),
    )


def _counts(entries: Sequence[Entry]) -> str:
    return ", ".join(f"{number} {status}" for status, number in count_statuses(entries).items())


def _left_out(plan: Plan) -> Content:
    if not plan.left_out:
        return None
    items = (tag("li", tag("code", cell_id), f": {why}") for cell_id, why in plan.left_out.items())
    return tag("details", tag("summary", f"Left out of this event: {len(plan.left_out)}"), tag("ul", items))
