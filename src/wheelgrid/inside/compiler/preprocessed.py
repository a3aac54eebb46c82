"""A source file's real inputs, from running its preprocessors: for nvcc, one for the host and each architecture."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .command import option_files
from .files import WrapperSettings
from .python_bindings import Parts, cut
from .slots import Slots
from .steps import Step, Steps, in_build_folder
from .store import digest

_ENTERS = re.compile(rb'\n# 1 "(.*)" 1')
# The preprocessor does not see a file that only the assembler opens.
_ASSEMBLER_READS = re.compile(rb'\.inc(?:bin\b|lude\s*\\")')
_VARIABLES = ("NVVM_FLAGS", "PTXAS_FLAGS", "CUDAFE_FLAGS", "COMPILER_PATH", "GCC_EXEC_PREFIX")


class Text(NamedTuple):
    digest: str
    files: Sequence[str]
    parts: Parts | None
    # The preprocessor's warnings.
    output: bytes


class Preprocessed(NamedTuple):
    steps: Steps
    texts: Sequence[Text]
    # The digest of each file that was read, the source's first. Columns and comments reach warnings and debug data.
    files: Mapping[str, str]


def preprocess(steps: Steps, source: str, slots: Slots, settings: WrapperSettings) -> Preprocessed | None:
    """None if a preprocessor fails, or its text does not hold all the inputs."""

    def run(step: Step) -> Text | None:
        ran = slots.run("", ["/bin/sh", "-c", f"exec {step.command}"], steps.env, capture=True)
        text = b"" if ran.exit_code or not Path(step.writes[0]).is_file() else Path(step.writes[0]).read_bytes()
        if not text or _ASSEMBLER_READS.search(text):
            return None
        files = [re.sub(r"\\(.)", r"\1", os.fsdecode(name)) for name in dict.fromkeys(_ENTERS.findall(text))]
        return Text(digest(text), files, cut(text, settings.root) if settings.skip_bindings else None, ran.output)

    with ThreadPoolExecutor(settings.jobs) as threads:
        texts = [text for text in threads.map(run, steps.preprocessors) if text]
    if len(texts) < len(steps.preprocessors):
        return None
    return Preprocessed(steps, texts, digests_of([source, *(name for text in texts for name in text.files)]))


def describe_tools(real: str, arguments: Sequence[str], own: Sequence[str], settings: WrapperSettings) -> str:
    """A digest of what decides a step besides its command and its text. `own` are the source and the object."""
    # A small compiler may be a script that the image's digest does not cover, and that reads variables.
    size = Path(real).stat().st_size
    program = Path(real).read_bytes() if size < 1 << 20 else b""
    read = re.findall(r"\$\{?(\w+)", os.fsdecode(program)) if program.startswith(b"#!") else []
    variables = [os.environ.get(name) for name in (*_VARIABLES, *read)]
    # Such as -specs=FILE. nvcc looks for gcc on the PATH, and gcc for its assembler.
    words = [*arguments, *option_files(arguments).replace('"', "").split()]
    named = [*(re.split("[=@]", word)[-1] for word in words), *filter(None, map(shutil.which, ("gcc", "as")))]
    files = list(digests_of([_unwrapped(name, settings.root) for name in named if name not in own]).values())
    folder = None if in_build_folder(own[0]) else os.path.relpath(".", settings.root)
    return digest([settings.identity, size, digest(program), variables, files, folder])


def _unwrapped(name: str, root: str) -> str:
    """PyTorch gives nvcc $CC as its -ccbin. That is a wrapper, whose text names the cell's Python."""
    is_wrapper = os.path.isfile(name) and os.path.abspath(name).startswith(f"{root}/tools/")  # noqa: PTH100, PTH113
    real = re.search(r'\|\| exec (.*) "\$@"', Path(name).read_text(errors="replace")) if is_wrapper else None
    return shlex.split(real[1])[0] if real else name


def digests_of(names: Sequence[str]) -> dict[str, str]:
    """The digest of each of these that is a file."""
    return {name: digest(Path(name).read_bytes()) for name in filter(os.path.isfile, dict.fromkeys(names))}
