"""The closing table, and what stands under it."""

import shlex
from collections import Counter, defaultdict
from typing import Any

from wheelgrid.base.words import duration
from wheelgrid.cli import github
from wheelgrid.cli.screen import Screen
from wheelgrid.model.records import CellRecord
from wheelgrid.runs.flow import Outcome

_HEADER = ("cell", "status", "time", "wheel", "tests")


def show_outcome(screen: Screen, outcome: Outcome) -> None:
    """Prints the table of cells, the remarks and each failure."""
    screen.end_progress()
    rows = [_row(record) for record in outcome.records]
    screen.say()
    screen.table(_HEADER, rows)
    remarks = _remarks(outcome)
    if remarks:
        screen.say()
    for remark in remarks:
        screen.say((remark, "yellow"))
    failures = []
    for record in (record for record in outcome.records if record.went_wrong):
        title, lines = f"{record.id}: {record.status} at {record.step}", _failure(screen, outcome, record)
        screen.say()
        screen.say((title, "bold red"))
        for line in lines:
            screen.say(f"  {line}")
        github.annotate(screen.environ, title, "\n".join(lines))
        failures.append("\n".join([title, *lines]))
    counts = Counter(record.status for record in outcome.records)
    screen.say()
    screen.say(f"Cells: {', '.join(f'{n} {status}' for status, n in counts.items())}.")
    screen.say(f"Run folder: {outcome.planned.folder.path}")
    github.add_summary(screen.environ, _HEADER, rows, [*remarks, *failures])


def outcome_as_json(outcome: Outcome) -> dict[str, Any]:
    """The outcome as --json gives it."""
    planned = outcome.planned
    return {
        **planned.folder.summarize(planned.plan).model_dump(mode="json"),
        "cells": [record.model_dump(mode="json") for record in outcome.records],
        "blame": outcome.blame,
        "run_dir": planned.folder.path,
    }


def _row(record: CellRecord) -> list[str]:
    wheel = f"{record.wheel.name}{' (reused)' * record.wheel.reused}" if record.wheel else "-"
    counts = ", ".join(f"{n} {kind}" for kind, n in record.tests if n)
    return [record.id, record.status, duration(record.seconds) if record.timeline else "-", wheel, counts or "-"]


def _failure(screen: Screen, outcome: Outcome, record: CellRecord) -> list[str]:
    folder = outcome.planned.folder
    lines = (record.cause or "The cell did not finish.").splitlines()
    if record.id in outcome.blame:
        lines.append(outcome.blame[record.id])
    if record.log:
        lines.append(f"log:    {folder.cell_folder(record.id) / record.log}")
    if record.lock_sha256 and record.status != "pending":
        lines.append(f"replay: {screen.replay_command} {shlex.quote(str(folder.record_file(record.id)))}")
    return lines


def _remarks(outcome: Outcome) -> list[str]:
    """Each thing that falls short of a plain pass, once, with the cells that it is true of."""
    cells: dict[str, list[str]] = defaultdict(list)
    for record in outcome.records:
        remarks = [f"{record.status.capitalize()}: {record.reason}"] if record.reason else []
        for name, suite in record.suites.items():
            if suite.status == "not run" and record.status != "untested":
                remarks.append(f"Suite {name} was not run: {' '.join((suite.reason or '').split()).rstrip('.')}")
            remarks += [f"Flaky, passed only on a retry: {test}" for test in suite.flaky_tests]
        has_kernels = record.audit and record.audit.gpu_code
        if record.status in ("passed", "untested") and has_kernels and not any(s.gpus for s in record.suites.values()):
            remarks.append("The CUDA kernels were compiled and audited, but not run on a GPU")
        findings = record.audit.findings if record.audit else ()
        remarks += [f"Audit warning {f.code}: {f.message}".rstrip(".") for f in findings if f.severity == "warning"]
        for remark in dict.fromkeys(remarks):
            cells[remark].append(record.id)
    return [f"{remark} ({', '.join(ids) if len(ids) < 3 else f'{len(ids)} cells'})." for remark, ids in cells.items()]
