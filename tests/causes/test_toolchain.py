from pathlib import Path

import pytest

from wheelgrid.causes import Cause, explain, explain_text

BROKEN = "int first() {\n  return missing;\n}\nint second() { return also_missing; }\n"
FIRST_ERROR = Cause("src/a.cc:2:10: error: 'missing' was not declared in this scope")
PADDLE_LOG = Path(__file__).with_name("paddle_compile_error.txt")


@pytest.fixture
def nvcc(cuda_home):
    return cuda_home("cu130") / "bin" / "nvcc"


@pytest.mark.parametrize("flags", ["", "-fdiagnostics-color=always -fdiagnostics-urls=always"])
def test_first_gcc_error(cause_of, flags):
    assert cause_of(f"g++ {flags} -c $PWD/src/a.cc", {"src/a.cc": BROKEN}) == FIRST_ERROR


def test_warnings_flags_names_and_probes_are_not_errors(cause_of):
    files = {
        "error.cc": "#warning a.cc:1:1: error: No space left on device\nvoid f() { int bad_alloc_error; }\n",
        "conftest.c": "#include <absent.h>\n",
        "src/a.cc": BROKEN,
    }
    command = "set -x; gcc -c conftest.c; absent-tool; g++ -Wall -Werror=format -c error.cc; g++ -c src/a.cc"
    assert cause_of(command, files) == FIRST_ERROR


def test_warning_made_an_error(cause_of):
    cause = cause_of("g++ -Wall -Werror -c a.cc", {"a.cc": "void f() { int unused; }"})
    assert cause.text.startswith("a.cc:1:16: error: unused variable 'unused'")


def test_error_in_a_foreign_header_names_the_users_line(cause_of):
    source = "#include <utility>\nvoid f(const int& a) {\n  std::exchange(a, 1);\n}\n"
    error, origin = cause_of("g++ -c a.cc", {"a.cc": source}).text.splitlines()
    assert "read-only" in error
    assert origin.startswith("reached from a.cc:3:")


def test_missing_header(cause_of):
    error, advice = cause_of("g++ -c a.cc", {"a.cc": "#include <absent/api.h>\n"}).text.splitlines()
    assert error == "a.cc:1:10: fatal error: absent/api.h: No such file or directory"
    assert "absent/api.h" in advice


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("g++ -g a.cc", "undefined reference to `f()'"),
        ("g++ a.cc a.cc", "multiple definition of `main'"),
        ("g++ a.cc -labsent", "ld: cannot find -labsent"),
        ("g++ --absent a.cc", "unrecognized command-line option '--absent'"),
    ],
)
def test_link_errors_read_the_same_on_every_run(cause_of, command, expected):
    first, second = (cause_of(command, {"a.cc": "int f();\nint main() { return f(); }\n"}) for _ in range(2))
    assert expected in first.text
    assert first == second


@pytest.mark.parametrize(
    ("flags", "body", "expected"),
    [
        ("", "int unused;\n*p = missing;", 'k.cu:3: error: identifier "missing" is undefined'),
        ("", 'asm("absent;");', "ptxas k.ptx, line "),
        (
            "",
            "__shared__ int s[99999]; s[*p] = 1; *p = s[3];",
            "ptxas error : Entry function '_Z1kPi' uses too",
        ),
        ("-arch=sm_35", "", "nvcc fatal : Unsupported gpu architecture 'sm_35'"),
        (
            "-ccbin absent",
            "",
            "nvcc fatal : Failed to preprocess host compiler properties.\nabsent: No such file",
        ),
    ],
)
def test_nvcc(cause_of, nvcc, flags, body, expected):
    cause = cause_of(f"{nvcc} {flags} -cubin $PWD/k.cu", {"k.cu": f"__global__ void k(int* p) {{\n{body}\n}}\n"})
    assert cause.text.startswith(expected)
    assert not cause.infrastructure


def test_paddle_says_compiled_and_dies_at_the_link():
    assert "swiglu.cu.o is compiled" in PADDLE_LOG.read_text()
    expected = Cause('ops/csrc/swiglu.cu:9: error: identifier "valeu" is undefined')
    assert explain(PADDLE_LOG, 1, ["/source/"]) == expected


def test_paddle_swallows_a_killed_compiler():
    lines = PADDLE_LOG.read_text().splitlines(keepends=True)
    report = "".join(lines[next(i for i, line in enumerate(lines) if "compile failed" in line) :])
    killed = report.replace("returned non-zero exit status 2", "died with <Signals.SIGKILL: 9>")
    assert explain_text(killed, 1).out_of_memory
    assert explain_text(report, 1, ["/source"]).text.startswith("ops/csrc/swiglu.cu compile failed")


def test_cmake_error_after_harmless_lookups(cause_of):
    lists = (
        "cmake_minimum_required(VERSION 3.20)\nproject(p NONE)\nfind_package(Optional)\n"
        'message(STATUS "Performing Test HAS_WERROR - Failed")\nmessage(FATAL_ERROR "CUDA 12 is needed")\n'
    )
    cause = cause_of("cmake -G Ninja -B build .", {"CMakeLists.txt": lists})
    assert cause == Cause("CMake Error at CMakeLists.txt:5 (message):\nCUDA 12 is needed")


@pytest.mark.parametrize(
    ("command", "source", "expected"),
    [
        ("g++ -Werror -c $in", "src/a.cc", FIRST_ERROR.text),
        ("g++ -c $in", "absent.cc", "ninja: error: 'absent.cc', needed by 'a.o', missing"),
        ("absent-compiler $in", "src/a.cc", "command not found: absent-compiler\nAdd what"),
        ("echo bad input; false", "src/a.cc", "bad input\nFAILED: "),
    ],
)
def test_ninja_run_from_python(cause_of, command, source, expected):
    files = {
        "build.ninja": f"rule compile\n  command = {command}\nbuild a.o: compile {source}\n",
        "setup.py": "import subprocess\nsubprocess.run(['ninja'], check=True)\n",
        "src/a.cc": BROKEN,
    }
    assert cause_of("python setup.py", files).text.startswith(expected)
