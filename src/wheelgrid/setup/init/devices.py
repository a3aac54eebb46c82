"""Guessing how many GPUs a test file may use. A spare GPU does no harm, so any sign of one counts."""

import ast
import re
from collections.abc import Iterable

from wheelgrid.base.imports import parse

_MENTIONS_GPU = re.compile(r"(?i)cuda|gpu|cupy|triton")
_FALLBACK = re.compile(r" if .*(is_available|is_compiled_with_cuda)\(\) else \S*'cpu'")
_CPU_IN_PATH = re.compile(r"(?i)(^|/)cpu(/|$)|[/_]cpu\.py$")
_GPU_IN_PATH = re.compile(r"(?i)(^|/|_)(gpu|cuda)s?(/|_|\.py)")
_SEVERAL_IN_PATH = re.compile(r"(?i)multi[_-]?(gpu|card|device)|(^|/)distributed/")
_COMMUNICATES = re.compile(r"(?i)nccl|init_process_group|init_parallel_env|torchrun|distributed\.(launch|spawn|run)\b")
# Each pattern finds a number, and this much more is the count of GPUs.
_COUNTS = {
    r"device_count\(\) (?:<|>=) ([2-8])\b": 0,
    r"device_count\(\) (?:<=|>) ([1-7])\b": 1,
    r"(?:'(?:cuda|gpu):|CUDAPlace\(|\.cuda\()([1-7])\b": 1,
}


def is_named_for_cpu(path: str) -> bool:
    """Returns whether the project itself says that the file needs no GPU."""
    return bool(_CPU_IN_PATH.search(path)) and not is_named_for_gpu(path)


def is_named_for_gpu(path: str) -> bool:
    """Returns whether the project itself says that the file needs one."""
    return bool(_GPU_IN_PATH.search(path) or _SEVERAL_IN_PATH.search(path))


def code_of(source: str) -> str:
    """Returns Python source with no comments, in one spelling."""
    try:
        return ast.unparse(parse(source))
    except RecursionError:
        return source


def gpus_for(path: str, code: str, helpers: Iterable[str]) -> int:
    """Returns the GPUs for a file, given its code and that of the helpers that it uses."""
    if is_named_for_cpu(path):
        return 0
    counts = [int(number) + more for pattern, more in _COUNTS.items() for number in re.findall(pattern, code)]
    if counts:
        return max(counts)
    if _SEVERAL_IN_PATH.search(path) or _COMMUNICATES.search(code):
        return 2
    if is_named_for_gpu(path) or any(_MENTIONS_GPU.search(text) for text in (code, *helpers)):
        return 1
    return 0


def falls_back(path: str, codes: Iterable[str]) -> bool:
    """Returns whether a GPU is mentioned only in choices such as `"cuda" if available() else "cpu"`."""
    mentions = [line for code in codes for line in code.splitlines() if _MENTIONS_GPU.search(line)]
    return bool(mentions) and not is_named_for_gpu(path) and all(map(_FALLBACK.search, mentions))


def has_test_functions(code: str) -> bool:
    """Returns whether pytest would find something in the file, which is otherwise a program."""
    return bool(re.search(r"(?m)^\s*(async )?def test|^class Test", code))
