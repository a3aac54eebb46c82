"""Installed in a test environment, so that the package comes from the wheel and never from the checkout."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

SITE = os.path.dirname(__file__)  # noqa: PTH120 (this runs at every start of Python, so it imports little)
MODULES = [name for name in os.environ.get("WHEELGRID_MODULES", "").split(",") if name]


class WheelFirst:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [SITE]) if name in MODULES and "." not in name else None


def strays() -> dict[str, str]:
    """The wheel's modules that were loaded from elsewhere all the same, with their files."""
    return {
        name: file
        for name, module in list(sys.modules.items())
        if any(name == top or name.startswith(f"{top}.") for top in MODULES)
        and isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and os.path.realpath(file).startswith(os.path.realpath(os.environ["WHEELGRID_SOURCE"]) + "/")
    }


def install() -> None:
    sys.meta_path.insert(0, WheelFirst)
