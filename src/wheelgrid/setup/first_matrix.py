"""From a project's facts to its first matrix file: one cell, that passes on an ordinary machine."""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from wheelgrid.base.errors import ConfigError
from wheelgrid.machine.gpus import Gpu
from wheelgrid.model.frameworks import Paddle
from wheelgrid.setup.drivers import is_too_old
from wheelgrid.setup.survey import Survey

_PYTHONS = ("3.10", "3.11", "3.12", "3.13")
_PADDLE_INDEX = "https://www.paddlepaddle.org.cn/packages/{channel}/{{cuda}}/"
_TORCH_NIGHTLIES = "https://download.pytorch.org/whl/nightly/{cuda}/"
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


def first_matrix(survey: Survey, gpus: Sequence[Gpu], arch: str) -> FirstMatrix:
    cuda, framework = _cuda(survey, gpus), _framework(survey)
    # CPU Paddle compiles kernels, but has no tensors on a GPU to run them on.
    gpu_tests_run = framework != "paddlepaddle"
    tables = (
        _package_table(survey),
        _axes_table(survey, cuda, arch),
        _framework_table(survey, framework),
        _build_table(survey, gpus),
        _test_tables(survey, gpu_tests_run),
        [_PUBLISH_EXAMPLE],
    )
    notes = []
    if not survey.cpu_tests and not survey.gpu_tests:
        notes.append("There are no tests, so a wheel can be built and audited but not proven. Add test.paths.")
    elif not survey.cpu_tests and not gpus:
        notes.append("Every test seems to need a GPU, and this host has none. Run `wheelgrid test` on one that has.")
    if survey.gpu_tests and not gpu_tests_run:
        notes.append("The GPU tests are switched off until [framework] names paddlepaddle-gpu.")
    if survey.unknown_imports:
        notes.append(f"The tests import {', '.join(survey.unknown_imports)}; add what is not yours to test.requires.")
    text = "\n\n".join("\n".join(lines) for lines in tables if lines) + "\n"
    return FirstMatrix(text, tuple(notes), bool(survey.cpu_tests or (survey.gpu_tests and gpus)))


def _key(name: str, value: object) -> str:
    return f"{name} = {json.dumps(value, ensure_ascii=False)}"


def _literal(name: str, value: str | Sequence[str]) -> str:
    """For the project's own names, in which braces are no template."""
    return re.sub(r"\{[a-z]\w*\}", r"{\g<0>}", _key(name, value))


def _framework(survey: Survey) -> str | None:
    only_gpu_tests = survey.has_kernels and survey.gpu_tests and not survey.cpu_tests
    if survey.framework == "paddlepaddle" and only_gpu_tests:
        return "paddlepaddle-gpu"
    return survey.framework


def _cuda(survey: Survey, gpus: Sequence[Gpu]) -> str:
    if not survey.has_kernels and survey.framework != "paddlepaddle-gpu":
        return "cpu"
    if survey.framework == "torch":
        # PyTorch refuses an nvcc of another major version, and its default wheels are for CUDA 13 from 2.11 on.
        accepted = SpecifierSet(survey.framework_version)
        later = (f"2.{minor}.{patch}" for minor in range(11, 40) for patch in range(4))
        return "cu130" if any(accepted.filter(later)) else "cu129"
    return (
        "cu129" if any(is_too_old(gpu, "cu130") or gpu.capability in ("6.0", "6.1", "7.0") for gpu in gpus) else "cu130"
    )


def _pythons(requires_python: str) -> list[str]:
    try:
        accepted = SpecifierSet(requires_python)
    except InvalidSpecifier:
        raise ConfigError(
            f"The package's requires-python, '{requires_python}', is no specifier.", "Correct it."
        ) from None
    pythons = [python for python in _PYTHONS if any(accepted.filter((f"{python}.0", f"{python}.99")))]
    if not pythons:
        raise ConfigError(
            f"The package asks for Python {requires_python}, and the default images have {', '.join(_PYTHONS)}.",
            "Write wheelgrid.toml by hand, with an image of your own as build.image.",
        )
    return pythons


def _package_table(survey: Survey) -> list[str]:
    script = [_literal("setup-script", survey.setup_script)] if survey.setup_script else []
    return ["[package]", _literal("path", survey.package), *script]


def _axes_table(survey: Survey, cuda: str, arch: str) -> list[str]:
    pythons = _pythons(survey.requires_python)
    python = next(p for p in (f"3.{sys.version_info.minor}", "3.12", *pythons) if p in pythons)
    return [
        "# One cell to start with. Each further value multiplies the cells.",
        "[matrix]",
        _key("cuda", [cuda]) + ("" if cuda == "cpu" else "  # the default images have cu129, cu130 and cu132"),
        _key("python", [python]) + f"  # the package accepts {', '.join(pythons)}",
        _key("arch", [arch]),
    ]


def _framework_table(survey: Survey, framework: str | None) -> list[str]:
    if not framework:
        return []
    lines = ["[framework]", _key("package", framework)]
    lines += [_key("version", survey.framework_version)] if survey.framework_version else []
    nightlies = _PADDLE_INDEX.format(channel="nightly") if framework in Paddle.distributions else _TORCH_NIGHTLIES
    if ".dev" in survey.framework_version:
        return [*lines, _key("index", nightlies)]
    if framework == "paddlepaddle-gpu":
        return [*lines, _key("index", _PADDLE_INDEX.format(channel="stable")) + "  # or nightly in place of stable"]
    gpu_build = framework == "paddlepaddle" and survey.has_kernels
    advice = 'For GPU nightlies, make the package "paddlepaddle-gpu" and add:' if gpu_build else "For nightlies, add:"
    return [*lines, f"# {advice}", f"# {_key('index', nightlies)}"]


def _build_table(survey: Survey, gpus: Sequence[Gpu]) -> list[str]:
    lines = ["[build]"]
    if survey.has_kernels:
        present = {gpu.capability for gpu in gpus if re.fullmatch(r"[0-9]+\.[0-9]", gpu.capability)}
        lines.append(_key("gpu-archs", sorted({"8.0", "9.0", *present}, key=float)))
    if survey.has_kernels and survey.links_cuda_libraries:
        lines.append(_key("cuda-libraries", True))
    # Without ninja, PyTorch compiles one file at a time.
    if requires := sorted({*survey.build_requires, *(["ninja"] if survey.framework == "torch" else [])}):
        lines.append(_key("requires", requires))
    return [*lines, "host-fallback = true  # a local run with no Docker engine uses the host"]


def _test_tables(survey: Survey, gpu_tests_run: bool) -> list[str]:
    if not survey.cpu_tests and not survey.gpu_tests:
        return ["# [test]", '# paths = ["tests"]', "# gpus = 1"]
    lines = ["[test]", *([_key("requires", survey.test_requires)] if survey.test_requires else [])]
    if not survey.cpu_tests or not survey.gpu_tests:
        gpus = 1 if survey.gpu_tests and gpu_tests_run else 0
        paths = _literal("paths", survey.cpu_tests or survey.gpu_tests)
        return [*lines, paths, f"gpus = {gpus}  # the GPUs that these tests need"]
    lines = [*lines, ""] if survey.test_requires else []
    lines += ["[test.suites.cpu]", _literal("paths", survey.cpu_tests), "gpus = 0", ""]
    lines += ["[test.suites.gpu]", _literal("paths", survey.gpu_tests), "gpus = 1"]
    if not gpu_tests_run:
        lines.append("enabled = false  # take this out once [framework] names paddlepaddle-gpu")
    return [
        *lines,
        "",
        "# On your own machine, a missing GPU leaves that suite out. In CI it is an error.",
        "[[override]]",
        'when = { event = "local" }',
        "test.suites.gpu.optional = true",
    ]
