"""What a Python file imports, defines and opens. Nothing is run."""

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from wheelgrid.base.imports import parse_strictly

_LOADS_LIBRARIES = re.compile(
    rb"CDLL|[lL]oad_?[lL]ib|dlopen|LD_LIBRARY_PATH|load_op|load_\w{0,30}(?:lib|module)\w{0,30}\("
)
_REWIRES_IMPORTS = re.compile(rb"sys\.(?:modules|path|meta_path)|__path__|\.modules\[")
_BINDS_ANY_NAME = re.compile(rb"globals\(\)|locals\(\)|vars\(\)|setattr\(|exec\(|__getattr__|__dict__|\bglobal ")
_FINDS_OWN_FOLDER = re.compile(rb"__file__|resources|get_data\(")
_READS = re.compile(rb"open\(|read|load|get_data")
# Compiling at run time is usually the fallback for a checkout that was never built.
_MAY_DO_WITHOUT = re.compile(rb"exists|is_?file|cpp_extension")
_FILE_NAME = re.compile(r"[\w./-]{1,200}")
_WITH_SUFFIX = re.compile(r"\w\.(?!libs$)[A-Za-z]\w*$")
_FORGIVES = {
    *("ImportError", "ModuleNotFoundError", "SyntaxError"),
    *("Exception", "BaseException", "OSError", "FileNotFoundError"),
}


class Need(IntEnum):
    """How surely a statement runs, and must succeed."""

    OPTIONAL = 0  # Its failure is caught.
    CONDITIONAL = 1
    ON_CALL = 2
    ON_IMPORT = 3


class Import(NamedTuple):
    module: str
    # Those after `from MODULE import`.
    names: tuple[str, ...]
    line: int
    need: Need


class NamedFile(NamedTuple):
    """The strings of one statement, joined as a path."""

    path: str
    line: int
    need: Need
    # Whether it ends in a file's name, and that very statement starts from `__file__`.
    anchored: bool


@dataclass(frozen=True)
class Script:
    imports: tuple[Import, ...] = ()
    files: tuple[NamedFile, ...] = ()
    # What it binds at the top level; None where that cannot be told.
    names: frozenset[str] | None = None
    syntax_error: str | None = None
    loads_libraries: bool = False
    # Words that may name the libraries which it loads.
    library_words: frozenset[str] = frozenset()
    # Whether it touches sys.path, sys.modules or the like.
    rewires_imports: bool = False
    # Whether it reads files, and never asks first if one exists.
    reads_blindly: bool = False


def parses_like(python: str | None) -> bool:
    """Returns whether the Python that runs the audit knows all the syntax of `python`."""
    return python is not None and _version(python) <= sys.version_info[:2]


def _version(python: str) -> tuple[int, int]:
    return 3, int(python.partition(".")[2].rstrip("t"))


def read_script(source: bytes, path: str, python: str | None) -> Script:
    """Returns the facts of the file that is installed at `path`."""
    # They are often half of a wheel's code, and nothing in them can fail it.
    if re.search(r"(?:^|/)(?:tests/|test_\w*\.py$)", path):
        return Script(rewires_imports=True)
    loads = bool(_LOADS_LIBRARIES.search(source))
    try:
        tree = parse_strictly(source, _version(python) if python and parses_like(python) else None)
    except (SyntaxError, ValueError) as error:
        return Script(syntax_error=str(error).replace("<unknown>, ", ""), loads_libraries=loads)
    except (RecursionError, MemoryError):
        return Script(loads_libraries=loads)
    package = path.split("/")[:-1]
    statements = list(_statements(tree))
    imports = [found for node, need, _ in statements for found in _imports(node, need, package)]
    if b"import_module(" in source:
        imports += [found for node, need, _ in statements for found in _import_calls(node, need, package)]
    finds_folder = _FINDS_OWN_FOLDER.search(source)
    names = frozenset(name for node, _, top in statements if top for name in _bound(node, package))
    return Script(
        imports=tuple(imports),
        files=tuple(found for node, need, _ in statements for found in _files(node, need)) if finds_folder else (),
        names=None if "*" in names or _BINDS_ANY_NAME.search(source) else names,
        loads_libraries=loads,
        library_words=frozenset(re.findall(r"[\w+-]+", source.decode("latin-1")) if loads else ()),
        rewires_imports=bool(_REWIRES_IMPORTS.search(source)),
        reads_blindly=bool(finds_folder and _READS.search(source) and not _MAY_DO_WITHOUT.search(source)),
    )


def _statements(tree: ast.Module) -> Iterator[tuple[ast.AST, Need, bool]]:
    """Each statement that an importer can run, with its need, and whether its names are the module's."""
    # No recursion: a long chain of `elif` is as deep as it is long.
    waiting: list[tuple[Sequence[ast.AST], Need, bool]] = [(tree.body, Need.ON_IMPORT, True)]
    while waiting:
        block, need, top = waiting.pop()
        for node in block:
            yield node, need, top
            if not hasattr(node, "body") and not isinstance(node, ast.Match):
                continue
            inner = top and not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            waiting.append((getattr(node, "body", ()), min(need, _need_of_body(node)), inner))
            for field in ("orelse", "handlers", "cases", "finalbody"):
                waiting.append((getattr(node, field, ()), min(need, Need.CONDITIONAL), top))


def _need_of_body(node: ast.AST) -> Need:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return Need.ON_CALL
    if isinstance(node, ast.Try | ast.TryStar):
        # A handler that only raises again, with a better message, still says that the import is an extra.
        caught = any(not handler.type or _words(handler.type) & _FORGIVES for handler in node.handlers)
        return Need.OPTIONAL if caught else Need.ON_IMPORT
    if isinstance(node, ast.With):
        return Need.OPTIONAL if any(_words(item) & {"suppress", "raises"} for item in node.items) else Need.CONDITIONAL
    match getattr(node, "test", None):
        case ast.Name("TYPE_CHECKING") | ast.Attribute(_, "TYPE_CHECKING") | ast.Compare(ast.Name("__name__")):
            return Need.OPTIONAL
    return Need.ON_IMPORT if isinstance(node, ast.ClassDef) else Need.CONDITIONAL


def _words(node: ast.AST) -> set[object]:
    """The names, attributes and constants in an expression."""
    return {getattr(n, "id", None) or getattr(n, "attr", None) or getattr(n, "value", None) for n in ast.walk(node)}


def _absolute(module: str, level: int, package: list[str]) -> str:
    if level > len(package):
        return ""
    return ".".join(filter(None, [*(package[: len(package) - level + 1] if level else ()), module]))


def _imports(node: ast.AST, need: Need, package: list[str]) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        yield from (Import(alias.name, (), node.lineno, need) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and (module := _absolute(node.module or "", node.level, package)):
        yield Import(module, tuple(alias.name for alias in node.names if alias.name != "*"), node.lineno, need)


def _expressions(node: ast.AST) -> Iterator[ast.AST]:
    """Every node in the statement's own expressions, without the statements that it holds."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.expr | ast.withitem):
            yield from ast.walk(child)


def _import_calls(node: ast.AST, need: Need, package: list[str]) -> Iterator[Import]:
    for call in _expressions(node):
        match call:
            case ast.Call(ast.Name("import_module") | ast.Attribute(_, "import_module"), [ast.Constant(str(name)), *_]):
                if module := _absolute(name.lstrip("."), len(name) - len(name.lstrip(".")), package):
                    # It may stand in a lambda or a conditional expression.
                    yield Import(module, (), call.lineno, min(need, Need.ON_CALL))


def _files(node: ast.AST, need: Need) -> Iterator[NamedFile]:
    parts = list(_expressions(node))
    strings = sorted(
        (part.lineno, part.col_offset, part.value.strip("/"))
        for part in parts
        if isinstance(part, ast.Constant) and isinstance(part.value, str) and _FILE_NAME.fullmatch(part.value)
    )[:20]
    anchored = any(isinstance(part, ast.Name) and part.id == "__file__" for part in parts)
    for index, (line, _, text) in enumerate(strings):
        # A name with a suffix ends the path; what follows is a mode or an encoding.
        if _WITH_SUFFIX.search(text) or (anchored and index == len(strings) - 1):
            folders = [folder for _, _, folder in strings[:index] if not re.search(r"\w\.\w", folder)]
            yield NamedFile("/".join([*folders, text]), line, need, anchored and bool(_WITH_SUFFIX.search(text)))
            anchored = False


def _bound(node: ast.AST, package: list[str]) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Import | ast.ImportFrom):
        # `from . import x` in a package's __init__.py needs x, and does not make it.
        own = isinstance(node, ast.ImportFrom) and _absolute(node.module or "", node.level, package) == ".".join(
            package
        )
        yield from (a.asname or a.name.partition(".")[0] for a in node.names if a.asname or a.name == "*" or not own)
    elif not isinstance(node, ast.Expr):
        yield from (n.id for n in _expressions(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
