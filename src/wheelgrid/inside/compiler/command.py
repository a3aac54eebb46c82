"""What the arguments of gcc, clang or nvcc say."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

COMPILE_FLAGS = ("-c", "--compile", "-dc", "--device-c")
_OUTPUT_FLAGS = ("-o", "--output-file")
_DEPENDENCY_FLAGS = ("-MD", "-MMD", "--generate-dependencies-with-compile")
_DEPENDENCY_FILE_FLAGS = ("-MF", "--dependency-output")
_DEPENDENCY_TARGET_FLAGS = ("-MT", "-MQ", "--dependency-target-name")
_OPTION_FILE_FLAGS = ("--options-file", "-optf")
# The command asks for something else than an object, or has inputs or outputs that it does not name.
_NOT_PLAIN = re.compile(
    r"""(^|[,=\s"'])(-f(profile|auto-profile|plugin|test-coverage|dump|stack-usage|callgraph|module|time-|syntax-only
    |sanitize-\w+list|opt-info|save-opt)|--?coverage|-gsplit-dwarf|--?save-temps|--?keep|--?(source|src)-in-ptx|-Wa,-a)
    |=native\b|^(-x)?c(\+\+)?-header$""",
    re.VERBOSE,
)
_ASKS_FOR_MORE = re.compile(r"-(v|-verbose|###|-?dryrun|-?time|H|E|S|M|MM|MJ.*|P|-?ptx|-?cubin|-?fatbin|Wp,.*|o.+\.o)")


def option_files(arguments: Sequence[str]) -> str:
    """Returns the text of the files that hold further arguments."""
    names = [word[1:] for word in arguments if word.startswith("@")] + _values(arguments, _OPTION_FILE_FLAGS)
    return " ".join(Path(name).read_text(errors="replace") for name in names if os.path.isfile(name))  # noqa: PTH113


def is_plain(arguments: Sequence[str]) -> bool:
    """Whether all that the command makes is an object and its dependency file."""
    further = option_files(arguments).replace('"', "").split()
    words = [*arguments, *further]
    # In "-Xptxas -v" the flag is another program's, and "-Wp,-D" only defines a macro.
    own = [w for before, w in zip(["", *words], words) if not re.match(r"-X(ptxas|fatbin)|--ptxas-options$", before)]
    return not (
        any(map(_NOT_PLAIN.search, words))
        or any(_ASKS_FOR_MORE.fullmatch(word) and not re.match("-Wp,-[DU]", word) for word in own)
        or {*_OUTPUT_FLAGS, *_DEPENDENCY_FLAGS}.intersection(further)
    )


def output_of(arguments: Sequence[str], source: str) -> str:
    """The path of the object."""
    return [f"{Path(source).stem}.o", *_values(arguments, _OUTPUT_FLAGS)][-1]


def without_dependency_flags(arguments: Sequence[str]) -> list[str]:
    """The arguments, less those that ask for a dependency file."""
    kept = without(arguments, (*_DEPENDENCY_FILE_FLAGS, *_DEPENDENCY_TARGET_FLAGS))
    return [word for word in kept if word not in (*_DEPENDENCY_FLAGS, "-MP")]


def to_preprocess(arguments: Sequence[str], output: str) -> list[str]:
    """The arguments that leave the preprocessed source in `output`."""
    return [*(word for word in without(arguments, _OUTPUT_FLAGS) if word not in COMPILE_FLAGS), "-E", "-o", output]


def write_dependency_file(arguments: Sequence[str], output: str, files: Sequence[str]) -> None:
    """Writes the rule that make and ninja expect, if the command asks for one. The source is the first file."""
    if any(flag in arguments for flag in _DEPENDENCY_FLAGS):
        path = [str(Path(output).with_suffix(".d")), *_values(arguments, _DEPENDENCY_FILE_FLAGS)][-1]
        escaped = [re.sub(r"([ #])", r"\\\1", name).replace("$", "$$") for name in (output, *files)]
        targets = " ".join(_values(arguments, _DEPENDENCY_TARGET_FLAGS)) or escaped[0]
        phony = [f"{name}:\n" for name in escaped[2:] if "-MP" in arguments]
        Path(path).write_bytes(os.fsencode(" \\\n ".join([f"{targets}:", *escaped[1:]]) + "\n" + "".join(phony)))


def without(arguments: Sequence[str], flags: Sequence[str]) -> list[str]:
    """The arguments, less these flags and their values."""
    kept, words = [], iter(arguments)
    for word in words:
        if word in flags:
            next(words, None)
        elif _joined_value(word, flags) is None:
            kept.append(word)
    return kept


def without_unused(arguments: Sequence[str], folders: Iterable[str], files: Collection[str]) -> list[str]:
    """The arguments, less each of these include folders that none of the files lies in."""
    read = "\0" + "\0".join(map(os.path.abspath, files))
    unused = [folder for folder in folders if f"\0{folder}/" not in read]
    kept: list[str] = []
    for word in arguments:
        follows_flag = kept[-1:] in (["-I"], ["-isystem"])
        if (follows_flag or word.startswith("-I")) and os.path.abspath(word.removeprefix("-I")) in unused:  # noqa: PTH100
            kept = kept[:-1] if follows_flag else kept
        else:
            kept.append(word)
    return kept


def _values(arguments: Sequence[str], flags: Sequence[str]) -> list[str]:
    pairs = zip(["", *arguments], arguments)
    return list(filter(None, (word if before in flags else _joined_value(word, flags) for before, word in pairs)))


def _joined_value(word: str, flags: Sequence[str]) -> str | None:
    match = re.fullmatch(r"(-M[FTQ]|-t(?=[0-9]))=?(.+)|([\w-]+)=(.*)", word)
    return match[2] or match[4] if match and (match[1] or match[3]) in flags else None
