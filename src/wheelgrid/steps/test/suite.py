"""Running one suite, and judging it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from wheelgrid.base.errors import CellError
from wheelgrid.base.files import write_atomically
from wheelgrid.base.globs import member_matches
from wheelgrid.environment.workdir import Work, WorkDir
from wheelgrid.inside.test_tasks import RunSuite
from wheelgrid.machine.gpus import Gpu, lease
from wheelgrid.model.axes import cuda_major, target_runs_on
from wheelgrid.model.config.settings import Suite
from wheelgrid.model.frameworks import framework_named
from wheelgrid.model.records import CellRecord, SuiteResult
from wheelgrid.model.wheelfile import top_level_modules
from wheelgrid.packages.resolve import requirements_text
from wheelgrid.source.copy import files_in
from wheelgrid.steps.test import benchmark
from wheelgrid.steps.test.outcomes import CaseResult, count
from wheelgrid.steps.test.selection import Selection, select_tests


@dataclass(frozen=True)
class SuiteRun:
    result: SuiteResult
    outcomes: Sequence[CaseResult] = ()
    # Skip list entries that name a test but no file, and whether each matched here.
    loose_skips: dict[str, bool] = field(default_factory=dict)


def run_suite(workdir: WorkDir, record: CellRecord, name: str, gpus: Sequence[Gpu]) -> SuiteRun:
    suite, run = record.settings.test.suites[name], workdir.run
    selection = select_tests(suite, workdir.source, files_in(workdir.source))
    if suite.paths and not selection.paths:
        raise CellError("The skip list takes out every test.", "A suite that runs nothing proves nothing.")
    able = _gpus_with_code(record, suite, gpus)
    with lease(run.machine, able, suite.gpus, suite.workers) as groups:
        report, _ = workdir.do(_work(workdir, record, name, selection, groups))
    outcomes = [CaseResult.model_validate(_cleaned(workdir, outcome)) for outcome in report["outcomes"]]
    outcomes += [CaseResult(id=file, outcome="skipped", message="in the skip list") for file in selection.skipped_files]
    models = tuple(gpu.model for group in groups for gpu in group)
    no_baseline = None
    if suite.baseline:
        outcomes, no_baseline = _compare(workdir, name, suite, outcomes, models[0] if models else "cpu")
    problem = _problem(workdir, suite, selection, report, outcomes)
    excused = not problem and no_baseline and suite.optional and run.plan.event != "push"
    result = SuiteResult(
        status="not run" if excused else "failed" if problem or no_baseline else "passed",
        reason=problem or no_baseline,
        tests=count(outcomes),
        failed_tests=tuple(outcome.id for outcome in outcomes if outcome.outcome == "failed"),
        flaky_tests=tuple(outcome.id for outcome in outcomes if outcome.flaky),
        gpus=models,
    )
    loose = {entry: entry in report["skip_entries_used"] for entry in selection.skipped_tests if "::" not in entry}
    return SuiteRun(result, outcomes, loose)


def _cleaned(workdir: WorkDir, value: object) -> object:
    if isinstance(value, dict):
        return {workdir.clean(key): _cleaned(workdir, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(workdir, item) for item in value]
    return workdir.clean(value) if isinstance(value, str) else value


def _gpus_with_code(record: CellRecord, suite: Suite, gpus: Sequence[Gpu]) -> list[Gpu]:
    code = record.audit.gpu_code if record.audit else {}
    narrowed = record.settings.audit.library_archs
    general = [found for member, found in code.items() if not any(member_matches(member, glob) for glob in narrowed)]
    able = [gpu for gpu in gpus if all(any(target_runs_on(t, gpu.capability) for t in targets) for targets in general)]
    if len(able) < suite.gpus:
        gpu = next(gpu for gpu in gpus if gpu not in able)
        held = ", ".join(sorted({target for targets in general for target in targets}))
        raise CellError(
            f"The wheel has no code for the {gpu.model} (architecture {gpu.capability}); it holds {held}.",
            f"Add {gpu.capability} to build.gpu-archs, or test on another GPU.",
        )
    return able


def _work(workdir: WorkDir, record: CellRecord, name: str, selection: Selection, groups: list[list[Gpu]]) -> Work:
    run, cell, suite = workdir.run, workdir.cell, record.settings.test.suites[name]
    environment, wheel = run.lock.cells[cell.id].suites[name], run.folder.wheel_file(record)
    dependencies = record.dependencies.get(name, ())
    every = dict.fromkeys((*environment.packages, *dependencies))
    write_atomically(wheel.with_name(f"requirements-test-{name}.txt"), requirements_text(workdir.framework, every))
    leased = sorted((gpu for group in groups for gpu in group), key=lambda gpu: int(gpu.index))
    # A container numbers the GPUs that it is given from 0.
    numbers = {gpu: str(n) if run.runtime.isolated else gpu.index for n, gpu in enumerate(leased)}
    modules = top_level_modules(wheel)
    sees_gpus = record.framework and record.framework.cuda
    task = RunSuite(
        **suite.model_dump(
            by_alias=False,
            include={"command", "isolate", "workers", "markers", "args", "timeout", "retries", "coverage"},
        ),
        paths=selection.paths,
        skipped_files=selection.skipped_files,
        skipped_tests=selection.skipped_tests,
        only=run.options.only_tests,
        modules=modules,
        imports=modules if suite.imports is None else suite.imports,
        gpu_groups=[",".join(numbers[gpu] for gpu in group) for group in groups],
        gpu_count=framework_named(cell.settings.framework.package).gpu_count if sees_gpus else None,
        cuda_major=0 if cell.cuda == "cpu" else int(cuda_major(cell.cuda)),
    )
    variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return Work(task, suite, environment, variables, run.options.shell == "test", dependencies, wheel, gpus=leased)


def _compare(
    workdir: WorkDir, name: str, suite: Suite, outcomes: list[CaseResult], model: str
) -> tuple[list[CaseResult], str | None]:
    """The judged outcomes, and why they could not be judged."""
    baseline = benchmark.read_baseline(workdir.source / (suite.baseline or ""), suite.baseline or "")
    times = benchmark.measured(outcomes)
    if not times:
        return outcomes, f"No test recorded {benchmark.PROPERTY}.\nCall record_property in each benchmark."
    written = workdir.run.folder.cell_folder(workdir.cell.id) / f"baseline-{name}.json"
    baseline.changed(seconds={**baseline.seconds, model: times}).write(written)
    if model not in baseline.seconds:
        return (outcomes, f"{suite.baseline} has no times for {model}.\nTo accept these, commit {written.name} there.")
    return benchmark.judge(outcomes, baseline.seconds[model], suite.tolerance), None


def _problem(
    workdir: WorkDir, suite: Suite, selection: Selection, report: dict[str, Any], outcomes: Sequence[CaseResult]
) -> str | None:
    counts, narrowed = count(outcomes), workdir.run.options.only_tests
    if failed := [outcome for outcome in outcomes if outcome.outcome == "failed"]:
        first, more = failed[0], f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
        return f"{first.id} failed{more}\n{first.where + ': ' if first.where else ''}{first.message[:300]}".strip()
    if report["problems"]:
        return workdir.clean(report["problems"][0])
    if report["unexplained_exit"]:
        raise workdir.failure(report["unexplained_exit"])
    if narrowed and not report["outcomes"]:
        return None
    if not counts.passed + counts.flaky:
        skipped = [outcome for outcome in outcomes if outcome.outcome == "skipped"]
        if skipped:
            return f"All {len(skipped)} tests were skipped, which proves nothing.\nThe first: {skipped[0].message}"
        return "No test was collected.\nCheck the suite's paths and markers, or that its command writes {junit}."
    if narrowed:
        return None
    if unused := [entry for entry in selection.expected_skips if entry not in report["skip_entries_used"]]:
        return f"{suite.skip_list}: '{unused[0]}' matches no test.\nCorrect it, or take it out."
    filtered = suite.command or suite.markers or suite.args
    for path in (p for p in report["empty_paths"] if p in suite.paths and p != "." and not filtered):
        if not any(file.startswith(path) for file in selection.skipped_files):
            return f"'{path}' holds no test.\nCorrect the suite's paths."
    return None
