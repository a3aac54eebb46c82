"""The wrapper in front of gcc, nvcc and ld. It gives every Python the same command, and records what was made."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from .command import COMPILE_FLAGS, option_files, output_of
from .files import COMPILES, LINKED, Compile, WrapperSettings

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C", ".cu")
_ARCHITECTURE_FLAG = re.compile(r"(-gencode|--generate-code|-arch|--gpu-architecture)(=.*)?")
_OLD_NAMES_OF_STANDARDS = {"98": 0, "03": 3, "0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "2c": 26}


def main() -> int:
    """Runs the compiler that the arguments name, after the path of compiler.json. Returns its exit code."""
    settings = WrapperSettings(**json.loads(Path(sys.argv[1]).read_text()))
    real, arguments = sys.argv[2], sys.argv[3:]
    os.environ["WHEELGRID_IN_COMPILER"] = "1"
    os.environ["PATH"] = os.environ.get("PATH", "").replace(f"{settings.root}/tools/bin:", "")
    if Path(real).name == "nvcc":
        arguments = _with_nvcc_flags(arguments, list(settings.gencode))
    if settings.min_cxx_standard:
        arguments = _with_standard(arguments, settings.min_cxx_standard)
    for old, new in settings.moves:
        arguments = [re.sub(f"{re.escape(old)}(?=/|$)", new.replace("\\", r"\\"), word) for word in arguments]
    sources = [word for word in arguments if word.endswith(_SOURCE_SUFFIXES) and not word.startswith("-")]
    names = [os.path.relpath(source, f"{settings.root}/source") for source in sources]
    words = arguments + option_files(arguments).split()
    compiles_only = any(flag in words for flag in COMPILE_FLAGS)
    entries = [Compile(name, None) for name in names]
    if len(sources) == 1 and any(flag in arguments for flag in COMPILE_FLAGS):
        arguments = _same_for_every_python(arguments, list(settings.python_flags), list(settings.common_flags))
        if not settings.fixed_root:
            arguments = _with_relative_paths(arguments, settings.root)
        if settings.seed and Path(real).name == "nvcc" and not any("frandom-seed" in word for word in words):
            arguments.append(f"-frandom-seed={_seed(names[0], output_of(arguments, sources[0]), words)}")
        # Links are most calls of the wrapper, and need none of this.
        from .object_cache import Compilation

        source = next(word for word in arguments if os.path.abspath(word) == os.path.abspath(sources[0]))  # noqa: PTH100
        compilation = Compilation(real, arguments, source, settings)
        exit_code, entries = compilation.run(), [compilation.entry]
    else:
        # make's job server reaches the linker through open files.
        exit_code = subprocess.call([real, *arguments], close_fds=False)
        if not exit_code and not compiles_only:
            _keep_binary(words, Path(settings.root, LINKED))
    with Path(settings.root, COMPILES).open("a") as log:
        log.write("".join(json.dumps(entry._replace(native_flag=_native_flag(words))) + "\n" for entry in entries))
    if exit_code == -9:
        print(f"{Path(real).name}: Killed while compiling {' '.join(names) or 'a library'}", file=sys.stderr)
    return exit_code if exit_code >= 0 else 128 - exit_code


def _seed(source: str, output: str, words: list[str]) -> int:
    """Without one, a file with no external symbol gets nvcc's process id in its names. Linked ones must differ."""
    linked = any(re.fullmatch("-dc|--device-c|-rdc.*|--relocatable-device-code.*", word) for word in words)
    macros = [word + following * (word == "-D") for word, following in zip(words, [*words[1:], ""]) if word[:2] == "-D"]
    return zlib.crc32(json.dumps([source, Path(output).name, linked and macros]).encode()) >> 1 or 1


def _keep_binary(words: list[str], folder: Path) -> None:
    """A copy, since the build may remove the file, or put another in its place."""
    outputs = [following for flag, following in zip(words, words[1:]) if flag in ("-o", "--output-file", "--output")]
    outputs += [match[1] for word in words if (match := re.fullmatch(r"(?:-o=?|--output(?:-file)?=)(.+)", word))]
    for output in (Path(name.strip("'\"")) for name in outputs):
        with suppress(FileNotFoundError, NotADirectoryError):
            if output.is_file():
                shutil.copy(output, tempfile.mkdtemp(dir=folder))


def _native_flag(words: list[str]) -> str | None:
    """The last choice of a CPU counts. -mtune changes no instruction set."""
    chosen = dict(re.findall(r"(-march|-mcpu)=([\w.-]+)", " ".join(words)))
    return next((f"{flag}=native" for flag, cpu in chosen.items() if cpu == "native"), None)


def _with_standard(arguments: list[str], least: int) -> list[str]:
    def raised(match: re.Match[str]) -> str:
        return match[1] + (str(least) if int(_OLD_NAMES_OF_STANDARDS.get(match[2], match[2])) < least else match[2])

    standard = r"((?:-std=|^)(?:c|gnu)\+\+)([0-9][0-9]|0x|1[yz]|2[abc])\b(?![./])"
    return [re.sub(standard, raised, word) for word in arguments]


def _with_nvcc_flags(arguments: list[str], gencode: list[str]) -> list[str]:
    before, after = (shlex.split(os.environ.pop(f"NVCC_{end}_FLAGS", "")) for end in ("PREPEND", "APPEND"))
    arguments = [*before, *arguments, *after]
    makes_code = any(word.endswith(".cu") or word in (*COMPILE_FLAGS, "-dlink", "--device-link") for word in arguments)
    chosen = any(_ARCHITECTURE_FLAG.fullmatch(word) for word in arguments + option_files(arguments).split())
    # -ptx and the like take one architecture only.
    single = any(word.lstrip("-") in ("ptx", "cubin", "E") for word in arguments)
    return arguments + gencode if makes_code and not chosen and not single else arguments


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
