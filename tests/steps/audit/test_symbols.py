import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from steps.audit.helpers import PLAIN, codes, only, pack

from wheelgrid.base.errors import CellError
from wheelgrid.environment.venv import unpack
from wheelgrid.steps.audit.readers import exports
from wheelgrid.steps.audit.readers.demangle import demangle
from wheelgrid.steps.audit.wheel import Expectation, audit_wheel

FRAMEWORK = """
#include <string>
namespace frame {
int scale(int value) { return 2 * value; }
int count(const std::string& text) { return text.size(); }
std::string name() { return "frame"; }
}
"""
USES_SCALE = "namespace frame { int scale(int); } int run() { return frame::scale(1); }"
USES_STRINGS = """
#include <string>
namespace frame { int count(const std::string&); std::string name(); }
int run() { return frame::count(frame::name()); }
"""
USES_ANSWER = "int answer(); int run() { return answer(); }"
OLD_ABI = "-D_GLIBCXX_USE_CXX11_ABI=0"
LIBRARY = "demo/libdemo.so"


@pytest.fixture
def libframe(compiler):
    return compiler.cxx(FRAMEWORK, name="libframe.so")


@pytest.fixture
def framework(tmp_path, libframe):
    return pack(tmp_path, {"frame/libs/libframe.so": libframe}, name="frame", version="0.0.0")


@pytest.fixture
def against(audit, framework):
    def audit_against_framework(files, requires=(), **expected):
        return audit(files, {"requires": ["frame", *requires]}, **{"framework": framework} | expected)

    return audit_against_framework


def test_symbols_resolve_against_the_framework(against, compiler, libframe):
    assert against({LIBRARY: compiler.cxx(USES_STRINGS, libframe)}).findings == ()


def test_a_symbol_of_another_nightly_fails_as_it_does_in_the_loader(against, compiler, libframe):
    library = compiler.cxx(USES_SCALE.replace("scale(int)", "scale(long)"), libframe)
    message = only(against({LIBRARY: library}), "undefined-symbol")
    assert "needs frame::scale(long)" in message
    assert "There is frame::scale(int)" in message
    load = f"import ctypes; ctypes.CDLL({str(libframe)!r}); ctypes.CDLL({str(library)!r})"
    loaded = subprocess.run([sys.executable, "-c", load], capture_output=True, text=True)
    assert "undefined symbol: _ZN5frame5scaleEl" in loaded.stderr


@pytest.mark.parametrize(("ours", "theirs", "advice"), [((OLD_ABI,), (), "ABI=1"), ((), (OLD_ABI,), "ABI=0")])
def test_another_cxx_abi_is_named_as_the_reason(against, compiler, tmp_path, ours, theirs, advice):
    other = pack(tmp_path, {"frame/libframe.so": compiler.cxx(FRAMEWORK, *theirs, name="libframe.so")}, name="frame")
    message = only(against({LIBRARY: compiler.cxx(USES_STRINGS, *ours)}, framework=other), "cxx-abi")
    assert "frame::count(std::string const&)" in message
    assert "frame::name" in message
    assert advice in message


def test_without_a_framework_symbols_are_reported_as_unchecked(audit, compiler, libframe):
    result = audit({LIBRARY: compiler.cxx(USES_SCALE, libframe)})
    assert "frame::scale(int) could not be checked, as no framework was given" in only(result, "symbols-unchecked")
    assert result.errors == ()


def test_symbols_resolve_in_the_wheel_and_its_dependencies(against, compiler, tmp_path):
    helper = compiler.cxx(PLAIN, name="libhelper.so")
    files = {LIBRARY: compiler.cxx(USES_ANSWER, helper)}
    assert against(files | {"demo/libhelper.so": helper}).findings == ()
    dependency = pack(tmp_path, {"helper/libhelper.so": helper}, name="helper")
    assert against(files, ["helper"], dependencies=(dependency,)).findings == ()
    assert codes(against(files, ["helper"])) == ["symbols-unchecked"]
    assert "links libhelper.so" in only(against(files), "library-missing")


def test_a_hidden_symbol_resolves_nothing(against, compiler):
    helper = compiler.cxx(PLAIN, "-fvisibility=hidden", name="libhelper.so")
    result = against({LIBRARY: compiler.cxx(USES_ANSWER), "demo/libhelper.so": helper})
    assert "needs answer()" in only(result, "undefined-symbol")


def test_an_unseen_system_library_excuses_only_foreign_symbols(against, compiler):
    system = compiler.cxx(PLAIN, name="libverbs.so.1")
    assert "libverbs.so.1" in only(against({LIBRARY: compiler.cxx(USES_ANSWER, system)}), "symbols-unchecked")
    broken = compiler.cxx(USES_SCALE.replace("scale", "gone"), system)
    assert [finding.code for finding in against({LIBRARY: broken}).errors] == ["undefined-symbol"]


def test_python_weak_and_unlinked_system_symbols_pass(against, compiler):
    source = """
    extern "C" { void* PyLong_FromLong(long); int puts(const char*); int maybe() __attribute__((weak)); }
    void* run() { return PyLong_FromLong(puts("") + maybe()); }"""
    assert against({LIBRARY: compiler.cxx(source, "-nostdlib", "-fno-builtin")}).findings == ()


def test_a_driver_symbol_needs_the_driver_to_be_linked(against, compiler):
    source = 'extern "C" int cuInit(unsigned); int run() { return cuInit(0); }'
    stand_in = compiler.cxx('extern "C" int cuInit(unsigned) { return 0; }', name="libcuda.so.1")
    assert against({LIBRARY: compiler.cxx(source, stand_in)}).findings == ()
    assert "needs cuInit" in only(against({LIBRARY: compiler.cxx(source)}), "undefined-symbol")


@pytest.mark.parametrize("name", ["libframe.so", "libframe-0123abcd.so"])
def test_a_copied_framework_library_fails(against, compiler, name):
    result = against({f"demo.libs/{name}": compiler.cxx(FRAMEWORK, name=name)})
    assert "copy of a library of frame" in only(result, "bundled-framework")


def test_a_library_that_only_shares_a_name_is_no_copy(against, compiler):
    assert against({"demo/libframe.so": compiler.cxx(PLAIN, name="libframe.so")}).findings == ()


def test_a_missing_dependency_on_the_framework_warns(audit, compiler, framework, plain):
    assert "against frame" in only(audit({LIBRARY: plain}, framework=framework), "framework-undeclared")
    files = {LIBRARY: compiler.cxx(PLAIN, compiler.cxx(PLAIN, name="libpaddle.so"))}
    assert "framework-undeclared" in codes(audit(files))
    assert "framework-undeclared" not in codes(audit(files, {"requires": ["paddlepaddle_gpu>=3"]}))


def test_dependencies_are_read_only_when_symbols_remain(against, compiler, libframe, tmp_path):
    damaged = tmp_path / "damaged-1.0-py3-none-any.whl"
    damaged.write_bytes(b"not a zip")
    assert against({LIBRARY: compiler.cxx(USES_SCALE, libframe)}, dependencies=(damaged,)).findings == ()
    with pytest.raises(CellError, match=r"damaged-1\.0"):
        against({LIBRARY: compiler.cxx(USES_ANSWER)}, dependencies=(damaged,))


def test_the_cache_reads_a_framework_once_and_heals(compiler, libframe, framework, tmp_path, monkeypatch):
    reads = []
    read = exports._read_exports
    monkeypatch.setattr(exports, "_read_exports", lambda path, site: reads.append(path) or read(path, site))
    wheel = pack(tmp_path, {LIBRARY: compiler.cxx(USES_SCALE, libframe)}, requires=["frame"])

    def findings(_=None):
        return audit_wheel(wheel, Expectation(framework=framework), tmp_path / "cache").findings

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(findings, range(8))) == {()}
    assert reads == [framework]
    (entry,) = (tmp_path / "cache").glob("*.exports")
    sound = entry.read_bytes()
    for damaged in (b"", sound[:-9], sound.replace(b"scale", b"scald")):
        entry.write_bytes(damaged)
        assert findings() == ()
        assert entry.read_bytes() == sound


def test_an_installed_framework_gives_the_same_symbols_without_inflating(framework, tmp_path, monkeypatch):
    packed = exports.Provider(framework, None).exports
    unpack(framework, tmp_path)
    monkeypatch.delattr(exports, "chunks")
    assert exports.Provider(framework, None, tmp_path / "site").exports == packed
    assert packed.table


def test_the_symbol_table_finds_exactly_its_names():
    names = ["a", "ab", "abc", "b", "zz"]
    table = exports.Exports({}, "".join(f"{name}\0" for name in names).encode())
    assert [name for name in ["", "a", "aa", "ab", "abc", "b", "z", "zz", "zzz"] if name in table] == names
    assert list(table.starting_with("ab")) == ["ab", "abc"]
    assert "a" not in exports.Exports({}, b"")


@pytest.mark.slow
def test_a_crafted_name_cannot_crash_or_exhaust_the_audit():
    doubling = "_Z1f1aIiiE" + "".join(f"S_IS{digit}_S{digit}_E" for digit in "0123456789ABCDEFGHIJKLMNOPQRSTUVWX")
    for name in (doubling, f"_Z1f{'P' * 500_000}i"):
        assert demangle([name]) == {name: name}


def test_names_that_do_not_demangle_are_kept():
    assert demangle(["_Z3runv", "_Zbroken", "i"]) == {"_Z3runv": "run()", "_Zbroken": "_Zbroken", "i": "i"}
