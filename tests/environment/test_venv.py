import subprocess

from support.wheels import make_wheel

from wheelgrid.environment.venv import unpack


def test_equal_headers_preprocess_alike_whenever_they_were_unpacked(tmp_path):
    header = "#pragma once\nint declared;\n"
    for name in ("early", "late"):
        unpack(make_wheel(tmp_path / "wheels", name, "1", {f"{name}/a.h": header}), tmp_path)
    times = {(tmp_path / "site" / name / "a.h").stat().st_mtime for name in ("early", "late")}
    source = "#include <early/a.h>\n#include <late/a.h>\n"
    text = subprocess.check_output(["gcc", "-E", "-Isite", "-"], cwd=tmp_path, input=source, text=True)
    assert len(times) == text.count("declared") == 1
    assert times.pop() < (tmp_path / "wheels").stat().st_mtime - 3600
