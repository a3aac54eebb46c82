"""The command line. Only this package and `wheelgrid.nox` print or exit."""

from wheelgrid.cli.main import main

__all__ = ["main"]
