import tomllib

import jsonschema
import pytest
from support.project import REPOSITORY

from wheelgrid.base.errors import ConfigError
from wheelgrid.model.config.runner import read_runner
from wheelgrid.model.config.schema import json_schema


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("matrices/*.toml")), ids=lambda path: path.name)
def test_the_shipped_files_fit_their_schema(path):
    schema = json_schema("runner" if "runner" in path.name else "matrix")
    jsonschema.Draft202012Validator.check_schema(schema)
    jsonschema.validate(tomllib.loads(path.read_text()), schema)


def test_the_schema_marks_a_typo():
    with pytest.raises(jsonschema.ValidationError, match="gpu-arch"):
        jsonschema.validate(
            {"matrix": {"cuda": "cpu", "python": "3.12"}, "build": {"gpu-arch": []}}, json_schema("matrix")
        )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('pass-env = ["AWS_SECRET_ACCESS_KEY"]', "is a storage key"),
        ('mounts = ["data:/data"]', "is not a mount"),
        ('shm = "1g"', "unknown key 'shm'"),
        ('memory = "lots"', "is not a size"),
    ],
)
def test_bad_runner_files(tmp_path, text, words):
    (tmp_path / "runner.toml").write_text(text)
    with pytest.raises(ConfigError, match=words):
        read_runner(tmp_path / "runner.toml")
