"""Reading the files in images/ into the recipe of one default image."""

from functools import cache
from pathlib import Path

from wheelgrid.base.errors import ConfigError
from wheelgrid.base.files import sha256_of_value
from wheelgrid.model.records import Recipe, ToolPin

DEFAULT_BASE = "debian:bookworm-slim"
DEBIAN_SUITE = "bookworm"
DEFAULT_GLIBC = "2.36"
DEFAULT_PREFIX = "default:"
_EXTENSION = """\
ARG BASE
FROM ${BASE}
ARG BASE
LABEL wheelgrid.extends=${BASE}
USER root
COPY debian.txt /usr/share/wheelgrid/added.txt
RUN if command -v apt-get; then \\
      apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \\
        $(cat /usr/share/wheelgrid/added.txt) && rm -rf /var/lib/apt/lists/*; \\
    else $(command -v dnf || command -v yum) install -y $(tr = - </usr/share/wheelgrid/added.txt); fi
"""


def images_folder() -> Path:
    """A built wheel carries a copy of the repository's images/."""
    here = Path(__file__).parent
    return here / "default" if (here / "default").is_dir() else here.parents[3] / "images"


@cache
def read_pins(arch: str, name: str) -> tuple[ToolPin, ...]:
    """The pinned packages of a toolchain; empty where it is not pinned for this CPU."""
    return read_pin_file(images_folder() / "pins" / arch / f"{name}.txt")


def read_pin_file(path: Path) -> tuple[ToolPin, ...]:
    fields = ("source", "name", "filename", "sha256")
    return tuple(ToolPin.model_validate(dict(zip(fields, line.split(), strict=True))) for line in _lines(path))


def _lines(path: Path) -> list[str]:
    return [line for line in path.read_text().splitlines() if not line.startswith("#")] if path.is_file() else []


def _pinned(arch: str, glob: str) -> list[str]:
    return sorted(path.stem for path in (images_folder() / "pins" / arch).glob(f"{glob}.txt"))


def default_recipe(arch: str, cuda: str, system_packages: tuple[str, ...] = (), cuda_libraries: bool = False) -> Recipe:
    """The recipe of the default image for a CPU and a CUDA version."""
    toolchains = {tag: read_pins(arch, tag) for tag in _pinned(arch, "cp3*")}
    if cuda != "cpu":
        if not read_pins(arch, cuda):
            raise ConfigError(
                f"There is no default image for {cuda} on {arch}, only for {', '.join(_pinned(arch, 'cu???'))}.",
                "Name an image of your own as build.image.",
            )
        toolchains["cuda"] = read_pins(arch, cuda) + (read_pins(arch, f"{cuda}-libraries") if cuda_libraries else ())
    return Recipe(
        arch=arch,
        base=DEFAULT_BASE,
        dockerfile=(images_folder() / "Dockerfile").read_text(),
        debian_packages=(*_lines(images_folder() / "pins" / arch / "debian.txt"), *system_packages),
        toolchains=toolchains,
    )


def extension_recipe(arch: str, image: str, packages: tuple[str, ...]) -> Recipe:
    """The recipe of a named image with system packages added."""
    return Recipe(arch=arch, base=image, dockerfile=_EXTENSION, debian_packages=packages, toolchains={})


def own_base_tag(arch: str) -> str:
    """The base that mmdebstrap makes where no registry answers."""
    return f"wheelgrid-base:{DEBIAN_SUITE}-{arch}"


def reference_to(recipe: Recipe) -> str:
    """What a lock calls the recipe's image."""
    return DEFAULT_PREFIX + sha256_of_value(recipe.model_dump())
