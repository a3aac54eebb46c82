"""All that the page says of one cell."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from wheelgrid.model.records import CellRecord, SuiteResult
from wheelgrid.model.runfolder import RunFolder
from wheelgrid.report.entries import Entry
from wheelgrid.report.excerpt import read_excerpt
from wheelgrid.report.markup import Content, Markup, badge, status_class, tag

_MOST_ITEMS = 30


def cell_details(entry: Entry, folder: RunFolder, replay_command: str) -> Markup:
    record = entry.record
    body: list[Content] = [entry.why and tag("p", entry.why, class_="cause")]
    if record:
        if record.lock_sha256 and record.status not in ("pending", "skipped"):
            path = shlex.quote(str(_short(folder.record_file(entry.cell.id))))
            body.append(tag("pre", f"{replay_command} {path}", class_="replay", aria_label="Replay command"))
        if record.log and entry.needs_attention:
            body.append(_log(folder.cell_folder(entry.cell.id) / record.log, record.cause or ""))
        body += [_tests(record), _audit(record), _inputs(record)]
    where = tag("small", f"at {record.step}") if record and entry.needs_attention else None
    return tag(
        "details",
        tag("summary", badge(entry.status), tag("code", entry.cell.id), where),
        # A link to something inside a closed <details> opens it.
        tag("div", body, id=entry.anchor),
        class_=f"cell {status_class(entry.status)}",
        open=entry.needs_attention,
    )


def _short(path: Path) -> Path:
    """A run folder inside the working directory is likely to be downloaded to the same place elsewhere."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _log(log: Path, cause: str) -> Content:
    excerpt = read_excerpt(log, cause)
    if not excerpt:
        return tag("p", f"{log.name} is empty or missing.", class_="quiet")
    lines = [
        [tag("span", line) for line in excerpt.before],
        excerpt.line and tag("mark", excerpt.line),
        [tag("span", line) for line in excerpt.after],
    ]
    title = f"{log.name}, around the cause" if excerpt.line else f"The end of {log.name}"
    return tag("h3", title), tag("pre", lines, class_="log", tabindex="0")


def _tests(record: CellRecord) -> Content:
    left_out = {name: SuiteResult(status="not run", reason=why) for name, why in record.suites_left_out.items()}
    unreached = dict.fromkeys(record.settings.test.suites, SuiteResult(status="not run"))
    suites = unreached | left_out | record.suites
    if not suites:
        return None
    return tag("h3", "Tests"), _list([_suite(name, suite, record.cause) for name, suite in suites.items()])


def _suite(name: str, suite: SuiteResult, cause: str | None) -> Content:
    facts = (
        ", ".join(f"{number} {kind}" for kind, number in suite.tests if number),
        f"on {', '.join(suite.gpus)}" if suite.gpus else None,
        suite.reason if suite.reason != cause else None,
    )
    named = [
        _list([(badge(kind), tag("code", test)) for test in tests])
        for kind, tests in (("failed", suite.failed_tests), ("flaky", suite.flaky_tests))
    ]
    return badge(suite.status), tag("b", name), " ", "; ".join(filter(None, facts)), named


def _audit(record: CellRecord) -> Content:
    if not record.audit:
        return None
    findings = [(badge(f.severity), tag("b", f.code), " ", f.message) for f in record.audit.findings]
    code = [(tag("code", member), f": {', '.join(targets)}") for member, targets in record.audit.gpu_code.items()]
    if code and not any(suite.gpus for suite in record.suites.values()):
        findings.append((badge("not run"), tag("b", "kernels"), " ", "Compiled and audited, but not run on a GPU."))
    return tag("h3", "Audit"), _list(findings or ["No findings."]), _list(code)


def _inputs(record: CellRecord) -> Content:
    pairs = [(tag("dt", name), tag("dd", value)) for name, value in _facts(record)]
    return tag("dl", pairs) if pairs else None


def _facts(record: CellRecord) -> Iterator[tuple[str, str]]:
    if framework := record.framework:
        commit = f", commit {framework.commit[:12]}" if framework.commit else ""
        yield "Framework", f"{framework.name} {framework.version}{commit}"
    if record.runtime:
        yield "Ran in", record.image or record.runtime
    if wheel := record.wheel:
        yield "Wheel", wheel.name + " (reused)" * wheel.reused + " (built elsewhere)" * (wheel.key is None)
        yield "SHA-256", wheel.sha256
        if wheel.rebuilt_because:
            yield "Rebuilt for", ", ".join(wheel.rebuilt_because)


def _list(items: Sequence[Content]) -> Content:
    more = [f"and {len(items) - _MOST_ITEMS} more"] if len(items) > _MOST_ITEMS else []
    return tag("ul", (tag("li", item) for item in (*items[:_MOST_ITEMS], *more))) if items else None
