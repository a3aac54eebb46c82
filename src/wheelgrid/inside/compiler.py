"""The wrapper in front of gcc and nvcc: the same command for every Python, and ccache with a complete key.

ccache alone would serve stale objects. It does not see NVCC_APPEND_FLAGS, a new header that hides an old one,
or code under another __CUDA_ARCH__ than the one `nvcc -E` picks. So the compiler lists the files that it
would read, and their contents join the key. That key is also a lock, so two cells never compile one thing.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C", ".cu")
_COMPILE = ("-c", "--compile", "-dc", "--device-c")
_ARCHITECTURE_FLAG = re.compile(r"(-gencode|--generate-code|-arch|--gpu-architecture)(=.*)?")
_DEPENDENCY_FLAGS = ("-MD", "-MMD", "-MP", "--generate-dependencies-with-compile")
_OUTPUT_FLAGS = ("-o", "--output-file", "-MF", "-MT", "-MQ", "--dependency-output", "--dependency-target-name")
_OPTION_FILE_FLAGS = ("--options-file", "-optf")
# The compiler does not list a file that only the assembler opens.
_ASSEMBLER_READS = re.compile(rb'\.inc(?:bin\b|lude\s*\\")')


def main() -> int:
    settings = json.loads(Path(sys.argv[1]).read_text())
    real, arguments = sys.argv[2], sys.argv[3:]
    os.environ["WHEELGRID_IN_COMPILER"] = "1"
    os.environ["PATH"] = os.environ.get("PATH", "").replace(f"{settings['root']}/tools/bin:", "")
    if Path(real).name == "nvcc":
        arguments = _with_nvcc_flags(arguments, settings["gencode"])
    for old, new in settings["moves"]:
        arguments = [re.sub(f"{re.escape(old)}(?=/|$)", new.replace("\\", r"\\"), word) for word in arguments]
    sources = [word for word in arguments if word.endswith(_SOURCE_SUFFIXES) and not word.startswith("-")]
    if len(sources) != 1 or not any(flag in arguments for flag in _COMPILE):
        os.execv(real, [real, *arguments])
    arguments = _same_for_every_python(arguments, settings["python_flags"], settings["common_flags"])
    if not settings["fixed_root"]:
        arguments = _with_relative_paths(arguments, settings["root"])
    headers = _files_read(real, arguments) if settings["ccache"] else None
    if headers is None:
        exit_code, cached = subprocess.call([real, *arguments]), False
    else:
        exit_code, cached = _through_ccache(real, _without_unused(arguments, headers, settings), headers, settings)
    name = os.path.relpath(sources[0], f"{settings['root']}/source")
    with Path(settings["root"], "compiles.jsonl").open("a") as log:
        log.write(json.dumps({"source": name, "cached": cached}) + "\n")
    if exit_code == -9:
        print(f"{Path(real).name}: Killed while compiling {name}", file=sys.stderr)
    return exit_code if exit_code >= 0 else 128 - exit_code


def _with_nvcc_flags(arguments: list[str], gencode: list[str]) -> list[str]:
    before, after = (shlex.split(os.environ.pop(f"NVCC_{end}_FLAGS", "")) for end in ("PREPEND", "APPEND"))
    arguments = [*before, *arguments, *after]
    makes_code = any(word.endswith(".cu") or word in (*_COMPILE, "-dlink", "--device-link") for word in arguments)
    chosen = any(_ARCHITECTURE_FLAG.fullmatch(word) for word in arguments + _option_files(arguments).split())
    # -ptx and the like take one architecture only.
    single = any(word.lstrip("-") in ("ptx", "cubin", "E") for word in arguments)
    return arguments + gencode if makes_code and not chosen and not single else arguments


def _option_files(arguments: list[str]) -> str:
    names = [word[1:] for word in arguments if word.startswith("@")]
    names += [name for flag, name in zip(arguments, arguments[1:]) if flag in _OPTION_FILE_FLAGS]
    return " ".join(Path(name).read_text(errors="replace") for name in names if Path(name).is_file())


def _same_for_every_python(arguments: list[str], own: list[str], common: list[str]) -> list[str]:
    """setuptools passes on the flags that Python itself was built with. Under -Werror each of them may matter."""
    if own and not any(word.startswith("-Werror") for word in arguments if word not in own):
        for start in range(len(arguments)):
            if arguments[start : start + len(own)] == own:
                return [*arguments[:start], *common, *arguments[start + len(own) :]]
    return arguments


def _with_relative_paths(arguments: list[str], root: str) -> list[str]:
    """On the host each cell has another work folder, which must reach neither the key nor the object."""

    def relative(word: str) -> str:
        match = re.fullmatch(f"(-I|-isystem=?|)({re.escape(root)}/.*)", word)
        return match[1] + os.path.relpath(match[2]) if match else word

    # Compilers write $PWD into debug information if it leads to the working directory.
    os.environ["PWD"] = "/proc/self/cwd"
    return [relative(word) for word in arguments]


def _without_outputs(arguments: list[str]) -> list[str]:
    kept, words = [], iter(arguments)
    for word in words:
        if word in _OUTPUT_FLAGS:
            next(words, None)
        elif word not in _DEPENDENCY_FLAGS and not word.startswith(("-Wp,-M", "-MF", "--output-file=")):
            kept.append(word)
    return kept


def _files_read(real: str, arguments: list[str]) -> dict[str, bytes] | None:
    """Contents by name. None where they cannot be told; the compiler then runs uncached, and reports any error."""
    if any(re.match(r"-o.*\.o$|-fprofile-use|-fplugin|-m(arch|cpu|tune)=native|.*=native$", w) for w in arguments):
        return None
    scan = ["-rdc=true" if word in ("-dc", "--device-c") else word for word in _without_outputs(arguments)]
    listed = subprocess.run([real, *(word for word in scan if word not in _COMPILE), "-M"], capture_output=True)
    rule = os.fsdecode(listed.stdout).replace("\\\n", " ").partition(":")[2]
    names = [re.sub(r"\\([ #])", r"\1", name) for name in re.findall(r"(?:\\ |\S)+", rule)]
    if listed.returncode or not names or not all(map(os.path.isfile, names)):
        return None
    contents = {name: Path(name).read_bytes() for name in names}
    return None if any(map(_ASSEMBLER_READS.search, contents.values())) else contents


def _without_unused(arguments: list[str], headers: dict[str, bytes], settings: dict[str, Any]) -> list[str]:
    """Python's include folders differ from cell to cell, and most files take nothing from them."""
    read = [os.path.abspath(header) for header in headers]  # noqa: PTH100
    unused = [f for f in settings["python_includes"] if not any(header.startswith(f"{f}/") for header in read)]
    kept: list[str] = []
    for word in arguments:
        follows_flag = kept[-1:] in (["-I"], ["-isystem"])
        if (follows_flag or word.startswith("-I")) and os.path.abspath(word.removeprefix("-I")) in unused:  # noqa: PTH100
            kept = kept[:-1] if follows_flag else kept
        else:
            kept.append(word)
    return kept


def _key(real: str, arguments: list[str], headers: dict[str, bytes], settings: dict[str, Any]) -> str:
    # A small compiler may be a script that the image's digest does not cover.
    size = Path(real).stat().st_size
    context = [settings["identity"], size, os.environ.get("NVCC_CCBIN"), os.path.relpath(".", settings["root"])]
    digest = hashlib.sha256(json.dumps([context, _without_outputs(arguments), _option_files(arguments)]).encode())
    for name, content in {**headers, **({real: Path(real).read_bytes()} if size < 1 << 20 else {})}.items():
        digest.update(os.fsencode(name.replace(settings["root"], "")))
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()


def _through_ccache(
    real: str, arguments: list[str], headers: dict[str, bytes], settings: dict[str, Any]
) -> tuple[int, bool]:
    root, key = settings["root"], _key(real, arguments, headers, settings)
    with tempfile.TemporaryDirectory() as scratch:
        remotes = [f"file:{root}/{name}" for name in settings["remotes"]]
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
            exit_code = subprocess.call([settings["ccache"], real, *arguments], env=env)
        statistics = Path(scratch, "statistics")
        return exit_code, statistics.exists() and "_cache_hit" in statistics.read_text(errors="replace")


if __name__ == "__main__":
    sys.exit(main())
