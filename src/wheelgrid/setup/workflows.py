"""The GitHub workflows, filled in for one repository."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from wheelgrid.base.errors import ConfigError
from wheelgrid.model.config.matrix import read_matrix
from wheelgrid.storage.buckets.credentials import credentials_used, variable_names

NO_REQUIREMENT_NOTE = (
    "This wheelgrid was not installed from a URL, so set DEFAULT in .github/actions/wheelgrid/action.yml to "
    "git+https://HOST/PATH@COMMIT. The repository variable WHEELGRID_REQUIREMENT also works, but not for forks."
)
_TEMPLATES = Path(__file__).with_name("templates")


def secrets_for(matrix_file: Path) -> list[str]:
    """Returns the variables of the credentials that a matrix uses; none if it cannot be read yet."""
    try:
        matrix = read_matrix(matrix_file)
    except ConfigError:
        return []
    return [name for names in credentials_used(matrix.publish, matrix.cache).values() for name in names]


def workflow_files(
    matrix_file: str, branch: str, requirement: str | None, secrets: Sequence[str] = ()
) -> dict[str, str]:
    """Returns each file's text, by its path in the checkout. The publish job gets `secrets` besides the plain ones."""
    texts = {"MATRIX": matrix_file, "BRANCH": branch, "REQUIREMENT": requirement or ""}
    values = {name: json.dumps(text, ensure_ascii=False) for name, text in texts.items()}
    names = dict.fromkeys([*variable_names("bos", None)[:2], *variable_names("s3", None)[:2], *secrets])
    variables = "".join(f"\n          {name}: ${{{{ secrets.{name} }}}}" for name in names)
    return {
        f".github/{path.relative_to(_TEMPLATES).as_posix()}": re.sub(
            r' "@SECRETS@"|"@([A-Z]+)@"', lambda match: values.get(match[1], variables), path.read_text()
        )
        for path in sorted(_TEMPLATES.rglob("*.yml"))
    }
