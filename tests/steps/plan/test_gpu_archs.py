"""`plan` refuses an architecture that the cell's toolkit cannot compile."""

import re
import subprocess

import pytest
from support.planning import plan_of

from wheelgrid.base.errors import ConfigError
from wheelgrid.model.toolkits import why_not_compilable

MATRIX = "[matrix]\ncuda = {}\npython = ['3.12']\n[build]\ngpu-archs = ['8.0', '{}']\n"
ARCHS = [
    "3.0",
    "3.5",
    "5.0",
    "5.2",
    "6.0",
    "6.1",
    "7.0",
    "7.2",
    "7.5",
    "8.0",
    "8.6",
    "8.7",
    "8.8",
    "8.9",
    "9.0",
    "10.0",
    "10.1",
    "10.3",
    "11.0",
    "12.0",
    "12.1",
]


@pytest.mark.parametrize(
    ("arch", "bad", "sound"), [("3.5", "cu129", "cu118"), ("7.0+PTX", "cu130", "cu129"), ("10.0f", "cu128", "cu129")]
)
def test_the_cuda_version_and_the_architecture_are_named(tmp_path, arch, bad, sound):
    with pytest.raises(ConfigError, match=re.escape(f"{bad} cannot compile for {arch}")):
        plan_of(tmp_path, MATRIX.format([sound, bad], arch))
    assert len(plan_of(tmp_path, MATRIX.format([sound, "cpu"], arch)).cells) == 2


@pytest.mark.parametrize("cuda", ["cu129", "cu130", "cu132"])
def test_the_table_agrees_with_nvcc(cuda_home, cuda):
    listed = subprocess.check_output([cuda_home(cuda) / "bin/nvcc", "--list-gpu-code"], text=True).split()
    compiled = [arch for arch in ARCHS if f"sm_{arch.replace('.', '')}" in listed]
    assert [arch for arch in ARCHS if not why_not_compilable(arch, cuda)] == compiled
