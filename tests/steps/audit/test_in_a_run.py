from wheelgrid.machine.progress import Notice
from wheelgrid.runs.cell import _warn_once


def test_a_run_knows_what_the_build_left_out_and_a_waiver_gives_its_reason(project):
    project.write({"tiny/ops.py": "def f():\n    import second\n", "second/__init__.py": ""}).commit()
    error, how = project.wheelgrid("build", code=1).cause().splitlines()
    assert error.startswith("module-missing: second is imported by tiny/ops.py:2")
    assert '{ code = "module-missing", member = "second", reason = "..." }' in how
    project.configure(audit={"waive": [{"code": "module-missing", "member": "second", "reason": "a debug aid"}]})
    assert "Waived: a debug aid" in project.wheelgrid("build").log("audit")


def test_a_runs_cells_share_one_warning(tmp_path):
    said = []
    emit = lambda event: said.append(event)  # noqa: E731
    for run in ("one", "one", "two"):
        _warn_once(emit, tmp_path / run, "a CPU build")
    assert said == [Notice("a CPU build", warning=True)] * 2
