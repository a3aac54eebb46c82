import subprocess

import pytest

from wheelgrid.environment.images.recipe import (
    default_recipe,
    more_toolchains,
    read_pins,
    reference_to,
    without_further_python,
)
from wheelgrid.environment.images.toolchains import cached_toolchain
from wheelgrid.model.config.settings import CellSettings


def recipe(python, **build):
    settings = CellSettings.model_validate({"cuda": "cu130", "python": python, "arch": "x86_64", "build": build})
    return default_recipe("x86_64", "cu130", more=more_toolchains(settings))


def test_further_toolchains_are_layers_on_top_of_an_image_that_stays_that_of_the_first_release():
    plain, repairing, newest = recipe("3.10"), recipe("3.13", repair=True), recipe("3.14t", repair=True)
    assert reference_to(plain) == "default:c7294fa67b0fbb7d0fa91f1c52287b2bebe6fabaafbd6adb9a620c9ce0ce68aa"
    assert plain == recipe("3.13") == recipe("3.13", repair=True, manylinux="2_36")
    assert newest.toolchains.keys() - plain.toolchains.keys() == {"manylinux", "cp314t"}
    assert newest.dockerfile.startswith(repairing.dockerfile)
    assert repairing.dockerfile.startswith(plain.dockerfile)
    assert reference_to(without_further_python(newest)) == reference_to(repairing) != reference_to(plain)


@pytest.mark.slow
def test_the_manylinux_compiler_looks_for_its_linker_on_path_where_the_wrapper_is(machine):
    compilers = cached_toolchain(machine, "manylinux", read_pins("x86_64", "manylinux"), "x86_64") / "compilers"
    assert subprocess.check_output([compilers / "g++", "-print-prog-name=ld"]) == b"ld\n"
    assert (compilers / "ld").exists()
