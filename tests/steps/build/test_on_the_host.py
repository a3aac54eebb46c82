"""On the host each build has another work folder, which must reach neither a key nor an object."""

import os
import subprocess

import pytest
from support.wrapper import Wrapper

KERNEL = """\
#include <assert.h>
namespace { __global__ void unnamed(int* x) { assert(x); *x = 1; } }
void launch(int* x) { assert(x); unnamed<<<1, 1>>>(x); }
"""


@pytest.fixture
def cell(tmp_path):
    (tmp_path / "objects").mkdir()
    return lambda name, files: Wrapper(tmp_path / name, tmp_path / "objects").write(files)


@pytest.mark.parametrize(("flags", "folder"), [("-lineinfo -rdc=true", ""), ("-lineinfo -g", "{}/"), ("-G -dc", "{}/")])
def test_a_kernel_has_the_same_bytes_cached_or_not_and_is_not_preprocessed_again(cell, cuda_home, flags, folder):
    def compiled(name, how):
        place = cell(name, {"src/k.cu": KERNEL, "out/keep": ""})
        os.utime(place.source / "src/k.cu", (sum(name.encode()),) * 2)
        at = folder.format(place.source)
        command = f"{cuda_home('cu130')}/bin/nvcc {flags} -c {at}src/k.cu -o {at}out/k.o"
        entry = how(place, command, on_host=True, seed=True)
        return entry, (place.source / "out/k.o").read_bytes()

    _, first = compiled("one", Wrapper.__call__)
    entry, cached = compiled("two", Wrapper.__call__)
    assert (entry.cached, entry.peak_memory) == (True, 0)
    assert first == cached == compiled("six", Wrapper.cold)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "expression", "cached"),
    [
        ("-DSKIP={length}", "__FILE__ + SKIP", [False, True, False]),
        ("-DSKIP={length}", "__builtin_FILE() + SKIP", [False, True, False]),
        ("-fmacro-prefix-map={source}/=", "__FILE__", [False, True, True]),
        ('-DTOP="{source}/"', "__builtin_strstr(__FILE__, TOP) + sizeof(TOP) - 1", [False, False, False]),
    ],
)
def test_code_that_shortens_its_own_path_gets_what_it_gets_plainly(cell, flag, expression, cached):
    seen = []
    for name in ("one", "two", "longer"):
        place = cell(name, {"src/a.c": f"int main(void) {{ __builtin_puts({expression}); }}"})
        given = flag.format(source=place.source, length=len(f"{place.source}/"))
        seen.append(place(f"gcc -g {given} -c {place.source}/src/a.c -o a.o", on_host=True).cached)
        place.plain("gcc a.o -o a")
        assert subprocess.check_output([place.source / "a"]) == b"src/a.c\n"
    assert seen == cached
