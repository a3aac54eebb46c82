"""Taking a compiler's command apart into steps. nvcc is only a driver, and `nvcc --dryrun` lists what it would run."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .command import to_preprocess, without, without_dependency_flags

_DEVICE_TOOLS = ("cudafe++", "cicc", "ptxas", "fatbinary")
# Their values only go into an #include of the output.
_NAMES_ONLY = {"cudafe++": "--stub_file_name", "cicc": "--include_file_name"}


class Step(NamedTuple):
    # Such as "cicc compute_90"; "" for a preprocessor.
    name: str
    # For the shell, as nvcc runs it.
    command: str
    reads: Sequence[str]
    writes: Sequence[str]


class Steps(NamedTuple):
    preprocessors: Sequence[Step]
    # In an order that works. The last writes the object.
    compilers: Sequence[Step]
    env: Mapping[str, str]
    temporaries: Sequence[str]
    # Whether the compilers read only what the preprocessors wrote, and not the sources.
    chained: bool
    in_build_folder: bool


def steps_of(real: str, arguments: Sequence[str], source: str, output: str) -> Steps | None:
    """None where the steps are not understood."""
    arguments = without_dependency_flags(arguments)
    is_cuda = source.endswith(".cu") or re.search(r"(^| )(-x[ =]?|--x[ =])(cu|cuda)( |$)", " ".join(arguments))
    if Path(real).name == "nvcc" and is_cuda:
        return _nvcc_steps(real, arguments, source, output)
    if is_cuda:
        return None
    text = f"{output}.preprocessed"
    preprocessor = Step("", shlex.join([real, *to_preprocess(arguments, text)]), [], [text])
    compiler = Step("host", shlex.join([real, *arguments]), [], [output])
    return Steps([preprocessor], [compiler], os.environ, [text], chained=False, in_build_folder=in_build_folder(source))


def in_build_folder(source: str) -> bool:
    """Whether the compiler runs apart from its source. Then its folder counts only for a step that writes it down."""
    return os.path.relpath(source).startswith("../")


def _nvcc_steps(real: str, arguments: Sequence[str], source: str, output: str) -> Steps | None:
    # The pool decides what runs at once.
    listed = subprocess.run([real, *without(arguments, ("-t", "--threads")), "--dryrun"], capture_output=True)
    env, commands, temporaries = dict(os.environ), [], []
    for line in os.fsdecode(listed.stderr).splitlines():
        if variable := re.fullmatch(r"#\$ (\w+)=(.*)", line):
            env[variable[1]] = variable[2]
        elif line.startswith("#$ rm "):
            temporaries.append(line[6:])
        elif line.startswith("#$ "):
            commands.append(line[3:])
        elif not re.match(r"nvcc warning|\s*$", line):
            return None
    # Other names hold nvcc's process id.
    if listed.returncode or not all(Path(name).name.startswith(Path(output).stem) for name in temporaries):
        return None
    steps: list[Step] = []
    for command in commands:
        written = {name for step in steps for name in step.writes}
        if not (step := _step(command, {*temporaries, output}, written, output)):
            return None
        steps.append(step)
    preprocessors, compilers = [step for step in steps if not step.name], [step for step in steps if step.name]
    if not preprocessors or [step for step in steps if step.name == "host"] != steps[-1:]:
        return None
    return Steps(preprocessors, compilers, env, temporaries, chained=True, in_build_folder=in_build_folder(source))


def _step(command: str, files: set[str], written: set[str], output: str) -> Step | None:
    try:
        words = shlex.split(command)
    except ValueError:
        return None
    program = Path(words[0]).name
    values = [word for before, word in zip(words, words[1:]) if before != _NAMES_ONLY.get(program)]
    named = list(dict.fromkeys(name for word in values for name in (word, word.rpartition("=")[2]) if name in files))
    reads, writes = [name for name in named if name in written], [name for name in named if name not in written]
    if program in _DEVICE_TOOLS and reads and writes:
        arch = re.search(r" -arch[ =](\w+)", command)
        return Step(f"{program} {arch[1]}" if arch else program, command, reads, writes)
    if "-E" in words and not reads and len(writes) == 1 and writes[0].endswith(".ii"):
        return Step("", command, reads, writes)
    if "-c" in words and writes == [output] and len(reads) == 1:
        stub = f"{reads[0].removesuffix('.cpp')}.stub.c"
        included = sorted(name for name in written if name == stub or name.endswith(".fatbin.c"))
        return Step("host", command, [*reads, *included], writes) if len(included) == 2 else None
    return None
