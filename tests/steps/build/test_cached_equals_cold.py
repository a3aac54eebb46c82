"""Whatever changes, what comes from a cache is what a cold build would have made."""

import itertools
import os
import random

import pytest
from support.wheels import make_framework

from wheelgrid.source.inputs import digest_of_inputs
from wheelgrid.steps.build.provenance import read_compiles

# For a longer search: COLD_BUILD_EDITS=200 COLD_BUILD_SEED=7 pytest -k random_edits
EDITS = int(os.environ.get("COLD_BUILD_EDITS", "7"))
SEED = int(os.environ.get("COLD_BUILD_SEED", "1"))
VALUE = "#ifndef V\n#define V 1\n#endif\nint value = V;\n"


def asking(question, before=""):
    return {"src/a.c": f"{before}\n#if {question}\n#define V 2\n#endif\n{VALUE}"}


def including(name):
    return {"src/a.c": f"#include {name}\n{VALUE}", "one.h": "", "two.h": "#define V 2\n"}


EMBEDS = r"""__asm__(".incbin \"blob\"");"""
PLAIN = {"src/a.c": VALUE}
# The files, the command, and a change: to files, or in capitals to variables.
CHANGES = {
    "has_include beside the source": (asking('__has_include("fast.h")'), "gcc", {"src/fast.h": ""}),
    "has_include in a new folder": (asking("__has_include(<x/fast.h>)"), "gcc -isystem new", {"new/x/fast.h": ""}),
    "has_include, removed": ({**asking("__has_include(<fast.h>)"), "fast.h": ""}, "gcc -I.", {"fast.h": None}),
    "has_include of a macro": (asking("__has_include(H)"), 'gcc -DH="fast.h"', {"src/fast.h": ""}),
    "has_include by another name": (asking('HAVE("b.h")', "#define HAVE(x) __has_include(x)"), "gcc", {"src/b.h": ""}),
    "has_include in a flag": (asking("ASK"), 'gcc -DASK=__has_include("fast.h")', {"src/fast.h": ""}),
    "has_include in Python's folder": (asking("__has_include(<Python.h>)"), "gcc -Ipython", {"python/Python.h": ""}),
    "has_include through CPATH": ({**asking("__has_include(<fast.h>)"), "more/fast.h": ""}, "gcc", {"CPATH": "more"}),
    "a header hides another": ({**including("<v.h>"), "b/v.h": ""}, "gcc -Ia -Ib", {"a/v.h": "#define V 2\n"}),
    "a symlink moves": ({**including("<v.h>"), "v.h": "-> one.h"}, "gcc -I.", {"v.h": "-> two.h"}),
    "a forced header": ({**PLAIN, "v.h": ""}, "gcc -include v.h", {"v.h": "#define V 2\n"}),
    "an option file in another": ({**PLAIN, "a": "@b", "b": "-DV=1"}, "gcc @a", {"b": "-DV=2"}),
    "a specs file": ({**PLAIN, "s": "*cpp:\n+ -DV=1\n"}, "gcc -specs=s", {"s": "*cpp:\n+ -DV=2\n"}),
    "a script's variable": ({**PLAIN, "cc": '#!/bin/sh\nexec gcc $MORE "$@"'}, "./cc", {"MORE": "-DV=2"}),
    "a file that only the assembler reads": ({"src/a.c": EMBEDS, "blob": "1"}, "gcc", {"blob": "2"}),
    "an assembler on the PATH": (PLAIN, "gcc", {"bin/as": '#!/bin/sh\nexec /usr/bin/as --defsym V=2 "$@"'}),
    "the commit's time": ({"src/a.c": "char *a = __TIME__, *b = __DATE__;"}, "gcc", {"SOURCE_DATE_EPOCH": "1000000"}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("files", "compiler", "change"), CHANGES.values(), ids=CHANGES)
def test_no_object_is_stale(wrapper, files, compiler, change):
    wrapper, env = wrapper.write(files), {"SOURCE_DATE_EPOCH": "1"}
    env["PATH"] = f"{wrapper.source}/bin:{os.environ['PATH']}"

    def compiled(run=wrapper):
        run(f"{compiler} -c src/a.c -o a.o", env)
        return (wrapper.source / "a.o").read_bytes()

    before = compiled()
    assert compiled() == before
    assert read_compiles(wrapper.root)[-1].cached or "incbin" in files["src/a.c"]
    env |= {name: value for name, value in change.items() if name.isupper()}
    wrapper.write({name: text for name, text in change.items() if not name.isupper()})
    assert compiled() == compiled(wrapper.cold) != before


@pytest.mark.parametrize(("flags", "moved"), [("", "b.o"), ("-g", "other/a.o")])
def test_a_kernel_that_is_given_another_object_file_is_not_stale(wrapper, cuda_home, flags, moved):
    wrapper = wrapper.write({"k.cu": "__global__ void k() {}", "other/keep": ""})

    def compiled(output, run=wrapper):
        run(f"{cuda_home('cu130')}/bin/nvcc --objdir-as-tempdir {flags} -c k.cu -o {output}")
        return (wrapper.source / output).read_bytes()

    assert compiled("a.o") != compiled(moved) == compiled(moved, wrapper.cold)


@pytest.mark.parametrize(
    ("links", "glob"),
    [
        ({"pkg/v.h": "-> ../shared/v.h"}, "pkg"),
        ({"pkg/include": "-> ../shared"}, "pkg"),
        ({"pkg/include": "-> ../shared"}, "pkg/include/*.h"),
        ({"pkg/v.h": "-> ../hop", "hop": "-> shared/v.h", "pkg/loop": "-> loop"}, "pkg"),
    ],
)
def test_inputs_cover_what_their_symlinks_lead_to(wrapper, links, glob):
    def digest(files):
        return digest_of_inputs(wrapper.write(files).source, [glob], "wheelgrid.toml")

    first = digest({**links, "shared/v.h": "1", "notes": "1"})
    assert digest({"notes": "2"}) == first != digest({"shared/v.h": "2"})


@pytest.mark.parametrize("matrix", ["wheelgrid.toml", "pyproject.toml"])
def test_the_matrix_is_no_input_but_the_rest_of_pyproject_is(wrapper, matrix):
    def digest(version, gpus):
        project = f"project.version = '{version}'\n"
        table = f"{project}[tool.wheelgrid.test]" if matrix == "pyproject.toml" else "[test]"
        files = {"pyproject.toml": project, matrix: f"{table}\ngpus = {gpus}"}
        return digest_of_inputs(wrapper.write(files).source, ["*.toml"], matrix)

    assert digest(1, 0) == digest(1, 1) != digest(2, 1)


def test_random_edits_give_the_wheel_of_a_cold_build(project, index):
    """Each edit sets one term of a sum that the library holds. All kinds have their turn, in a random order."""
    chance, env = random.Random(SEED), {"CPPFLAGS": "-DFLAG=0", "CPATH": "csrc/path0"}
    terms = """\
        #include <linked.h>
        #include <path.h>
        #include <tinyfw.h>
        #if __has_include("fast.h")
        #define FAST 1
        #else
        #define FAST 0
        #endif
        int terms[] = {FAST, FLAG, LINKED, PATH, TINYFW_ANSWER};
        int answer(void) { return 42; }
    """
    project.write({"csrc/core.c": f"        // {project.root}\n{terms}"})
    for number in range(3):
        project.write({f"outside/{number}.h": f"#define LINKED {number}\n"})
        project.write({f"csrc/path{number}/path.h": f"#define PATH {number}\n"})
    link = project.root / "include/linked.h"
    link.parent.mkdir()
    link.symlink_to("../outside/0.h")

    def toggle(name, text):
        (project.root / name).unlink() if (project.root / name).exists() else project.write({name: text})

    def move_link(number):
        others = [f"../outside/{n}.h" for n in range(3) if f"../outside/{n}.h" != str(link.readlink())]
        link.unlink()
        link.symlink_to(others[number % 2])

    edits = {
        "a header appears or goes": lambda n: toggle("csrc/fast.h", ""),
        "a header hides the framework's": lambda n: toggle("include/tinyfw.h", f"#define TINYFW_ANSWER {n}\n"),
        "a symlink moves": move_link,
        "a symlink's target changes": lambda n: link.write_text(f"#define LINKED {n}\n"),
        "a flag": lambda n: env.update(CPPFLAGS=f"-DFLAG={n}"),
        "a variable": lambda n: env.update(CPATH=f"csrc/path{(int(env['CPATH'][-1]) + 1 + n % 2) % 3}"),
        "the framework": lambda n: make_framework(index.folder, header=f"#define TINYFW_ANSWER {n}\n"),
    }

    def build(*arguments):
        return project.configure(build={"env": env}).wheelgrid("build", *arguments).record()["wheel"]["sha256"]

    # The edits stay uncommitted, so that a reused wheel has the same commit time as a cold one.
    project.configure(package={"inputs": ["csrc", "include", "tiny", "setup.py", "*.toml"]}).commit()
    build()
    rounds = itertools.chain.from_iterable(chance.sample(list(edits), len(edits)) for _ in itertools.count())
    for name in itertools.islice(rounds, EDITS):
        edits[name](chance.randrange(3, 9))
        assert build() == build("--no-cache"), name
