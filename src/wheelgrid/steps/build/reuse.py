"""Finding a finished wheel whose every input is the same, and saying what changed when there is none."""

import tarfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import wheelgrid.environment
import wheelgrid.inside
import wheelgrid.steps.build
from wheelgrid import __version__
from wheelgrid.base.errors import ConfigError
from wheelgrid.base.files import copy_atomically, replacing, sha256_of_file, sha256_of_value, write_atomically
from wheelgrid.environment.context import Run
from wheelgrid.environment.workdir import site_for
from wheelgrid.machine.cache.store import seal
from wheelgrid.machine.progress import Notice
from wheelgrid.model import frameworks
from wheelgrid.model.records import BuiltWheel, Cell, Environment, Pin
from wheelgrid.model.stored import Document
from wheelgrid.storage import shared_cache

_ENTRY = "wheel.json"


class _Entry(Document):
    wheel: BuiltWheel


@cache
def _own_code() -> str:
    """A digest of the parts of wheelgrid that decide a wheel's bytes."""
    folders = (
        Path(module.__file__ or "").parent
        for module in (wheelgrid.inside, wheelgrid.environment, wheelgrid.steps.build)
    )
    files = [path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".sh")]
    return sha256_of_value([__version__, *map(sha256_of_file, [*sorted(files), Path(frameworks.__file__)])])


def build_inputs(
    run: Run, cell: Cell, framework: Pin | None, environment: Environment, narrowed: Mapping[str, str]
) -> dict[str, str]:
    """A digest of each input, by the name that a miss reports. `narrowed` stands in for the git state."""
    source, settings, runner = run.plan.source, cell.settings, run.machine.runner
    site = run.runtime.fingerprint(site_for(run, cell, settings.build, environment))
    build = settings.build.model_dump(exclude={"image", "requires", "host_fallback"})
    whole_source = {
        "commit": source.commit,
        "uncommitted changes": source.patch_sha256,
        "submodules": source.submodules,
        "git tags": [tag.model_dump() for tag in source.tags],
        "Git LFS files": source.lfs_files,
        "git branches": [source.branch, source.other_branches_sha256, source.shallow],
    }
    inputs = {
        **(narrowed or whole_source),
        "cell": [cell.cuda, cell.python, cell.arch, cell.flavor],
        "branch": run.plan.branch if "WHEELGRID_BRANCH" in str(build) else None,
        "framework": framework and framework.sha256,
        "build dependencies": sorted(pin.sha256 or "" for pin in environment.packages),
        "image" if run.runtime.isolated else "compilers": site["compilers"],
        "Python and system": site["python"],
        "package settings": settings.package.model_dump(),
        **{f"build.{key}": value for key, value in build.items()},
        "runner's variables and mounts": [runner.variables(run.machine.environ), runner.mounts],
        "wheelgrid": _own_code(),
    }
    return {name: sha256_of_value(value) for name, value in inputs.items()}


def find_wheel(run: Run, cell: Cell, key: str) -> BuiltWheel | None:
    """If there is one, it is put into the cell's folder."""
    machine, folder = run.machine, run.folder.cell_folder(cell.id)
    if entry := machine.cache.find("wheels", key):
        try:
            wheel = _Entry.read(entry / _ENTRY).wheel
            copy_atomically(entry / wheel.name, folder / wheel.name)
            if sha256_of_file(folder / wheel.name) == wheel.sha256:
                return wheel
            (folder / wheel.name).unlink()
        except (ConfigError, FileNotFoundError):
            pass
    shared = run.plan.shared_cache
    fetched = shared_cache.fetch_wheel(shared, key, machine.transfer_environ, folder) if shared else None
    if fetched:
        keep_wheel(run, fetched, folder / fetched.name)
    return fetched


def keep_wheel(run: Run, wheel: BuiltWheel, file: Path) -> None:
    store = run.machine.cache
    with store.lock(f"wheels-{wheel.key}"):
        entry = store.begin("wheels", wheel.key or "")
        copy_atomically(file, entry / wheel.name)
        write_atomically(entry / _ENTRY, _Entry(wheel=wheel).to_json())
        seal(entry)


def what_changed(run: Run, cell: Cell, inputs: Mapping[str, str]) -> tuple[str, ...]:
    """Since this checkout last got a wheel for the cell."""
    last = run.machine.cache.recall(run.fact_about(cell, "inputs"))
    if not isinstance(last, dict):
        return ()
    return tuple(name for name in {**last, **inputs} if last.get(name) != inputs.get(name))


def fetch_objects(run: Run, cell: Cell, into: Path) -> None:
    """The objects of the cell's latest push, from the shared cache."""
    archive = into / shared_cache.OBJECTS
    if run.plan.shared_cache and shared_cache.fetch_objects(
        run.plan.shared_cache, cell.id, run.machine.transfer_environ, archive
    ):
        try:
            with tarfile.open(archive) as objects:
                objects.extractall(into, filter="data")
        except tarfile.TarError:
            run.machine.emit(Notice("The shared cache's objects are damaged, so they are compiled again.", cell.id))
        archive.unlink()


def export_objects(run: Run, cell: Cell, used: Path) -> None:
    """Only the publish step may write to the bucket, so they travel to it in the run folder."""
    with replacing(run.folder.cell_folder(cell.id) / shared_cache.OBJECTS) as path, tarfile.open(path, "w") as archive:
        archive.add(used, ".")
