"""The init command."""

from argparse import Namespace
from dataclasses import asdict

from wheelgrid.cli.screen import Screen
from wheelgrid.machine.gpus import usable_gpus
from wheelgrid.runs.request import Request
from wheelgrid.setup.init import initialize
from wheelgrid.setup.origin import own_requirement
from wheelgrid.setup.survey import Survey
from wheelgrid.source.git import find_checkout


def init(arguments: Namespace, request: Request, screen: Screen) -> int:
    done = initialize(
        find_checkout(request.source),
        matrix=request.path(request.matrix, "WHEELGRID_MATRIX"),
        package=arguments.package,
        workflows=arguments.workflows,
        gpus=usable_gpus(request.machine("local")),
        requirement=own_requirement(),
    )
    for subject, finding in _findings(done.found).items() if done.found else ():
        screen.say(f"{subject:11}{finding}")
    for path in done.written:
        screen.say((f"{'wrote':11}", "green"), path)
    for path in done.skipped:
        screen.say((f"{'skipped':11}", "yellow"), f"{path}, which is there already")
    for note in done.notes:
        screen.say((note, "yellow"))
    screen.say("Next: ", (done.next_command, "bold"))
    screen.answer(asdict(done))
    return 0


def _findings(found: Survey) -> dict[str, str]:
    tests = {"without a GPU": found.cpu_tests, "on a GPU": found.gpu_tests}
    listed = (f"{', '.join(paths[:3])}{', ...' * (len(paths) > 3)} {where}" for where, paths in tests.items() if paths)
    return {
        "package": found.package + (f", built by {found.setup_script}" if found.setup_script else ""),
        "framework": f"{found.framework or 'none'}{found.framework_version}",
        "kernels": "CUDA" if found.has_kernels else "none",
        "python": found.requires_python or "any",
        "tests": "; ".join(listed) or "none",
    }
