"""Guessing from a test file's code which of its tests need a GPU. Nothing is run."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

_USES_GPU = re.compile(
    r"(?i)(?<!version)\.(cuda|gpu)\b(?!\.(manual_seed|empty_cache))|['\"](cuda|gpu)(:[\w{}]*)?['\"]|CUDAPlace"
)
_ASKS_FOR_GPU = re.compile(r"is_available\(|is_compiled_with_cuda\(|device_count\(|[=!]= '(cuda|gpu)'")
_NAMES_CPU = re.compile(r"(?i)'cpu'|CPUPlace")
_GPU_IN_PATH = re.compile(r"(?i)(^|/|_)(gpu|cuda)s?(/|_|\.py)")
_SEVERAL_IN_PATH = re.compile(r"(?i)multi_?(gpu|card|device)")
# Each pattern finds a number, and this much more is the count of GPUs.
_COUNTS = {
    r"device_count\(\) (?:<|>=) ([2-8])\b": 0,
    r"device_count\(\) (?:<=|>) ([1-7])\b": 1,
    r"(?:'(?:cuda|gpu):|CUDAPlace\(|\.cuda\()([1-7])\b": 1,
}
_Function = ast.FunctionDef | ast.AsyncFunctionDef
# The code that defines each name.
Definitions = Mapping[str, list[str]]


@dataclass(frozen=True)
class TestCase:
    # FILE::NAME, or only the file for a script that has no test functions.
    id: str
    can_use_gpu: bool
    runs_without_gpu: bool
    # How many GPUs it asks for, if it uses any.
    gpus: int
    # Whether it fails, and does not skip, when it has too few.
    insists: bool


def definitions_in(modules: Iterable[ast.Module]) -> Definitions:
    """Returns the code behind each name that the modules define. "" holds what applies to every test."""
    found = defaultdict(list)
    for node in (node for module in modules for node in module.body):
        code = ast.unparse(node)
        if isinstance(node, _Function):
            found["" if "autouse=True" in code else node.name].append(code)
        elif isinstance(node, ast.ClassDef):
            for method in (item for item in node.body if isinstance(item, _Function)):
                found[method.name].append(ast.unparse(method))
        elif not isinstance(node, ast.Import | ast.ImportFrom) and not code.startswith("if __name__"):
            names = re.findall(r"(?m)^\s*(\w+)(?::.*)?(?: \+?= |\.append\(|\.extend\()", code)
            for name in names if names and not re.search(r"pytestmark|\.cuda\(|device='cuda", code) else [""]:
                found[name].append(code)
    return found


def cases_in(path: str, module: ast.Module, shared: Definitions) -> list[TestCase]:
    """Returns a file's tests. `shared` is what conftest.py and other helpers define."""
    own = definitions_in([module])
    known = {**shared, **own}
    everywhere = "\n".join(own.get("", ()))
    tests = dict(_tests_in(module))
    if not tests:
        script = "\n".join(ast.unparse(node) for node in module.body)
        case = _judge(path, script, known)
        # A script that skips looks like one that passed.
        return [TestCase(path, case.can_use_gpu, not case.can_use_gpu, case.gpus, insists=case.can_use_gpu)]
    return [_judge(f"{path}::{name}", f"{everywhere}\n{code}", known) for name, code in tests.items()]


def _tests_in(module: ast.Module) -> Iterator[tuple[str, str]]:
    for node in module.body:
        if isinstance(node, _Function) and node.name.startswith("test"):
            yield node.name, ast.unparse(node)
        elif isinstance(node, ast.ClassDef) and (
            node.name.startswith("Test") or any("Test" in ast.unparse(base) for base in node.bases)
        ):
            methods = [item for item in node.body if isinstance(item, _Function)]
            set_up = [i for i in node.body if not isinstance(i, _Function) or i.name.lower().startswith("setup")]
            context = "\n".join(map(ast.unparse, [*node.decorator_list, *set_up]))
            tests = [method for method in methods if method.name.startswith("test")]
            yield from ((f"{node.name}::{method.name}", f"{context}\n{ast.unparse(method)}") for method in tests)
            # Its tests are inherited.
            if not tests and node.bases and node.name.startswith("Test"):
                yield node.name, ast.unparse(node)


def _judge(test_id: str, code: str, known: Definitions) -> TestCase:
    pieces, seen = [code], set[str]()
    for piece in pieces:
        names = set(re.findall(r"\w+", piece)) - seen
        seen |= names
        pieces += [definition for name in names for definition in known.get(name, ())]
    whole, path = "\n".join(pieces), test_id.partition("::")[0]
    asks = bool(_ASKS_FOR_GPU.search(whole))
    skips = asks and any("skip" in piece.lower() for piece in pieces)
    unguarded = any(_USES_GPU.search(piece) and not _ASKS_FOR_GPU.search(piece) for piece in pieces)
    unguarded = unguarded or bool(_GPU_IN_PATH.search(path) and not asks)
    insists = unguarded and not skips and not _ASKS_FOR_GPU.search(code)
    counts = [int(number) + more for pattern, more in _COUNTS.items() for number in re.findall(pattern, whole)]
    gpus = max(counts, default=2 if _SEVERAL_IN_PATH.search(path) else 1)
    runs = not insists and gpus == 1 and (not skips or bool(_NAMES_CPU.search(whole)))
    return TestCase(test_id, asks or unguarded, runs, gpus, insists)
