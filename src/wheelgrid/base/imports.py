"""What a project's Python files import, and which distributions bring it. Nothing is run."""

import ast
import threading
import warnings
from collections.abc import Iterable, Iterator

# An import's name is no safe guess at a distribution's, so only these are installed unasked.
_SAME_NAME = "cmake einops hypothesis jinja2 nanobind ninja numpy packaging pandas parameterized psutil pybind11"
_SAME_NAME += " matplotlib networkx numba shapely six sympy tabulate"
_SAME_NAME += " expecttest requests safetensors scipy setuptools torch tqdm transformers triton wheel"
DISTRIBUTIONS = {name: name for name in _SAME_NAME.split()} | {
    "Cython": "cython",
    "PIL": "pillow",
    "absl": "absl-py",
    "cv2": "opencv-python-headless",
    "ml_dtypes": "ml-dtypes",
    "setuptools_scm": "setuptools-scm",
    "skbuild": "scikit-build",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "typing_extensions": "typing-extensions",
    "yaml": "pyyaml",
}
# Cells run in threads, and neither the warning filters nor Python 3.11's `ast` can be shared by two.
_PARSING = threading.Lock()


def parse_strictly(source: str | bytes, version: tuple[int, int] | None = None) -> ast.Module:
    """Returns the syntax tree by that Python's grammar, and raises what `ast.parse` does."""
    with _PARSING, warnings.catch_warnings(action="ignore"):
        return ast.parse(source, feature_version=version)


def parse(source: str | bytes) -> ast.Module:
    """Returns the syntax tree, which is empty for broken code: whatever runs that will report it."""
    try:
        return parse_strictly(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def imported_by(sources: Iterable[str], *, optional: bool = False) -> set[str]:
    """Returns the top modules that any of the sources imports, as `imports_in` finds them."""
    return {name for source in sources for name in imports_in(parse(source), optional=optional)}


def imports_in(node: ast.AST, *, optional: bool) -> Iterator[str]:
    """Yields the top modules that are imported. Those inside a `try` count only with `optional`."""
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module.partition(".")[0]
    elif not isinstance(node, ast.expr) and (optional or not isinstance(node, ast.Try)):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child, optional=optional)


def setup_arguments(script: ast.Module) -> dict[str, object]:
    """Returns the keyword arguments of a script's `setup(...)` call, as far as they are literals or names for them."""
    names = {
        target.id: node.value
        for node in ast.walk(script)
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }

    def value_of(node: ast.expr | None, seen: tuple[str, ...] = ()) -> object:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name not in seen:
                return value_of(names.get(name), (*seen, name))
            case ast.List(items) | ast.Tuple(items):
                return [known for item in items if (known := value_of(item, seen)) is not None]
            case ast.Dict(keys, values):
                return {str(value_of(k, seen)): value_of(v, seen) for k, v in zip(keys, values, strict=True)}
            case ast.BinOp(left, ast.Add(), right):
                sides = value_of(left, seen), value_of(right, seen)
                return [item for side in sides if isinstance(side, list) for item in side] or None
        return None

    calls = (n for n in ast.walk(script) if isinstance(n, ast.Call) and ast.unparse(n.func).endswith("setup"))
    return {word.arg: value_of(word.value) for call in calls for word in call.keywords if word.arg}
