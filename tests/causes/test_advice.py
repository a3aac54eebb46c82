"""Well-known errors. The quoted logs are what the real tools printed, shortened; the driver's words are not."""

import pytest
from steps.audit.helpers import pack

from wheelgrid.causes import explain, explain_text

NUMPY = """\
A module that was compiled using NumPy 1.x cannot be run in
NumPy 2.2.6 as it may crash. To support both 1.x and 2.x
versions of NumPy, modules must be compiled with NumPy 2.0.
"""
NUMPY_BANNER = f"""\
Traceback (most recent call last):
  File "numpy/core/_multiarray_umath.py", line 44, in __getattr__
    raise ImportError(msg)
ImportError:
{NUMPY}
"""
UNRESOLVED = "unable to access 'https://git.invalid/tiles.git/': Could not resolve host: git.invalid"
CMAKE_DOWNLOAD = """\
CMake Error at tiles-subbuild/download-tiles-populate.cmake:163 (message):
  Each download failed!

    error: downloading 'https://files.invalid/t.tgz' failed
          status_code: 6
          status_string: "Could not resolve hostname"
"""


def traceback(message, source="import m"):
    return f'Traceback (most recent call last):\n  File "use.py", line 1, in <module>\n    {source}\n{message}\n'


def test_numpys_abi():
    failed = traceback("ImportError: numpy.core.multiarray failed to import")
    pytests = f"=== ERRORS ===\n___ ERROR collecting t.py ___\nE   {failed.splitlines()[-1]}\n--- Captured stderr ---\n"
    for log in (NUMPY_BANNER + failed, pytests + NUMPY):
        text = explain_text(log, 1, versions={"numpy": "1.26.4"}).text
        assert (
            "ABI differs: a module was built with NumPy 1.x (the build had 1.26.4) and imported with NumPy 2.2.6"
            in text
        )
    assert explain_text(NUMPY_BANNER + traceback("KeyError: 1"), 1).text == "use.py:1: KeyError: 1"


@pytest.mark.parametrize(
    ("log", "target"),
    [
        (CMAKE_DOWNLOAD, "https://files.invalid/t.tgz"),
        (
            "Cloning into 'tiles'...\n"
            "ssh: Could not resolve hostname git.invalid: Temporary failure in name resolution\n"
            "fatal: Could not read from remote repository.\n",
            "git.invalid",
        ),
        (
            "Cloning into 'tiles'...\nfatal: unable to access 'https://127.0.0.1:9/tiles.git/': "
            "Failed to connect to 127.0.0.1 port 9 after 0 ms: Couldn't connect to server\n",
            "https://127.0.0.1:9/tiles.git",
        ),
        (
            traceback(
                "urllib.error.URLError: <urlopen error [Errno -3] Temporary failure in name resolution>",
                'urlretrieve("https://files.invalid/t.tgz")',
            ),
            "https://files.invalid/t.tgz",
        ),
        (traceback(f"RuntimeError: Cloning into 'tiles'...\nfatal: {UNRESOLVED}"), "https://git.invalid/tiles.git"),
        (
            "CMake Error at CMakeLists.txt:3 (message):\n  Cloning into 'tiles'...\n\n  fatal: "
            + UNRESOLVED.replace(" resolve", "\n  resolve"),
            "https://git.invalid/tiles.git",
        ),
    ],
    ids=["cmake", "ssh", "git", "urllib", "quoted", "wrapped"],
)
def test_a_fetch_with_no_network_names_what_was_fetched(log, target):
    error, advice = explain_text(log, 1).text.splitlines()
    assert error.startswith("no network")
    assert target in error
    assert 'network = "host"' in advice


@pytest.mark.parametrize(
    ("source", "flags", "advice"),
    [
        ("static char a[1u << 31], b[1u << 31]; int f(int i) { return a[i]++ + b[i]++; }", "-shared -fPIC", "2 GB"),
        ("template <class T> concept A = true;", "-std=c++17", "min-cxx-standard = 20"),
        ("#error C++17 or later compatible compiler is required to use PyTorch.", "", "min-cxx-standard = 17"),
        ("#include <cusparse_absent.h>", "", "`build.cuda-libraries = true`"),
        ("#include <pybind11/absent.h>", "", "pybind11 to `build.requires`"),
        ("#include <absent.h>", "", "`build.system-packages`"),
        ("", "-lcublas_absent", "`build.cuda-libraries = true`"),
        ("", "-labsent", "libabsent to `build.system-packages`"),
    ],
)
def test_a_failed_compile_names_the_remedy(cause_of, source, flags, advice):
    assert advice in cause_of(f"g++ a.cc {flags}", {"a.cc": source}).text.splitlines()[1]


def test_a_missing_module_names_its_distribution_and_the_stages_key():
    log = traceback("ModuleNotFoundError: No module named 'yaml'")
    for stage in ("build", "test"):
        assert explain_text(log, 1, stage=stage).text.endswith(f"\nAdd pyyaml to `{stage}.requires`.")
    assert "requires" not in explain_text(log.replace("yaml", "pkg.layouts"), 1).text


@pytest.mark.parametrize(
    "message",
    [
        "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory",
        "OSError: (External) CUDA error(803), system has unsupported display driver / cuda driver combination.",
        "RuntimeError: Failed to initialize NVML: Driver/library version mismatch",
        "RuntimeError: CUDA driver version is insufficient for CUDA runtime version",
    ],
)
def test_the_driver_is_the_hosts_fault(message):
    cause = explain_text(traceback(message), 1)
    assert (cause.infrastructure, message in cause.text) == (True, True)
    assert not explain_text(f"{message}\n{traceback('KeyError: 1')}", 1).infrastructure
    assert not explain_text(traceback(f"AssertionError: {message}"), 1).infrastructure


@pytest.mark.parametrize(("wanted", "explained"), [("2.0", True), ("2.1", False)])
def test_a_development_release_that_does_not_fit(cause_of, tmp_path, wanted, explained):
    nightly = "2.0.0.dev20261201"
    wheel = pack(tmp_path, {}, name="frame", version=nightly, tag="py3-none-any")
    for given, versions in ((f"frame=={nightly}", {}), (f"frame @ {wheel.as_uri()}", {"frame": nightly})):
        cause_of("uv pip compile --no-config --offline --no-index -f . r.in", {"r.in": f"frame>={wanted}\n{given}"})
        text = explain(tmp_path / "command.log", 1, versions=versions).text
        assert (f"frame>={wanted} is required, but frame is {nightly}: a development release" in text) == explained


UNITTEST = """\
import traceback, unittest
class T(unittest.TestCase):
    def test_a_prints_what_it_caught(self):
        try: 1 / 0
        except ZeroDivisionError: traceback.print_exc()
    def test_b(self):
        "A docstring."
        assert 1 == 2
unittest.main()
"""


def test_a_test_script_gives_its_failing_assertion(cause_of):
    assert cause_of("python t.py", {"t.py": UNITTEST}).text.startswith(
        "t.py:8: AssertionError: assert 1 == 2\nFAILED test_b"
    )
    ranked = "".join(f"[rank1]: {line}\n" for line in traceback("KeyError: 1").splitlines())
    assert explain_text(ranked, 1).text == "use.py:1: KeyError: 1"
