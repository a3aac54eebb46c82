"""Compiling one file through ccache, with a complete key.

ccache alone would serve stale objects. It does not see NVCC_APPEND_FLAGS, a new header that hides an old one or that
__has_include finds, or code under another __CUDA_ARCH__ than the one `nvcc -E` picks. So the compiler lists the files
that it would read, and their contents join the key. That key is also a lock, so two cells never compile one thing.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .compiler_files import WrapperSettings

COMPILE_FLAGS = ("-c", "--compile", "-dc", "--device-c")
_DEPENDENCY_FLAGS = ("-MD", "-MMD", "-MP", "--generate-dependencies-with-compile")
_OUTPUT_FLAGS = ("-o", "--output-file", "-MF", "-MT", "-MQ", "--dependency-output", "--dependency-target-name")
_OPTION_FILE_FLAGS = ("--options-file", "-optf")
_INCLUDE_FLAG = re.compile(r"(?:-I|-isystem|-iquote|-idirafter|--(?:system-)?include(?:-path|-directory))=?(.*)")
_INCLUDE_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_NVCC_VARIABLES = ("NVCC_CCBIN", "INCLUDES", "SYSTEM_INCLUDES", "CUDAFE_FLAGS", "NVVM_FLAGS", "PTXAS_FLAGS")
# The compiler does not list a file that only the assembler opens.
_ASSEMBLER_READS = re.compile(rb'\.inc(?:bin\b|lude\s*\\")')
# Also matches a library's own name for it, such as FMT_HAS_INCLUDE. With no group, a macro names the header.
_HAS_INCLUDE = re.compile(rb'(?:_has_include|_HAS_INCLUDE|_has_embed)\w*\s*\(\s*(?:[<"]([^>"\n\0]+)[>"])?')


def compile_file(real: str, arguments: list[str], settings: WrapperSettings) -> tuple[int, bool]:
    """Returns the compiler's exit code, and whether the object came from the cache."""
    inputs = _inputs(real, arguments, settings.root) if settings.ccache else None
    if inputs is None:
        return subprocess.call([real, *arguments]), False
    arguments = _without_unused(arguments, inputs, settings)
    return _through_ccache(real, arguments, _key(real, arguments, inputs, settings), settings)


def option_files(arguments: list[str]) -> str:
    """Returns the text of the files that hold further arguments."""
    names = [word[1:] for word in arguments if word.startswith("@")]
    names += [name for flag, name in zip(arguments, arguments[1:]) if flag in _OPTION_FILE_FLAGS]
    return " ".join(Path(name).read_text(errors="replace") for name in names if os.path.isfile(name))  # noqa: PTH113


def _without_outputs(arguments: list[str]) -> list[str]:
    kept, words = [], iter(arguments)
    for word in words:
        if word in _OUTPUT_FLAGS:
            next(words, None)
        elif word not in _DEPENDENCY_FLAGS and not word.startswith(("-Wp,-M", "-MF", "--output-file=")):
            kept.append(word)
    return kept


def _inputs(real: str, arguments: list[str], root: str) -> dict[str, bytes] | None:
    """Contents by name. None where they cannot be told; the compiler then runs uncached, and reports any error."""
    words = [*_without_outputs(arguments), *option_files(arguments).replace('"', "").split()]
    if any(re.match(r"-o.*\.o$|-fprofile-use|-fplugin|.*=native\b", word) for word in words):
        return None
    scan = ["-rdc=true" if word in ("-dc", "--device-c") else word for word in _without_outputs(arguments)]
    command = [real, *(word for word in scan if word not in COMPILE_FLAGS)]
    listed = subprocess.run([*command, "-M"], capture_output=True)
    rule = os.fsdecode(listed.stdout).replace("\\\n", " ").partition(":")[2]
    names = [re.sub(r"\\([ #])", r"\1", name) for name in re.findall(r"(?:\\ |\S)+", rule)]
    if listed.returncode or not names or not all(map(os.path.isfile, names)):
        return None
    contents = {name: Path(name).read_bytes() for name in names}
    if any(map(_ASSEMBLER_READS.search, contents.values())):
        return None
    # The first name is the source file's, and macros from the command line count as its own.
    texts = [*contents.items(), (names[0], os.fsencode(" ".join(words)))]
    probes = [(name, probe) for name, text in texts for probe in _probes_in(text)]
    # A macro may ask on behalf of any file that uses it, and a name in quotes is looked for beside that file.
    own = {name: str(Path(name).parent) for name in contents if os.path.abspath(name).startswith(f"{root}/source/")}  # noqa: PTH100
    folders = dict.fromkeys([*own.values(), *_include_folders(words), "/usr/local/include", "/usr/include"])
    others = [
        str(Path(folder, probe)) for name, probe in probes if probe for folder in (str(Path(name).parent), *folders)
    ]
    # Such as -specs=FILE, or nvcc's -ccbin.
    others += [re.split("[=@]", word)[-1] for word in words]
    # nvcc looks for gcc on the PATH, and gcc for its assembler.
    others += filter(None, map(shutil.which, ("gcc", "as")))
    contents.update((name, Path(name).read_bytes()) for name in filter(os.path.isfile, dict.fromkeys(others)))
    if any(not probe and name in own for name, probe in probes):
        expanded = subprocess.run([*command, "-E"], capture_output=True)
        if expanded.returncode:
            return None
        contents["<preprocessed>"] = re.sub(rb"(?m)^# [0-9].*", b"", expanded.stdout)
    return contents


def _probes_in(text: bytes) -> list[str]:
    """The headers that a file asks after without reading them, with "" for one that a macro names."""
    asks = b"_has_include" in text or b"_HAS_INCLUDE" in text or b"_has_embed" in text
    return [os.fsdecode(name) for name in _HAS_INCLUDE.findall(text)] if asks else []


def _include_folders(words: list[str]) -> Iterator[str]:
    for word, following in zip(words, [*words[1:], ""]):
        if flag := _INCLUDE_FLAG.fullmatch(word):
            yield from (flag[1] or following).split(",")
    for name in filter(os.environ.get, _INCLUDE_VARIABLES):
        yield from (folder or "." for folder in os.environ[name].split(":"))


def _without_unused(arguments: list[str], headers: dict[str, bytes], settings: WrapperSettings) -> list[str]:
    """Python's include folders differ from cell to cell, and most files take nothing from them."""
    read = [os.path.abspath(header) for header in headers]  # noqa: PTH100
    unused = [f for f in settings.python_includes if not any(header.startswith(f"{f}/") for header in read)]
    kept: list[str] = []
    for word in arguments:
        follows_flag = kept[-1:] in (["-I"], ["-isystem"])
        if (follows_flag or word.startswith("-I")) and os.path.abspath(word.removeprefix("-I")) in unused:  # noqa: PTH100
            kept = kept[:-1] if follows_flag else kept
        else:
            kept.append(word)
    return kept


def _key(real: str, arguments: list[str], inputs: dict[str, bytes], settings: WrapperSettings) -> str:
    # A small compiler may be a script that the image's digest does not cover, and that reads variables.
    size = Path(real).stat().st_size
    program = Path(real).read_bytes() if size < 1 << 20 else b""
    read = re.findall(r"\$\{?(\w+)", os.fsdecode(program)) if program.startswith(b"#!") else []
    variables = [os.environ.get(name) for name in (*_NVCC_VARIABLES, *read)]
    context = [settings.identity, size, variables, os.path.relpath(".", settings.root), _named_output(real, arguments)]
    digest = hashlib.sha256(json.dumps([context, _without_outputs(arguments), option_files(arguments)]).encode())
    for name, content in {**inputs, "<compiler>": program}.items():
        digest.update(os.fsencode(name.replace(settings.root, "")))
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()


def _named_output(real: str, arguments: list[str]) -> list[str]:
    """nvcc writes an object's name into it, and with -g its folder too."""
    if Path(real).name != "nvcc":
        return []
    outputs = re.findall(r"(?:^|\0)(?:-o|--output-file)[\0=]([^\0]+)", "\0".join(arguments))
    debug = any(re.search(r"(^|[,= ])(-g(gdb)?[1-3]?|--debug)($|[, ])", word) for word in arguments)
    return outputs if debug else [Path(output).name for output in outputs]


def _through_ccache(real: str, arguments: list[str], key: str, settings: WrapperSettings) -> tuple[int, bool]:
    root = settings.root
    with tempfile.TemporaryDirectory() as scratch:
        remotes = [f"file:{root}/{name}" for name in settings.remotes]
        env = {name: value for name, value in os.environ.items() if not name.startswith("CCACHE_")}
        env.update(
            CCACHE_DIR=f"{root}/objects",
            CCACHE_TEMPDIR=scratch,
            CCACHE_CONFIGPATH=os.devnull,
            CCACHE_MAXSIZE="0",  # wheelgrid gc trims it
            CCACHE_COMPILERCHECK=f"string:{key}",
            CCACHE_DEPEND="1",
            CCACHE_NOHASHDIR="1",
            CCACHE_NOINODECACHE="1",
            CCACHE_SLOPPINESS="include_file_ctime,include_file_mtime",
            CCACHE_STATSLOG=f"{scratch}/statistics",
            CCACHE_REMOTE_STORAGE=" ".join(remotes),
            CCACHE_RESHARE="1",
        )
        # With a dependency file, ccache need not run the preprocessor again.
        if not any(flag in arguments for flag in _DEPENDENCY_FLAGS):
            arguments = [*arguments, "-MD", "-MF", f"{scratch}/dependencies"]
        # One byte of one file stands for each key, so no lock files pile up.
        with Path(root, "objects/compiling").open("a") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX, 1, int(key[:15], 16))
            exit_code = subprocess.call([str(settings.ccache), real, *arguments], env=env)
        statistics = Path(scratch, "statistics")
        return exit_code, statistics.exists() and "_cache_hit" in statistics.read_text(errors="replace")
