"""An ordinary extension against the default index's CUDA build of PyTorch. Too long for CI: `nox -s torch` runs it."""

import os

from support.project import PROJECTS


def test_a_pytorch_extension_goes_from_init_to_an_audited_imported_wheel(blank, engine):
    project = blank.copy_from(PROJECTS / "torch_gelu")
    project.commit()
    project.runtime = "docker"
    del project.runner["index"]
    # PyTorch and NVIDIA's libraries take about 3 GB to fetch, which a cache that has them already saves.
    project.env["WHEELGRID_CACHE"] = os.environ.get("TORCH_TEST_CACHE", project.env["WHEELGRID_CACHE"])
    project.wheelgrid("init", folder=None)
    record = project.wheelgrid("run").record()
    assert (record["status"], record["runtime"], record["tests"]["passed"]) == ("passed", "docker", 2)
    assert (record["framework"]["name"], record["framework"]["cuda"][:3]) == ("torch", "13.")
    assert record["suites_not_run"] == ["gpu", "multi-gpu"]
    assert list(record["audit"]["gpu_code"].values()) == [["sm_80", "sm_90"]]
    assert record["audit"]["findings"] == []
    shared = {file["source"]: file["without_bindings"] for file in record["wheel"]["files"]}
    assert shared == {"csrc/gelu.cpp": False, "csrc/gelu_kernel.cu": True}
