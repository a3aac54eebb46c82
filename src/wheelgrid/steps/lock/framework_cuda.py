"""Telling from a framework's metadata, before it is downloaded, that it is built for another CUDA than its cell."""

import re

from wheelgrid.model.axes import cuda_major
from wheelgrid.model.records import Cell
from wheelgrid.model.waivers import waived_globs
from wheelgrid.model.wheelfile import Metadata

_LABEL = re.compile(r"\+cu(?:da)?([0-9]{2})")
_RUNTIME = re.compile(r"(?i)nvidia[-_]cuda[-_]runtime[-_]cu([0-9]{2})\b")
_PINNED_RUNTIME = re.compile(r"(?i)(?:nvidia[-_]cuda[-_]runtime|cuda[-_]toolkit)(?:\[.*\])?[ (]*[=~]= *([0-9]{2})\.")


def cuda_misfit(framework: Metadata, cell: Cell) -> str | None:
    """Returns a note if the framework's label or the CUDA runtime that it requires is of another major version."""
    if cell.cuda == "cpu" or waived_globs(cell.settings.audit.waive, "framework-cuda"):
        return None
    majors = _cuda_majors(framework)
    if not majors or cuda_major(cell.cuda) in majors:
        return None
    return (
        f"{framework.name} {framework.version} is built for CUDA {max(majors)}, but is locked for {cell.cuda} cells. "
        "Put {cuda} in framework.index, or change framework.version or matrix.cuda."
    )


def _cuda_majors(framework: Metadata) -> set[str]:
    if label := _LABEL.search(framework.version):
        return {label[1]}
    # An extra may offer a runtime of any version.
    always = [text for text in framework.requires if "extra" not in text.partition(";")[2]]
    matches = (_RUNTIME.match(text) or _PINNED_RUNTIME.match(text) for text in always)
    return {match[1] for match in matches if match}
