"""The variables and options that a build's kernels are behind, where they are off unless asked for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from wheelgrid.setup.init.recipe import Recipe, is_for_rocm
from wheelgrid.setup.init.variables import Variable, variables_read_by

Place = Literal["env", "cmake", "meson"]

_VERB = "(USE|WITH|ENABLE|BUILD|FORCE|COMPILE)"
_CODE = "(EXT|EXTENSIONS?|OPS|KERNELS?)"
_TURNS_ON = re.compile(rf"(\w+_)?((CUDA|GPU)(_({_CODE}|SUPPORT|BACKEND|BUILD|ENABLED?))?|{_VERB}_{_CODE})")
_MEANS_OTHERWISE = re.compile(r"(^|_)(NO|NOT|DISABLE|SKIP|WITHOUT|TESTS?|DEBUG|MULTI|STATIC|CLANG|DETECT|NATIVE|CPU)_")
_YES_FOR_NO = {"": "1", "0": "1", "false": "true", "no": "yes", "off": "on", "n": "y"}
_CMAKE_OPTION = re.compile(r"""(?i)\boption\s*\(\s*(\w+)\s+"[^"]*"\s*(?:OFF|FALSE|NO|0)?\s*\)""")
_CMAKE_CACHED = re.compile(r"(?i)\bset\s*\(\s*(\w+)\s+(?:OFF|FALSE|NO|0)\s+CACHE\s+BOOL")
_MESON_OPTION = re.compile(r"option\s*\(\s*'([\w-]+)'[^)]*value\s*:\s*(false|'disabled')")


@dataclass(frozen=True)
class Switch:
    place: Place
    name: str
    value: str


def kernel_switches(recipe: Recipe) -> Iterator[Switch]:
    """Yields what must be set for the build to compile its kernels."""
    for name, variable in variables_read_by(recipe.script).items():
        if _turns_kernels_on(name) and (variable.default or "").lower() in _YES_FOR_NO:
            yield Switch("env", name, _yes(variable))
    for name in dict.fromkeys(_CMAKE_OPTION.findall(recipe.cmake) + _CMAKE_CACHED.findall(recipe.cmake)):
        if _turns_kernels_on(name):
            yield Switch("cmake", name, "ON")
    for name, off in _MESON_OPTION.findall(recipe.meson_options):
        if _turns_kernels_on(name):
            yield Switch("meson", name, "true" if off == "false" else "enabled")


def _turns_kernels_on(name: str) -> bool:
    name = name.upper().replace("-", "_")
    return bool(_TURNS_ON.fullmatch(name)) and not _MEANS_OTHERWISE.search(name) and not is_for_rocm(name)


def _yes(variable: Variable) -> str:
    """Returns the script's own word for yes."""
    for word in variable.compared_with:
        if word.lower() in _YES_FOR_NO.values():
            return word
    default = variable.default or ""
    yes = _YES_FOR_NO[default.lower()]
    if default.istitle():
        return yes.title()
    return yes.upper() if default.isupper() else yes
