"""Running a file's compile steps side by side, each from the cache if its inputs have been seen."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from .slots import Slots
from .steps import Step, Steps
from .store import Store, digest

# How much of its files' paths a step wrote into them, and so must be part of its key. Each Python has another folder,
# in which ninja also works, and another list of architectures gives other names.
NO_NAMES, NAMES, PATHS, WORKING_FOLDER = DETAILS = range(4)
_NEVER_READ = (".cudafe1.gpu", ".cudafe1.c")
_OWN_NAME = b' "<this file>"\n'


class Done(NamedTuple):
    exit_code: int
    output: bytes
    key: str = ""
    detail: int = NO_NAMES
    ran: bool = False


def spelled(command: str, files: Sequence[str], detail: int, root: str) -> str:
    """The command as a key holds it, with only so much of these files' paths."""
    names = {name: [f"<{number}>", Path(name).name, name, name][detail] for number, name in enumerate(files)}
    either = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    command += f"\n{Path.cwd()}" * (detail == WORKING_FOLDER)
    return re.sub(rf"""(?<=[\s"'=])({either})(?=[\s"']|$)""", lambda m: names[m[1]], command).replace(root, "")


def run_steps(steps: Steps, tools: str, store: Store, slots: Slots, root: str) -> list[Done]:
    """Returns what became of each compiler. After a failure no other is started."""
    failed = threading.Event()

    def perform(step: Step, producers: Sequence[Future[Done]]) -> Done:
        for producer in producers:
            producer.result()
        if failed.is_set():
            return Done(0, b"")
        done = _cached(step, steps, tools, store, slots, root) if steps.chained else _run(step, steps, slots)
        if done.exit_code:
            failed.set()
        return done

    futures: list[Future[Done]] = []
    with ThreadPoolExecutor(len(steps.compilers)) as threads:
        for step in steps.compilers:
            producers = [f for other, f in zip(steps.compilers, futures) if {*other.writes}.intersection(step.reads)]
            futures.append(threads.submit(perform, step, producers))
    return [future.result() for future in futures]


def _cached(step: Step, steps: Steps, tools: str, store: Store, slots: Slots, root: str) -> Done:
    inputs = [digest(_read(name)) for name in step.reads]
    keys = [digest([tools, inputs, d, spelled(step.command, [*step.reads, *step.writes], d, root)]) for d in DETAILS]
    kept = {str(number): name for number, name in enumerate(step.writes) if not name.endswith(_NEVER_READ)}
    with store.making(keys[0]):
        for detail, key in enumerate(keys):
            if entry := store.get(key):
                for member in kept.keys() & entry.keys():
                    _write(kept[member], entry[member])
                return Done(0, entry["output"], key, detail)
        done = _run(step, steps, slots)
        if not done.exit_code and store.enabled:
            files = {member: _read(name) for member, name in kept.items() if Path(name).exists()}
            store.put(keys[done.detail], {**files, "output": done.output})
        return done._replace(key=keys[done.detail])


def _run(step: Step, steps: Steps, slots: Slots) -> Done:
    exit_code, output = slots.run(step.name, ["/bin/sh", "-c", f"exec {step.command}"], steps.env, capture=True)
    if exit_code < 0:
        output += f"error: '{step.name}' died due to signal {-exit_code}\n".encode()
    made = b"".join(_read(name) for name in filter(os.path.isfile, step.writes) if not name.endswith(_NEVER_READ))
    folder = str(Path(step.writes[0]).parent)
    has_folder, has_cwd = (re.search(re.escape(os.fsencode(f)) + rb"(?![\w .-])", made) for f in (folder, Path.cwd()))
    # Compression would hide either. So would LTO, and PTX's debug data, which spells text as numbers.
    compressed = re.search(r"-gz\b|--compress-debug", step.command)
    encoded = re.search(r"[-_][fd]?lto\b", step.command) or re.search(rb"\.section\s+\.debug_info", made)
    if steps.in_build_folder and (has_cwd or compressed or encoded):
        return Done(exit_code, output, detail=WORKING_FOLDER, ran=True)
    # With no folder there is no telling.
    if has_folder or compressed or folder == ".":
        return Done(exit_code, output, detail=PATHS, ran=True)
    has_name = any(os.fsencode(Path(name).name) in made for name in (*step.reads, *step.writes))
    return Done(exit_code, output, detail=NAMES if has_name else NO_NAMES, ran=True)


def _read(name: str) -> bytes:
    """A file of a step. cicc's stub names itself in a line marker, which is no reason to run cicc again."""
    content = Path(name).read_bytes()
    return content.replace(os.fsencode(f' "{name}"\n'), _OWN_NAME) if name.endswith(".stub.c") else content


def _write(name: str, content: bytes) -> None:
    Path(name).write_bytes(
        content.replace(_OWN_NAME, os.fsencode(f' "{name}"\n')) if name.endswith(".stub.c") else content
    )
