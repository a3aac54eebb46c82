"""How compile rules 1 and 2 rewrote a command. Only a replay of their records comes here, so nothing may change."""

from __future__ import annotations

import json
import os
import re
import shlex
import zlib
from collections.abc import Sequence
from pathlib import Path

from .additions import moved, with_standard
from .command import NVCC_VARIABLES, Command
from .files import WrapperSettings
from .flags import Role
from .sharing import with_common_flags

_COMPILE_FLAGS = ("-c", "--compile", "-dc", "--device-c")
_NOT_PLAIN = r"""(?x)(^|[,=\s"'])(-f(profile|auto-profile|plugin|test-coverage|dump|stack-usage|callgraph|module|time-
    |syntax-only|sanitize-\w+list|opt-info|save-opt)|--?coverage|-gsplit-dwarf|--?save-temps|--?keep
    |--?(source|src)-in-ptx|-Wa,-a)|=native\b|^(-x)?c(\+\+)?-header$|^-Winvalid-pch$"""
_ASKS_FOR_MORE = r"-(v|-verbose|###|-?dryrun|-?time|H|E|S|M|MM|MJ.*|P|-?ptx|-?cubin|-?fatbin|Wp,(?!-[DU]).*|o.+\.o)"


def rewritten(real: str, arguments: Sequence[str], settings: WrapperSettings) -> Command:
    """Returns the command that those rules ran."""
    words, is_nvcc = list(arguments), Path(real).name == "nvcc"
    if is_nvcc:
        words = _with_nvcc_flags(real, words, settings)
    if settings.min_cxx_standard:
        words = [with_standard(word, settings.min_cxx_standard) for word in words]
    words = [moved(word, settings.site, f"{settings.root}/site") for word in words]
    if settings.toolkit:
        words = [moved(word, f"{settings.root}/cuda", settings.toolkit) for word in words]
    command = Command.read(real, words)
    if not _compiles_one_file(command):
        return command
    words = with_common_flags(words, settings)
    if settings.on_host:
        words = _with_relative_paths(words, settings.root)
    if settings.seed and is_nvcc and not any("frandom-seed" in word for word in command.in_full().arguments):
        words.append(f"-frandom-seed={_seed(command.in_full(), settings)}")
    return Command.read(real, words)


def tried_without_bindings(command: Command, settings: WrapperSettings) -> bool:
    """Whether those rules looked if the command needs Python's bindings. Any other they ran whole, in effect."""
    if not settings.skip_bindings or not _compiles_one_file(command) or command.output == os.devnull:
        return False
    for option in command.in_full().options:
        if any(re.search(_NOT_PLAIN, word) for word in option.words):
            return False
        if option.role is not Role.TOOL_FLAGS and any(re.fullmatch(_ASKS_FOR_MORE, word) for word in option.words):
            return False
    return True


def _compiles_one_file(command: Command) -> bool:
    return len(command.sources) == 1 and any(flag in command.arguments for flag in _COMPILE_FLAGS)


def _with_nvcc_flags(real: str, arguments: list[str], settings: WrapperSettings) -> list[str]:
    before, after = (shlex.split(os.environ.pop(name, "")) for name in NVCC_VARIABLES)
    words = [*before, *arguments, *after]
    makes_code = any(word.endswith(".cu") or word in (*_COMPILE_FLAGS, "-dlink", "--device-link") for word in words)
    chosen = Command.read(real, words).in_full().has(Role.ARCHITECTURE)
    single = any(word.lstrip("-") in ("ptx", "cubin", "E") for word in words)
    if makes_code and not chosen and not single:
        return [*words, *settings.gencode]
    return words


def _with_relative_paths(arguments: list[str], root: str) -> list[str]:
    def relative(word: str) -> str:
        match = re.fullmatch(f"(-I|-isystem=?|)({re.escape(root)}/.*)", word)
        return match[1] + os.path.relpath(match[2]) if match else word

    os.environ["PWD"] = "/proc/self/cwd"
    return [relative(word) for word in arguments]


def _seed(command: Command, settings: WrapperSettings) -> int:
    words = command.arguments
    linked = any(re.fullmatch("-dc|--device-c|-rdc.*|--relocatable-device-code.*", word) for word in words)
    macros = ["".join(option.words) for option in command.options if option.name == "-D"]
    source = os.path.relpath(command.sources[0], f"{settings.root}/source")
    return zlib.crc32(json.dumps([source, Path(command.output).name, linked and macros]).encode()) >> 1 or 1
