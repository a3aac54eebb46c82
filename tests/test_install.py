import subprocess
import sys

from support.project import REPOSITORY


def test_installed_from_its_wheel_it_runs_a_cell_in_a_default_image_and_writes_its_files(docker_project, tmp_path):
    pip = [sys.executable, "-m", "pip", "--isolated", "install", "--quiet", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--no-build-isolation", "--target", tmp_path / "installed", REPOSITORY], check=True)
    project = docker_project
    project.env["PYTHONPATH"] = str(tmp_path / "installed")
    locate = [sys.executable, "-c", "import wheelgrid.environment.images.recipe as r; print(r.images_folder())"]
    assert subprocess.check_output(locate, env=project.environment(), text=True).startswith(f"{tmp_path}/installed/")
    result = project.wheelgrid("run")
    assert result.record()["status"] == "passed"
    project.wheelgrid("report", folder=result.folder)
    assert "<style>" in (result.folder / "report.html").read_text()
    project.wheelgrid("init", "--workflows", folder=None)
    assert list(project.root.glob(".github/workflows/*.yml"))
