"""The framework against its cell. This needs no wheel, so it can be said before compiling."""

from collections.abc import Iterator

from wheelgrid.model.axes import cuda_major
from wheelgrid.model.findings import Finding, finding
from wheelgrid.model.frameworks import framework_named
from wheelgrid.model.records import FrameworkIdentity


def check_framework(framework: FrameworkIdentity | None, cuda: str) -> Iterator[Finding]:
    """Yields a warning for a CPU build in a CUDA cell, or a build for another CUDA major."""
    if not framework or cuda == "cpu":
        return
    name, major = f"{framework.name} {framework.version}", cuda_major(cuda)
    if framework.cuda and framework.cuda.partition(".")[0] != major:
        message = f"{name} was built for CUDA {framework.cuda}, but the cell is for CUDA {major}."
        yield finding("framework-cuda", f"{message} Put {{cuda}} in framework.index, to give each cell its own build.")
    # A framework that wheelgrid cannot ask for a GPU does not say what it was built for either.
    elif not framework.cuda and framework_named(framework.name).gpu_count:
        message = f"{name} is a CPU build in a CUDA cell: it has no GPU tensors and lacks the CUDA symbols."
        yield finding("framework-cuda", f"{message} Name the GPU build in framework.package and framework.index.")
