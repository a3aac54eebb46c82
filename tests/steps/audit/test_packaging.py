import re
from pathlib import Path

import pytest
from steps.audit.helpers import MACHINE, OTHER_MACHINE, PLAIN, PLATFORM, codes, only, pack, tamper

from wheelgrid.model.findings import CODES
from wheelgrid.steps.audit.wheel import Expectation, audit_wheel

LIBRARY = "demo/libdemo.so"


def module(python):
    return f"demo/core.cpython-{python}-{MACHINE}-linux-gnu.so"


def test_a_library_for_another_machine_fails(audit, plain):
    result = audit({LIBRARY: plain}, {"tag": f"cp312-cp312-linux_{OTHER_MACHINE}"})
    assert f"built for {MACHINE}, but the wheel is for {OTHER_MACHINE}" in only(result, "machine")


def test_a_wheel_for_another_machine_than_its_cell_fails(audit, plain):
    assert codes(audit({LIBRARY: plain}, arch=OTHER_MACHINE)) == ["platform-tag", "machine"]


def test_native_code_in_a_pure_wheel_fails(audit, plain):
    assert "holds native code" in only(audit({LIBRARY: plain}, {"tag": "py3-none-any"}), "platform-tag")
    assert audit({"demo.py": b""}, {"tag": "py3-none-any"}, python="3.12", arch=MACHINE).findings == ()


@pytest.mark.parametrize(
    ("tag", "members", "sound"),
    [
        ("cp312-cp312", [module(312)], True),
        ("cp311-cp311", [module(311)], False),
        ("cp312-cp312", [module(311)], False),
        ("cp312-cp312", [module("312t")], False),
        ("cp310-abi3", ["demo/core.abi3.so"], True),
        ("cp313-abi3", ["demo/core.abi3.so"], False),
        ("cp312-abi3", [module(312)], False),
        ("py3-none", [LIBRARY], True),
        ("py3-none", [module(312)], False),
        ("py3-none", [module(311), module(312)], True),
        ("py3-none", [module(310), module(311)], False),
    ],
)
def test_python_tags_for_a_cell_of_3_12(audit, plain, tag, members, sound):
    result = audit(dict.fromkeys(members, plain), {"tag": f"{tag}-{PLATFORM}"}, python="3.12")
    assert codes(result) == ([] if sound else ["python-tag"])


@pytest.mark.parametrize("tag", ["cp310-abi3", "py3-none"])
def test_a_module_for_many_pythons_keeps_to_the_stable_abi(audit, compiler, tag):
    def calling(function):
        source = f'extern "C" {{ void* {function}(); void* PyInit_core() {{ return {function}(); }} }}'
        return {"demo/core.so": compiler.cxx(source)}

    wheel = {"tag": f"{tag}-{PLATFORM}"}
    assert audit(calling("PyDict_New"), wheel).findings == ()
    assert "uses PyCode_NewEmpty" in only(audit(calling("PyCode_NewEmpty"), wheel), "stable-abi")
    assert audit(calling("PyCode_NewEmpty")).findings == ()
    since_3_11 = calling("PyType_GetName")
    assert codes(audit(since_3_11, wheel)) == ["stable-abi"] * ("310" in tag)
    assert audit(since_3_11, wheel | {"headers": "Requires-Python: >=3.11\n"}).findings == ()


def test_a_manylinux_tag_must_be_true_of_glibc(audit, compiler):
    files = {LIBRARY: compiler.cxx("#include <sys/random.h>\nlong fill(void* p) { return getrandom(p, 1, 0); }")}
    assert audit(files, {"tag": f"cp312-cp312-manylinux_2_28_{MACHINE}"}).findings == ()
    both = f"cp312-cp312-manylinux2014_{MACHINE}.manylinux_2_28_{MACHINE}"
    assert "needs glibc 2.25 for getrandom" in only(audit(files, {"tag": both}), "glibc")


@pytest.mark.parametrize(
    ("member", "soname", "code"),
    [
        ("libcuda-0123abcd.so.580.65", "libcuda-0123abcd.so.580.65", "bundled-driver"),
        ("renamed.so", "libnvidia-ml.so.1", "bundled-driver"),
        ("libtorch_cuda.so", "libtorch_cuda.so", "bundled-framework"),
    ],
)
def test_copied_in_libraries_fail(audit, compiler, member, soname, code):
    assert member in only(audit({f"demo.libs/{member}": compiler.cxx(PLAIN, name=soname)}), code)


def test_the_cuda_runtime_may_be_copied_in(audit, cuda_home):
    assert audit({"demo.libs/libcudart.so.13": cuda_home("cu130") / "lib64/libcudart.so.13"}).findings == ()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("1.0", "1.1", {"version-mismatch"}),
        ("demo", "other", {"name-mismatch"}),
        ("cp312-cp312", "py3-none", {"tags-differ"}),
        ("demo-1.0", "Demo-1.0.0", set()),
    ],
)
def test_the_file_name_must_agree_with_the_metadata(tmp_path, plain, old, new, expected):
    wheel = pack(tmp_path, {LIBRARY: plain})
    renamed = wheel.rename(wheel.with_name(wheel.name.replace(old, new)))
    assert set(codes(audit_wheel(renamed, Expectation()))) == expected


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"demo/a.py": b"edited"}, "does not match its hash"),
        ({"demo/a.py": None}, "not in the wheel"),
        ({"demo/b.py": b""}, "is not in RECORD"),
    ],
)
def test_record_must_match_the_files(tmp_path, plain, changes, reason):
    wheel = tamper(pack(tmp_path, {LIBRARY: plain, "demo/a.py": b""}), changes)
    assert reason in only(audit_wheel(wheel, Expectation()), "record")


def test_build_folders_and_stray_files_only_warn(audit, compiler):
    library = compiler.cxx(PLAIN, "-Wl,-rpath,$ORIGIN/../lib:/home/builder/lib")
    result = audit({LIBRARY: library, "version.txt": b"1.0", "demo_stub.py": b""})
    assert (codes(result), result.errors) == (["build-rpath", "stray-file"], ())
    assert result.findings[0].message.endswith("folders: /home/builder/lib.")


def test_the_reference_lists_every_code():
    page = (Path(__file__).parents[3] / "docs/reference/audit.md").read_text()
    assert dict(re.findall(r"^\| `([a-z-]+)` \| (error|warning) \|", page, re.MULTILINE)) == CODES
