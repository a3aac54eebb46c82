"""The plan command, apart from the other steps so that it starts quickly."""

from argparse import Namespace

from wheelgrid.base.words import counted
from wheelgrid.cli import github
from wheelgrid.cli.screen import Screen
from wheelgrid.model.records import Cell
from wheelgrid.runs.request import Planned, Request, plan_run


def plan(arguments: Namespace, request: Request, screen: Screen) -> int:
    """Plans a run, and lists its cells."""
    planned = plan_run(request)
    cells, made = planned.cells, planned.plan
    screen.table(("cell", "framework", "image", "suites"), [_row(cell) for cell in cells])
    reasons = {f"Suite {name} is left out: {why}." for cell in cells for name, why in cell.suites_left_out.items()}
    for reason in sorted(reasons):
        screen.say(reason)
    left_out = f"; {len(made.left_out)} more are not in event.{made.event}.cells" if made.left_out else ""
    screen.say(f"{counted(len(cells), 'cell')} for a {made.event} run{left_out}.")
    screen.say(f"Run folder: {planned.folder.path}")
    give_job_matrix(planned, screen)
    if screen.as_json:
        listed = [cell.model_dump(mode="json") for cell in cells]
        screen.answer(
            {**made.model_dump(mode="json", exclude={"cells"}), "cells": listed, "run_dir": planned.folder.path}
        )
    return 0


def give_job_matrix(planned: Planned, screen: Screen) -> None:
    """On GitHub Actions, sets the outputs from which a workflow makes its jobs."""
    if "GITHUB_OUTPUT" not in screen.environ:
        return
    from wheelgrid.steps.publish.rule import why_no_upload

    jobs = [
        {
            "id": cell.id,
            **{axis: value for axis, value in cell.settings.axes.items() if value or axis != "framework"},
            # The most that one required suite needs, so that a workflow can pick the test job's host.
            "gpus": max((s.most_gpus for s in cell.settings.test.suites.values() if not s.optional), default=0),
        }
        for cell in planned.cells
    ]
    github.set_output(screen.environ, "cells", jobs)
    github.set_output(screen.environ, "uploads", why_no_upload(planned.plan, planned.event) is None)
    github.set_output(screen.environ, "caches", planned.plan.shared_cache is not None)


def _row(cell: Cell) -> list[str]:
    settings = cell.settings
    suites = [
        name + (f" ({counted(suite.most_gpus, 'GPU')}{', optional' * suite.optional})" if suite.most_gpus else "")
        for name, suite in settings.test.suites.items()
        if name not in cell.suites_left_out
    ]
    framework = f"{settings.framework.package or 'none'} {settings.framework.version}".strip()
    return [cell.id, framework, (settings.build.image or "default").rpartition("/")[2], ", ".join(suites) or "none"]
