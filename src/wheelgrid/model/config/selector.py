"""Values of the matrix's axes, and tables that select cells by them."""

from typing import Annotated

from pydantic import BeforeValidator

from wheelgrid.model import axes
from wheelgrid.model.config.table import Listed, Table

Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Cuda = Annotated[str, BeforeValidator(axes.read_cuda)]
Python = Annotated[str, BeforeValidator(axes.read_python)]
Arch = Annotated[str, BeforeValidator(axes.read_arch)]
Flavor = Annotated[str, BeforeValidator(axes.read_flavor)]
FrameworkVersion = Annotated[str, BeforeValidator(axes.read_framework)]

AXES = ("cuda", "python", "arch", "flavor", "framework")
OPTIONAL_AXES = ("flavor", "framework")


class Selector(Table):
    """Values by axis. An axis that is left out matches anything."""

    cuda: Annotated[tuple[Cuda, ...], Listed] = ()
    python: Annotated[tuple[Python, ...], Listed] = ()
    arch: Annotated[tuple[Arch, ...], Listed] = ()
    flavor: Annotated[tuple[Flavor, ...], Listed] = ()
    framework: Annotated[tuple[FrameworkVersion, ...], Listed] = ()

    def matches(self, values: dict[str, str]) -> bool:
        """Whether a cell with these axis values is selected."""
        return all(not wanted or values.get(name) in wanted for name, wanted in self)
