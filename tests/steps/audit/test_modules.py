"""The wheel against what its own Python code imports and opens."""

import pytest
from steps.audit.helpers import codes, only, pack

CHECKOUT = (
    *("lib/src/pkg/__init__.py", "lib/src/pkg/ops.py", "lib/src/pkg/layouts/a.py"),
    *("lib/src/pkg/table.json", "lib/src/pkg/kernels/add.cu", "second/__init__.py", "cuda/notes.py"),
)
HERE = "import os, pathlib\nHERE = pathlib.Path(__file__).parent\n"


@pytest.fixture
def run(audit):
    """Audits pkg/ops.py as a run would, and returns each finding's severity, code and subject."""

    def audit_in_a_run(source, files=None, **expected):
        files = {"pkg/__init__.py": "", "pkg/ops.py": source, **(files or {})}
        expected = {"checkout": CHECKOUT, "package_path": "lib", "resolved": True, **expected}
        expected.setdefault("wheel", {"tag": "py3-none-any"})
        result = audit({member: text.encode() for member, text in files.items()}, **expected)
        return "; ".join(f"{finding.severity} {finding.code} {finding.member}" for finding in result.findings)

    return audit_in_a_run


@pytest.mark.parametrize(
    "source",
    [
        "from .layouts import a",
        "from . import layouts",
        "import pkg.layouts.a as a",
        "class A:\n def f(self):\n  from pkg.layouts.a import b",
        "import importlib\nimportlib.import_module('.layouts', __package__)",
        "try:\n import pkg.layouts\nexcept KeyError:\n pass",
    ],
)
def test_a_subpackage_that_was_left_out_fails(run, source):
    assert run(source) == "error module-missing pkg.layouts"
    assert run(source, {"pkg/layouts/__init__.py": "", "pkg/layouts/a.py": ""}) == ""


def test_the_finding_names_the_importer_with_or_without_a_checkout(audit):
    files = {"pkg/__init__.py": b"", "pkg/ops.py": b"\nfrom .layouts import a"}
    message = only(audit(files, checkout=CHECKOUT), "module-missing")
    assert "imported by pkg/ops.py:2" in message
    assert "lib/src/pkg/layouts/" in message
    assert (codes(audit(files)), audit(files).errors) == (["module-missing"], ())
    assert audit(files | {"pkg/__init__.py": b"from . import ops"}).errors


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("try:\n from . import layouts\nexcept (OSError, ImportError):\n pass", {}),
        ("import contextlib\nwith contextlib.suppress(ImportError):\n import second", {}),
        ("import typing\nif typing.TYPE_CHECKING:\n from .layouts import a", {}),
        ("if __name__ == '__main__':\n import second", {}),
        ("from . import layouts", {"pkg/__init__.py": "layouts = 1"}),
        ("from . import lazy", {"pkg/__init__.py": "def __getattr__(name): ..."}),
        ("from . import starred", {"pkg/__init__.py": "from os import *"}),
        ("import pkg.alias", {"pkg/__init__.py": "import sys\nsys.modules['pkg.alias'] = sys"}),
        ("from .six.moves import range", {"pkg/six.py": ""}),
        ("from . import layouts", {"pkg/__init__.py": "try:\n from . import ops\nexcept ImportError:\n pass"}),
        ("import space.theirs", {"space/ours/__init__.py": ""}),
        ("def f():\n import cuda", {}),
        ("", {"pkg/examples/__init__.py": "import second", "pkg/templates/t.py": "{{ x }} = import"}),
    ],
)
def test_what_may_be_absent(run, source, files):
    assert run(source, files, python="3.10") == ""


def test_a_second_package_of_the_checkout_must_be_shipped_or_required(run, tmp_path):
    source = "def f():\n import second"
    assert run(source) == "error module-missing second"
    assert run("def f(x):\n if x:\n  import second") == "warning module-missing second"
    assert run(source, dependencies=(pack(tmp_path, {"second/__init__.py": b""}, name="other"),)) == ""
    assert run(source, wheel={"requires": ["second; extra == 'more'"]}) == ""


def test_a_name_that_getattr_may_supply_only_warns(run):
    lazy = {"pkg/__init__.py": "def __getattr__(name): ..."}
    assert run("from . import layouts", lazy) == "warning module-missing pkg.layouts"
    assert run("from .layouts import a", lazy) == "error module-missing pkg.layouts"


def test_a_package_from_a_folder_of_another_name(run):
    checkout = ("python/__init__.py", "python/ops.py", "python/layouts/a.py", "other/__init__.py")
    assert run("import pkg.layouts.a", checkout=checkout) == "error module-missing pkg.layouts"


def test_an_undeclared_import_in_a_submodule_warns(run):
    assert run("import os, einops") == "warning undeclared-import einops"
    assert run("import einops", resolved=False) == ""


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f():\n return (HERE / 'table.json').read_text('utf-8')", "error data-missing pkg/table.json"),
        ("with open(os.path.join(HERE, 'kernels', 'add.cu'), 'rb'): pass", "error data-missing pkg/kernels/add.cu"),
        ("import pkgutil\npkgutil.get_data('pkg', 'table.json')", "error data-missing pkg/table.json"),
        ("x = (p := HERE / 'table.json').exists() and p.read_text()", "warning data-missing pkg/table.json"),
        ("x = pathlib.Path(__file__).parent / 'kernels'", "warning data-missing pkg/kernels"),
        ("open(pathlib.Path(__file__).parent / 'generated.bin')", "warning data-missing pkg/generated.bin"),
        ("try:\n open(HERE / 'table.json')\nexcept OSError:\n pass", ""),
        ("def jit():\n cpp_extension.load([HERE / 'kernels/add.cu'])", "warning data-missing pkg/kernels/add.cu"),
        ("open('output.json', 'w')", ""),
    ],
)
def test_data_files_that_are_opened_by_name(run, source, expected):
    assert run(HERE + source) == expected
    assert run(HERE + source, dict.fromkeys(["pkg/table.json", "pkg/kernels/add.cu", "pkg/generated.bin"], "")) == ""


def test_a_file_must_compile_on_the_cells_python(run):
    source = "match 1:\n case 1: pass"
    assert (run(source, python="3.9"), run(source, python="3.10")) == ("error module-broken pkg/ops.py", "")
    assert run("syntax of the future", python="3.99").startswith("warning module-broken")


@pytest.mark.parametrize(
    ("importer", "severity"),
    [
        ("from . import {}", "error"),
        ("import sys\nif sys.version_info >= (3, 12):\n from . import {}", "warning"),
        ("import sys\nif sys.version_info < (3, 12):\n pass\nelse:\n import pkg.{}", "warning"),
        ("def f():\n if old():\n  return\n from . import {}", "warning"),
        ("try:\n from . import {}\nexcept SyntaxError:\n pass", ""),
    ],
)
def test_newer_syntax_fails_only_where_nothing_guards_its_import(run, importer, severity):
    newer = "match 1:\n case 1: pass"
    found = run(importer.format("new"), {"pkg/new.py": newer}, python="3.9")
    assert found == (severity and f"{severity} module-broken pkg/new.py")
    below = {"pkg/new/__init__.py": "from . import inner", "pkg/new/inner.py": newer}
    assert run(importer.format("new"), below, python="3.9").startswith("error") == (severity == "error")


def test_newer_syntax_under_a_private_name_that_nothing_imports_only_warns(run):
    assert run("", {"pkg/_py310.py": "match 1:\n case 1: pass"}, python="3.9") == "warning module-broken pkg/_py310.py"


def test_a_hostile_file_is_no_crash(run):
    sources = (
        "(" * 9999,
        "1" + "+1" * 99999,
        "if 1: pass\n" + "elif 1: pass\n" * 900,
        "\0",
        "# coding: rot13",
        "-" * 99999,
    )
    assert all("missing" not in run(source, python="3.10") for source in sources)


def test_a_module_needs_its_init_function(audit, compiler):
    renamed = compiler.cxx('extern "C" void* PyInit_old() { return 0; }')
    assert "It has PyInit_old" in only(audit({"pkg/__init__.py": b"", "pkg/new.abi3.so": renamed}), "module-broken")
    assert audit({"pkg/__init__.py": b"from . import new", "pkg/new.so": renamed}).errors
    assert audit({"pkg/__init__.py": b"from .old.sub import x", "pkg/old.abi3.so": renamed}).findings == ()
    assert audit({"pkg/__init__.py": b"torch.ops.load_library(x)", "pkg/new.abi3.so": renamed}).findings == ()


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("pkg.ops:main", ""),
        ("pkg.gone:main [extra]", ""),
        ("pkg.ops:mian", "error module-missing pkg.ops"),
        ("pkg.cli:main", "error module-missing pkg.cli"),
        ("cli:main", "error module-missing cli"),
    ],
)
def test_an_entry_point_must_name_something(run, target, expected):
    assert (
        run("def main(): ...", {"demo-1.0.dist-info/entry_points.txt": f"[console_scripts]\nx = {target}\n"})
        == expected
    )


def test_the_metadata_must_let_the_cells_python_install_it(audit):
    assert audit({}, {"headers": "Requires-Python: >=3.12.4,<3.13\n"}, python="3.12").findings == ()
    assert "pip refuses" in only(audit({}, {"headers": "Requires-Python: <3.12\n"}, python="3.12"), "python-tag")


def test_the_wheel_must_not_overwrite_the_framework(run, tmp_path):
    framework = pack(tmp_path, {"frame/__init__.py": b"x = 1\n" * 99, "space/__init__.py": b""}, name="frame")
    against = {"framework": framework, "wheel": {"requires": ["frame"]}}
    assert run("", {"frame/__init__.py": ""}, **against) == "error file-conflict frame/__init__.py"
    assert run("", {"frame/plugin.py": "", "space/__init__.py": ""}, **against) == ""


def test_what_only_a_user_would_import(run, audit):
    checkout = (*CHECKOUT, "lib/src/pkg/layouts/__init__.py", "lib/src/pkg/tests/__init__.py")
    assert run("", checkout=checkout) == "warning module-missing pkg.layouts"
    assert run("import pkg.layouts", checkout=checkout) == "error module-missing pkg.layouts"
    assert "holds no module" in only(audit({"editable.pth": b"/builder/src"}, resolved=True), "module-missing")


def test_a_module_cannot_be_a_symbolic_links_text(audit):
    assert codes(audit({"pkg/core.abi3.so": b"../build/core.so"})) == ["library-malformed"]
