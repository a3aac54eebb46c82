"""The GitHub workflows, filled in for one repository."""

import json
import re
from pathlib import Path

REQUIREMENT_VARIABLE = "WHEELGRID_REQUIREMENT"
_TEMPLATES = Path(__file__).with_name("templates")


def workflow_files(matrix_file: str, branch: str, requirement: str | None) -> dict[str, str]:
    """Each file's text, by its path in the checkout."""
    values = {"MATRIX": matrix_file, "BRANCH": branch, "REQUIREMENT": requirement or ""}
    return {
        f".github/{path.relative_to(_TEMPLATES).as_posix()}": re.sub(
            r'"@([A-Z]+)@"', lambda match: json.dumps(values[match[1]], ensure_ascii=False), path.read_text()
        )
        for path in sorted(_TEMPLATES.rglob("*.yml"))
    }
