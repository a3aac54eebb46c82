"""From a project's facts to its first matrix file: one cell, that passes on an ordinary machine."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from wheelgrid.base.errors import ConfigError
from wheelgrid.base.words import listing
from wheelgrid.environment.images.recipe import default_cudas, default_pythons
from wheelgrid.machine.drivers import is_too_old
from wheelgrid.machine.gpus import Gpu
from wheelgrid.model.frameworks import Paddle
from wheelgrid.setup.init.suites import GuessedSuite
from wheelgrid.setup.init.survey import Survey

_PADDLE_INDEX = "https://www.paddlepaddle.org.cn/packages/{channel}/{{cuda}}/"
_TORCH_NIGHTLIES = "https://download.pytorch.org/whl/nightly/{cuda}/"
_OLD_ARCH = re.compile(r"[3-6]\.|7\.[0-2]")
_CPU_PADDLE_FLAGS = """\
# Unoptimized, a kernel file keeps unused code of paddle/extension.h that only GPU Paddle can resolve.
env = { NVCC_PREPEND_FLAGS = "-Xcompiler=-O2" }"""
_CPU_PADDLE_WAIVER = """\
[audit]
waive = [{ code = "toolkit-library", reason = "Paddle's builder links libcudart, which only GPU Paddle brings." }]"""
_PUBLISH_EXAMPLE = """\
# Only a push uploads, and only where an entry like this matches it.
# [[publish]]
# to = "s3://my-wheels/{cuda}/"
# tags = ["v*"]"""


@dataclass(frozen=True)
class FirstMatrix:
    text: str
    notes: tuple[str, ...]
    # Whether a suite can run on the host that it was written on.
    testable_here: bool


@dataclass(frozen=True)
class _Choice:
    """The first cell's framework and CUDA, with the reasons that a user would not guess."""

    framework: str | None
    version: str
    cuda: str
    reasons: tuple[str, ...]


def first_matrix(survey: Survey, gpus: Sequence[Gpu], arch: str) -> FirstMatrix:
    """Returns the matrix for a host of this CPU architecture, with these GPUs."""
    choice = _choose(survey, gpus)
    suites = survey.suites
    if choice.framework == "paddlepaddle-gpu":
        suites = _all_on_gpus(suites)
    tables = (
        _package_table(survey),
        _axes_table(survey, choice.cuda, arch),
        _framework_table(survey, choice),
        _build_table(survey, choice, gpus),
        [_CPU_PADDLE_WAIVER] if choice.framework == "paddlepaddle" and choice.cuda != "cpu" else [],
        _test_tables(survey, suites),
        [_PUBLISH_EXAMPLE],
    )
    text = "\n\n".join("\n".join(lines) for lines in tables if lines) + "\n"
    testable = any(suite.gpus <= len(gpus) for suite in suites)
    return FirstMatrix(text, (*choice.reasons, *_notes(survey, testable)), testable)


def _all_on_gpus(suites: Sequence[GuessedSuite]) -> tuple[GuessedSuite, ...]:
    """GPU Paddle cannot be imported without a driver, and it puts tensors on the GPU unasked."""
    covered = any(suite.name == "gpu" for suite in suites)
    kept = (suite for suite in suites if not (covered and suite.name == "cpu"))
    return tuple(replace(s, name="gpu" if s.name == "cpu" else s.name, gpus=s.gpus or 1) for s in kept)


def _notes(survey: Survey, testable: bool) -> Iterator[str]:
    if not survey.suites:
        yield "There are no tests, so a wheel can be built and audited but not proven. Add test.paths."
    elif not testable and not survey.imports_without_wheel:
        yield "Every test seems to need a GPU that this host lacks. Run `wheelgrid test` on one that has it."
    if survey.imports_without_wheel:
        yield (
            f"The tests import {listing(survey.imports_without_wheel)}, which the project takes from a URL with no "
            "wheel. Build one, name its folder in package.indexes, and add it to test.requires."
        )
    if survey.unknown_imports:
        yield f"The tests import {', '.join(survey.unknown_imports)}; add what is not yours to test.requires."
    if survey.other_packages:
        yield f"{listing(survey.other_packages)} could be built too: run init with --package DIR and -m FILE."
    if survey.needed_submodules:
        yield f"The build uses the submodule {listing(survey.needed_submodules)}, which is not checked out."


def _key(name: str, value: object) -> str:
    return f"{name} = {json.dumps(value, ensure_ascii=False)}"


def _literal(name: str, value: str | Sequence[str]) -> str:
    """For the project's own names, in which braces are no template."""
    return re.sub(r"\{[a-z]\w*\}", r"{\g<0>}", _key(name, value))


def _choose(survey: Survey, gpus: Sequence[Gpu]) -> _Choice:
    framework, version, reasons = survey.framework, survey.framework_version, []
    kernels = survey.has_kernels
    if framework == "paddlepaddle" and kernels:
        # Only CPU Paddle can be imported, and so tested, on a host with no driver.
        builds = survey.kernels_are_optional or not survey.gpu_paddle_call
        useful = survey.cpu_tests or not (survey.gpu_tests or survey.kernels_are_optional)
        if gpus or not builds or not useful:
            framework = "paddlepaddle-gpu"
        elif survey.kernels_are_optional:
            kernels = False
            reasons.append(
                "This host has no GPU, so the cell has CPU Paddle, for which the script compiles no kernels. "
                "The comment in [framework] says what a CUDA cell needs."
            )
        else:
            reasons.append("This host has no GPU, so the cell has CPU Paddle. Its kernels run only with GPU Paddle.")
    if not kernels and framework != "paddlepaddle-gpu":
        return _Choice(framework, version, "cpu", tuple(reasons))
    why_12 = _why_cuda_12(survey, gpus)
    if framework == "torch":
        # PyTorch refuses an nvcc of another major version, and its default wheels are for CUDA 13 from 2.11 on.
        if not _accepts_torch(version, range(11, 40)):
            return _Choice(framework, version, "cu129", ())
        why_12 = why_12 if _accepts_torch(version, range(1, 11)) else None
        version = str(SpecifierSet(version) & "<2.11") if why_12 else version
    if why_12:
        reasons.append(f"The cell is for CUDA 12, since {why_12}.")
    return _Choice(framework, version, "cu129" if why_12 else "cu130", tuple(reasons))


def _why_cuda_12(survey: Survey, gpus: Sequence[Gpu]) -> str | None:
    if survey.cuda_12_call:
        return f"the kernels use {survey.cuda_12_call}, which CUDA 13 has dropped"
    if old := [arch for arch in (*survey.fixed_gpu_archs, *(gpu.capability for gpu in gpus)) if _OLD_ARCH.match(arch)]:
        return f"CUDA 13 cannot compile for the architecture {old[0]}"
    return "this host's driver is too old for CUDA 13" if any(is_too_old(gpu, "cu130") for gpu in gpus) else None


def _accepts_torch(version: str, minors: range) -> bool:
    return any(SpecifierSet(version).filter(f"2.{minor}.{patch}" for minor in minors for patch in range(4)))


def _pythons(requires_python: str, arch: str) -> list[str]:
    try:
        accepted = SpecifierSet(requires_python)
    except InvalidSpecifier:
        raise ConfigError(
            f"The package's requires-python, '{requires_python}', is no specifier.", "Correct it."
        ) from None
    offered = [python for python in default_pythons(arch) if not python.endswith("t")]
    pythons = [python for python in offered if any(accepted.filter((f"{python}.0", f"{python}.99")))]
    if not pythons:
        raise ConfigError(
            f"The package asks for Python {requires_python}, and the default images have {', '.join(offered)}.",
            "Write wheelgrid.toml by hand, with an image of your own as build.image.",
        )
    return pythons


def _package_table(survey: Survey) -> list[str]:
    script = [_literal("setup-script", survey.setup_script)] if survey.setup_script else []
    unused = _literal("optional-submodules", survey.unused_submodules) + "  # the build does not seem to use these"
    return ["[package]", _literal("path", survey.package), *script, *([unused] if survey.unused_submodules else [])]


def _axes_table(survey: Survey, cuda: str, arch: str) -> list[str]:
    pythons = _pythons(survey.requires_python, arch)
    python = next(p for p in (f"3.{sys.version_info.minor}", "3.12", *pythons) if p in pythons)
    return [
        "# One cell to start with. Each further value multiplies the cells.",
        "[matrix]",
        _key("cuda", [cuda])
        + ("" if cuda == "cpu" else f"  # the default images have {', '.join(default_cudas(arch))}"),
        _key("python", [python]) + f"  # the package accepts {', '.join(pythons)}",
        _key("arch", [arch]),
    ]


def _framework_table(survey: Survey, choice: _Choice) -> list[str]:
    if not (framework := choice.framework):
        return []
    lines = ["[framework]", _key("package", framework)]
    lines += [_key("version", choice.version)] if choice.version else []
    nightlies = _PADDLE_INDEX.format(channel="nightly") if framework in Paddle.distributions else _TORCH_NIGHTLIES
    if ".dev" in choice.version:
        return [*lines, _key("index", nightlies)]
    if framework == "paddlepaddle-gpu":
        return [*lines, _key("index", _PADDLE_INDEX.format(channel="stable")) + "  # or nightly in place of stable"]
    if framework == "paddlepaddle" and survey.has_kernels:
        cuda = ' set matrix.cuda to "cu130" and build.gpu-archs,' if choice.cuda == "cpu" else ""
        stable = _key("index", _PADDLE_INDEX.format(channel="stable"))
        return [
            *lines,
            f'# To run kernels on a GPU,{cuda} make the package "paddlepaddle-gpu", and add:',
            f"# {stable}",
        ]
    return [*lines, "# For nightlies, add:", f"# {_key('index', nightlies)}"]


def _build_table(survey: Survey, choice: _Choice, gpus: Sequence[Gpu]) -> list[str]:
    lines = ["[build]"]
    if survey.has_kernels and choice.cuda != "cpu":
        present = {gpu.capability for gpu in gpus if re.fullmatch(r"[0-9]+\.[0-9]", gpu.capability)}
        archs, fixed = sorted({"8.0", "9.0", *present}, key=float), survey.fixed_gpu_archs
        # Of those that a script names, it may add some only under a condition.
        archs = [arch for arch in archs if arch in fixed] or list(fixed[:1]) or archs
        lines.append(_key("gpu-archs", archs) + ("  # the build names its own" if fixed else ""))
        # A CUDA build of a framework brings the libraries, and the image's stubs do for linking.
        brought = choice.framework in ("torch", "paddlepaddle-gpu")
        if survey.finds_torch_with_cmake or (survey.links_cuda_libraries and not brought):
            lines.append(_key("cuda-libraries", True))
        if choice.framework == "paddlepaddle":
            lines.append(_CPU_PADDLE_FLAGS)
    least, who = _least_cxx_standard(choice)
    if survey.cxx_standard and survey.cxx_standard < least:
        lines.append(f"min-cxx-standard = {least}  # the build asks for C++{survey.cxx_standard}, which {who} refuses")
    # With no suite, the wheel's requirements are resolved under the build's.
    requires = survey.build_requires + (() if survey.suites else survey.capped_requires)
    lines += [_key("requires", requires)] if requires else []
    lines += [_literal("requires-from", survey.build_requires_from)] if survey.build_requires_from else []
    return [*lines, "host-fallback = true  # a local run with no Docker engine uses the host"]


def _least_cxx_standard(choice: _Choice) -> tuple[int, str]:
    if choice.framework == "torch":
        return 20 if _accepts_torch(choice.version, range(11, 40)) else 17, "PyTorch"
    if choice.framework:
        return 17, "Paddle"
    return 17 if choice.cuda == "cu130" else 0, "CUDA 13"


def _test_tables(survey: Survey, suites: Sequence[GuessedSuite]) -> list[str]:
    if not suites:
        return ["# [test]", '# paths = ["tests"]', "# gpus = 1"]
    needs = {**survey.test_references, "requires": survey.test_requires + survey.capped_requires}
    lines = ["[test]", *(_literal(key, names) for key, names in needs.items() if names)]
    if len(suites) == 1:
        return [*lines, *_suite_keys(suites[0])]
    lines = [*lines, ""] if len(lines) > 1 else []
    for suite in suites:
        lines += [f"[test.suites.{suite.name}]", *_suite_keys(suite), ""]
    if not (optional := [f"test.suites.{suite.name}.optional = true" for suite in suites if suite.gpus]):
        return lines[:-1]
    comment = "# On your own machine, a suite that lacks its GPUs is reported as not run. In CI that is an error."
    return [*lines, comment, "[[override]]", 'when = { event = "local" }', *optional]


def _suite_keys(suite: GuessedSuite) -> Iterator[str]:
    paths = _literal("paths", suite.paths)
    yield paths if len(paths) < 120 else paths.replace('["', '[\n  "', 1).replace('", "', '",\n  "')[:-1] + ",\n]"
    if suite.exclude:
        yield _literal("exclude", suite.exclude)
    if suite.scripts:
        yield 'isolate = "file"\ncommand = "python {file}"  # these have no test functions'
    yield f"gpus = {suite.gpus}"
