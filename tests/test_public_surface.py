"""tests/formats/N-surface.txt lists what a release offered. No later one may lose a line of it."""

import ast
import re
from pathlib import Path

from support.project import REPOSITORY

import wheelgrid.nox
from wheelgrid.base import errors
from wheelgrid.cli.parser import make_parser
from wheelgrid.model.config.schema import json_schema


def options():
    (commands,) = (action.choices for action in make_parser()._actions if action.dest == "command")
    for name, parser in commands.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest.upper()]:
                yield from (f"wheelgrid {name} {flag} {choice}".strip() for choice in ("", *(action.choices or ())))


def keys(schema, node, path):
    if "$ref" in node:
        node = schema["$defs"][node["$ref"].rpartition("/")[2]]
    for key, child in node.get("properties", {}).items():
        yield f"{path}{key}"
        yield from keys(schema, child, f"{path}{key}.")
    inner = [node.get("items"), node.get("additionalProperties"), *node.get("patternProperties", {}).values()]
    for child in (*inner, *node.get("anyOf", ())):
        yield from keys(schema, child, path) if isinstance(child, dict) else ()


def sessions(path):
    functions = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef))
    return (
        f"nox -s {node.name}" for node in functions if "nox.session" in "".join(map(ast.unparse, node.decorator_list))
    )


def surface():
    package = Path(wheelgrid.__file__).parent
    source = "".join(path.read_text() for path in package.rglob("*.py"))
    kinds = (kind for kind in vars(errors).values() if hasattr(kind, "exit_code"))
    return {
        *options(),
        *(key for kind in ("matrix", "runner") for key in keys(json_schema(kind), json_schema(kind), f"{kind} file: ")),
        *(f"variable {name}" for name in re.findall(r"\b(?:WHEELGRID|BOS|AWS|RAY)_[A-Z_]+\b", source)),
        *(f"exit code {kind.exit_code} {kind.__name__}" for kind in kinds),
        *sessions(package / "nox.py"),
        *sessions(REPOSITORY / "noxfile.py"),
        *(f"wheelgrid.nox.{name}" for name in wheelgrid.nox.__all__),
        *(f"wheelgrid.{name}" for name in vars(wheelgrid) if name == "__version__"),
    }


def test_no_name_that_a_release_offered_is_gone():
    offered = {
        line for path in REPOSITORY.glob("tests/formats/*-surface.txt") for line in path.read_text().splitlines()
    }
    assert len(offered) > 500
    assert sorted(offered - surface()) == []
