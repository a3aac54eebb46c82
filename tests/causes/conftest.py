import os
import subprocess
import sys
from pathlib import Path

import pytest

from wheelgrid.causes import explain


@pytest.fixture
def cause_of(tmp_path):
    """Writes `files`, runs a shell command that must fail, and explains its log."""

    def run(command, files=None):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(tmp_path),
            "LC_ALL": "C.UTF-8",
            "PIP_CONFIG_FILE": os.devnull,
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        log = tmp_path / "command.log"
        with log.open("wb") as output:
            process = subprocess.run(
                ["bash", "-c", command], cwd=tmp_path, env=environment, stdout=output, stderr=output
            )
        assert process.returncode != 0, log.read_text()
        return explain(log, process.returncode, [str(tmp_path)])

    return run
