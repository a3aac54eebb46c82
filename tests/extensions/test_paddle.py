"""A stranger's Paddle extension, against real Paddle."""

import re

from support.project import PROJECTS


def test_the_plainest_extension_goes_from_init_to_a_tested_wheel(blank, engine):
    project = blank.copy_from(PROJECTS / "paddle_relu")
    project.commit()
    project.runtime = "docker"
    del project.runner["index"]
    project.wheelgrid("init", folder=None)
    # The Paddle of the other tests, so that it is fetched once.
    project.edit("wheelgrid.toml", "[framework]\n", '[framework]\nversion = "3.3.1"\n')
    matrix = project.root / "wheelgrid.toml"
    matrix.write_text(re.sub(r"(?m)^python = .*", 'python = "3.12"', matrix.read_text()))
    record = project.wheelgrid("run").record()
    assert (record["status"], record["tests"]["passed"]) == ("passed", 1)
    assert list(record["audit"]["gpu_code"].values()) == [["sm_80", "sm_90"]]
    assert [file["source"] for file in record["wheel"]["files"] if file["without_bindings"]] == ["csrc/relu.cc"]
    warned = dict.fromkeys(("build-rpath", "framework-cuda", "framework-undeclared", "stray-file"), "warning")
    assert {f["code"]: f["severity"] for f in record["audit"]["findings"]} == warned | {"toolkit-library": "waived"}
