"""What a project's Python files import, and which distributions bring it. Nothing is run."""

import ast
import warnings
from collections.abc import Iterable, Iterator

# An import's name is no safe guess at a distribution's, so only these are installed unasked.
_SAME_NAME = "cmake einops hypothesis jinja2 nanobind ninja numpy packaging pandas parameterized psutil pybind11"
_SAME_NAME += " expecttest requests safetensors scipy setuptools torch tqdm transformers triton wheel"
DISTRIBUTIONS = {name: name for name in _SAME_NAME.split()} | {
    "Cython": "cython",
    "PIL": "pillow",
    "ml_dtypes": "ml-dtypes",
    "setuptools_scm": "setuptools-scm",
    "skbuild": "scikit-build",
    "sklearn": "scikit-learn",
    "typing_extensions": "typing-extensions",
    "yaml": "pyyaml",
}


def imported_by(sources: Iterable[str], *, optional: bool = False) -> set[str]:
    """Top modules. Those inside a `try` count only with `optional`."""
    names: set[str] = set()
    for source in sources:
        try:
            with warnings.catch_warnings(action="ignore"):
                names.update(_imports(ast.parse(source), optional))
        except (SyntaxError, ValueError, RecursionError):
            continue
    return names


def _imports(node: ast.AST, optional: bool) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module.partition(".")[0]
    elif optional or not isinstance(node, ast.Try | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child, optional)
