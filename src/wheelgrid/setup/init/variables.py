"""The environment variables that a setup script reads, and what its code shows of their values."""

import ast
import re
from dataclasses import dataclass, field

# Scripts also read their flags through helpers of their own, such as check_env_flag.
_READER = re.compile(r"(?i)(environ\.(get|pop|setdefault)|\w*env\w*|\w*flag\w*)$")
_NAME = re.compile(r"[A-Z][A-Z0-9_]*")


@dataclass
class Variable:
    default: str | None = None
    # The texts that it is compared with, and the one that it is split at.
    compared_with: list[str] = field(default_factory=list)
    separator: str | None = None


def variables_read_by(script: ast.Module) -> dict[str, Variable]:
    """Returns each variable that the script reads, by name."""
    found: dict[str, Variable] = {}
    # The script's own names for them, as in `archs = os.getenv("ARCHS")`.
    aliases: dict[str, str] = {}
    for node in ast.walk(script):
        if name := _variable_in(node):
            variable = found.setdefault(name, Variable())
            if isinstance(node, ast.Call) and node.args[1:] and isinstance(node.args[1], ast.Constant):
                variable.default = None if node.args[1].value is None else str(node.args[1].value)
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            for name in _reads(node.value, {}):
                aliases[node.targets[0].id] = name
    for node in ast.walk(script):
        _note_use(node, found, aliases)
    return found


def toolkit_variables(script: ast.Module) -> tuple[str, ...]:
    """Returns the script's own variables for the toolkit's folder, which it otherwise expects in /usr/local."""
    variables = variables_read_by(script)
    usual = (
        name for name, found in variables.items() if re.fullmatch(r"/usr/local/cuda[-0-9.]*/?", found.default or "")
    )
    return tuple(name for name in usual if name not in ("CUDA_HOME", "CUDA_PATH"))


def _note_use(node: ast.AST, found: dict[str, Variable], aliases: dict[str, str]) -> None:
    match node:
        case ast.Compare(left, _, others):
            for name in _reads(left, aliases):
                found[name].compared_with += _texts_in(others[0])
        case ast.Call(ast.Attribute(value, "split"), arguments):
            for name in _reads(value, aliases):
                found[name].separator = next(iter(_texts_in(arguments[0])), " ") if arguments else " "
        case ast.BoolOp(ast.Or(), [first, ast.Constant(str(default))]):
            for name in _reads(first, {}):
                found[name].default = default


def _variable_in(node: ast.AST) -> str | None:
    match node:
        case ast.Call(function, [ast.Constant(str(name)), *_]) if _READER.search(ast.unparse(function)):
            pass
        case ast.Subscript(value, ast.Constant(str(name)), ast.Load()) if ast.unparse(value).endswith("environ"):
            pass
        case ast.Compare(ast.Constant(str(name)), _, [value]) if ast.unparse(value).endswith("environ"):
            pass
        case _:
            return None
    return name if _NAME.fullmatch(name) else None


def _reads(expression: ast.AST, aliases: dict[str, str]) -> list[str]:
    nodes = list(ast.walk(expression))
    direct = [name for node in nodes if (name := _variable_in(node))]
    return direct + [aliases[node.id] for node in nodes if isinstance(node, ast.Name) and node.id in aliases]


def _texts_in(expression: ast.AST) -> list[str]:
    constants = (node.value for node in ast.walk(expression) if isinstance(node, ast.Constant))
    return [value for value in constants if isinstance(value, str)]
