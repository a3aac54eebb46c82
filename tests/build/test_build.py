from support.project import CELL


def test_a_cell_is_built_audited_and_tested(project):
    result = project.wheelgrid("run")
    assert result.record(CELL)["status"] == "passed"


def test_cuda(cuda_project):
    assert cuda_project.wheelgrid("run").record()["status"] == "passed"
