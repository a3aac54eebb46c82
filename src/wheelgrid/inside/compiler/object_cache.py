"""Compiling one file, or taking its object from the cache. A key is made of real inputs only, and is also a lock."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from . import python_bindings
from .command import is_plain, output_of, without_unused, write_dependency_file
from .files import Compile, WrapperSettings
from .manifest import Manifest
from .preprocessed import Preprocessed, describe_tools, digests_of, preprocess
from .python_bindings import Parts
from .slots import Slots
from .step_runner import DETAILS, run_steps, spelled
from .steps import Steps, steps_of
from .store import Store, digest

# As gcc, clang and nvcc report a mistake in the source. Anything else, such as a kill, says nothing about it.
_SOURCE_ERROR = re.compile(rb"(:[0-9]+|\([0-9]+\)): (fatal |catastrophic )?error")
_MACHINE_ERROR = re.compile(rb"No space left|quota exceeded|[Oo]ut of memory|Cannot allocate")


class _Made(NamedTuple):
    exit_code: int
    output: bytes
    # One of them holds the object.
    keys: Sequence[str]


class Compilation:
    """One command that compiles one source file. `entry` says what became of it."""

    def __init__(self, real: str, arguments: Sequence[str], source: str, settings: WrapperSettings) -> None:
        self._real, self._arguments, self._source, self._settings = real, arguments, source, settings
        self._root, self._output = settings.root, output_of(arguments, source)
        self.entry = Compile(os.path.relpath(source, f"{self._root}/source"), cached=False)
        self._store, self._slots = Store(self._root), Slots(settings, self.entry.source)
        self._tools = describe_tools(real, arguments, (source, self._output), settings)

    def run(self) -> int:
        """Leaves the object, and returns the compiler's exit code."""
        if made := is_plain(self._arguments) and self._output != os.devnull and self._by_steps():
            sys.stderr.buffer.write(made.output)
            exit_code = made.exit_code
        else:
            self.entry = self.entry._replace(missed_because="this command is not cached")
            exit_code = self._slots.run("whole", [self._real, *self._arguments], capture=False).exit_code
        self.entry = self.entry._replace(seconds=round(self._slots.seconds, 2), peak_memory=self._slots.peak_memory)
        return exit_code

    def _by_steps(self) -> _Made | None:
        if not (steps := steps_of(self._real, self._arguments, self._source, self._output)):
            return None
        manifest = (
            Manifest(steps, self._source, self._tools, self._store, self._settings) if self._store.enabled else None
        )
        if (known := manifest and manifest.find()) and (made := self._restore(known.object_keys)):
            write_dependency_file(self._arguments, self._output, known.files)
            self.entry = self.entry._replace(without_bindings=known.without_bindings)
            return made
        with self._preprocessed(steps) as written:
            if not written:
                return None
            write_dependency_file(self._arguments, self._output, list(written.files))
            observed = manifest and manifest.observe(written.files)
            made = self._from_text(written)
        if manifest and observed and made and not made.exit_code:
            manifest.record(observed, made.keys, without_bindings=self.entry.without_bindings)
        return made

    def _from_text(self, written: Preprocessed) -> _Made | None:
        parts = [text.parts for text in written.texts if text.parts]
        # A precompiled header, which CMake uses with this flag, holds the real bindings.
        if len(parts) < len(written.texts) or "-Winvalid-pch" in self._arguments:
            return self._object_of(written)
        if made := self._without_bindings(written, parts):
            self.entry = self.entry._replace(without_bindings=True)
            return made
        # The trial has written over the preprocessed files.
        with self._preprocessed(written.steps) as again:
            return self._object_of(again) if again else None

    @contextmanager
    def _preprocessed(self, steps: Steps | None) -> Iterator[Preprocessed | None]:
        try:
            yield preprocess(steps, self._source, self._slots, self._settings) if steps else None
        finally:
            for name in steps.temporaries if steps else ():
                Path(name).unlink(missing_ok=True)

    def _object_of(self, source: Preprocessed) -> _Made:
        keys, inputs = self._keys(source, [text.digest for text in source.texts], source.files)
        with self._store.making(keys[0]):
            return self._restore(keys) or self._compile(source, keys, inputs)

    def _without_bindings(self, written: Preprocessed, parts: Sequence[Parts]) -> _Made | None:
        """None if the file needs them."""
        root, pythons = self._root, {name for part in parts for name in part.pythons}
        files = {name: content for name, content in written.files.items() if name not in pythons}
        # Under the first lies the outcome of an earlier trial, which saves the next Python a second preprocessing.
        trials, _ = self._keys(written, {"trial": [python_bindings.independent_part(p, root) for p in parts]}, files)
        stand_ins = f"{root}/{python_bindings.STAND_INS}"
        arguments = [f"-I{stand_ins if self._settings.fixed_root else os.path.relpath(stand_ins)}"]
        arguments += without_unused(self._arguments, self._settings.python_includes, files)
        with self._store.making(trials[0]):
            entry = self._store.get(trials[0])
            earlier = json.loads(entry["objects"]) if entry else {}
            if entry and not earlier:
                return None
            # An object that holds its own path is only for a command with that path.
            if made := self._restore([earlier[trial] for trial in trials if trial in earlier]):
                return made
            with self._preprocessed(steps_of(self._real, arguments, self._source, self._output)) as lean:
                if not lean:
                    return None
                same = all(python_bindings.same_without(a, b.parts, root) for a, b in zip(parts, lean.texts))
                made = self._object_of(lean) if same else None
            if made and made.exit_code:
                if not _SOURCE_ERROR.search(made.output) or _MACHINE_ERROR.search(made.output):
                    return made
                made = None
            self._store.put(trials[0], {"objects": json.dumps(dict(zip(trials, made.keys if made else ()))).encode()})
        return made

    def _keys(self, source: Preprocessed, texts: object, files: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
        """A key for each of DETAILS, and the inputs by the names that explain a miss."""
        steps, includes = source.steps, self._settings.python_includes
        lines = (shlex.join(without_unused(shlex.split(s.command), includes, files)) for s in steps.compilers)
        commands, own = "\n".join(lines), [name for step in steps.compilers for name in (*step.reads, *step.writes)]
        flags = [spelled(commands, list(dict.fromkeys(own)), detail, self._root) for detail in DETAILS]
        inputs = {"the compiler": self._tools, "flags": digest(flags[0]), **files, "a macro or header": digest(texts)}
        return [digest([sorted(inputs.values()), detail, flags[detail]]) for detail in DETAILS], inputs

    def _restore(self, keys: Sequence[str]) -> _Made | None:
        if not (found := next(filter(None, map(self._store.get, keys)), None)):
            return None
        Path(self._output).unlink(missing_ok=True)
        Path(self._output).write_bytes(found["object"])
        for key in found["steps"].decode().split():
            self._store.use(key)
        self.entry = self.entry._replace(cached=True)
        return _Made(0, found["output"], keys)

    def _compile(self, source: Preprocessed, keys: Sequence[str], inputs: Mapping[str, str]) -> _Made:
        done = run_steps(source.steps, self._tools, self._store, self._slots, self._root)
        warnings = [text.output for text in source.texts if source.steps.chained]
        failure = next((step for step in done if step.exit_code), None)
        # Each architecture repeats the same warnings and errors.
        output = b"".join(dict.fromkeys([*warnings, *(s.output for s in done if not s.exit_code or s is failure)]))
        ran = [step.name for step, result in zip(source.steps.compilers, done) if result.ran]
        self.entry = self.entry._replace(cached=not ran, steps_run=ran, steps_cached=len(done) - len(ran))
        if failure:
            return _Made(failure.exit_code, output, keys)
        # gcc reads the files again, so it may have compiled other text than the key holds.
        if self._store.enabled and digests_of(list(source.files)) == source.files:
            self.entry = self.entry._replace(missed_because=self._what_differs(inputs))
            steps = " ".join(step.key for step in done).encode()
            entry = {"object": Path(self._output).read_bytes(), "output": output, "steps": steps}
            self._store.put(keys[max(step.detail for step in done)], entry)
        return _Made(0, output, keys)

    def _what_differs(self, inputs: Mapping[str, str]) -> str:
        """Compares the inputs with those of the last time that this compiler compiled the file here."""
        key = digest([self.entry.source, self._real, self._settings.identity])
        now = {self._shown(name): content[:12] for name, content in inputs.items()}
        found = self._store.get(key, shared=False)
        self._store.put(key, {"inputs": json.dumps(now).encode()}, shared=False)
        if not found:
            return "first compile here"
        last = json.loads(found["inputs"])
        names = [name for name in {**now, **last} if now.get(name) != last.get(name)]
        if any(name.endswith("/Python.h") for name in names):
            return "it uses Python's headers"
        names = [name for name in names if name != "a macro or header"] or names
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        return f"changed: {', '.join(names[:3])}{more}" if names else "the object's path, or `gc`"

    def _shown(self, name: str) -> str:
        path = os.path.abspath(name) if "." in name else name  # noqa: PTH100
        return re.sub(f"^{re.escape(self._root)}/(source/|site/)?", "", path)
