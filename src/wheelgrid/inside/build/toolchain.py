"""Putting the wrapper of compiler.py in front of each compiler, with no change to the package."""

from __future__ import annotations

import json
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from ..compiler.files import LINKED, SLOTS, WrapperSettings
from ..compiler.python_bindings import write_stand_ins
from ..workspace import ProblemError, Workspace
from .driver_stub import offer_driver_stub
from .tasks import Build

_TOOLS = ("cc", "gcc", "c++", "g++", "clang", "clang++")
# Libraries that stand apart from the compiler, so that they may come from another release.
_BORROWED = re.compile(r"(lib)?(curand|cufft|cudalibxt|cudnn|nccl|nvrtc|nvtx|nvToolsExt|cuda_profiler_api)")


def wrap_compilers(workspace: Workspace[Build]) -> None:
    """Changes the workspace's variables, so that its commands find the wrappers, the toolkit and a driver."""
    root, env, task = workspace.root, workspace.env, workspace.task
    wrappers = root / "tools/bin"
    wrappers.mkdir()
    # ccache's own stand-ins would call the wrapper again.
    search = ":".join(folder for folder in env["PATH"].split(":") if not folder.rstrip("/").endswith("/ccache"))
    _drop_pythons_own_link_flags(env)
    cuda_home = _find_toolkit(workspace) if task.cuda_version else None
    if not cuda_home and "CUDA_HOME" not in workspace.job.env:
        # Build scripts take the image's variable for a request to compile kernels.
        env.pop("CUDA_HOME", None)
    flags = _borrow_from_nvidia_wheels(workspace, cuda_home) if cuda_home else []
    for name in (f"{prefix}{tool}" for prefix in ("", f"{platform.machine()}-linux-gnu-") for tool in _TOOLS):
        if real := shutil.which(name, path=search):
            _write_wrapper(workspace, wrappers / name, real, flags)
    # A compiler that is called by its whole path still looks for its linker here.
    if real := shutil.which("ld", path=search):
        _write_wrapper(workspace, wrappers / "ld", real, [])
    for variable in ("CC", "CXX"):
        program, _, options = env.get(variable, "").partition(" ")
        if (real := shutil.which(program, path=search)) and not program.endswith("ccache"):
            wrapper = root / "tools" / variable / Path(program).name
            _write_wrapper(workspace, wrapper, real, flags)
            env[variable] = f"{wrapper} {options}".strip()
    if cuda_home:
        _wrap_nvcc(workspace, wrappers, cuda_home, flags)
    # A path that is the same for every Python, so that headers found there give the same objects.
    (root / "site").symlink_to(workspace.site.relative_to(root))
    python_flags = shlex.split(sysconfig.get_config_var("CFLAGS") or "")
    settings = WrapperSettings(
        root=str(root),
        fixed_root=task.fixed_root,
        python_flags=python_flags,
        common_flags=_common_spelling(python_flags),
        python_includes=[sysconfig.get_path("include"), f"{sys.base_prefix}/include", f"{root}/env/include"],
        moves=[(str(workspace.site), f"{root}/site"), *([(f"{root}/cuda", str(cuda_home))] if cuda_home else [])],
        gencode=task.gencode,
        min_cxx_standard=task.min_cxx_standard,
        skip_bindings=task.skip_bindings,
        seed=bool(task.seed and cuda_home and _takes_seed(cuda_home)),
        jobs=task.jobs,
        cores=task.cores,
        memory=task.memory,
        memory_per_job=task.memory_per_job,
        identity=task.compilers,
    )
    (root / "tools/compiler.json").write_text(json.dumps(settings._asdict()))
    (root / LINKED).mkdir()
    (root / SLOTS).mkdir(exist_ok=True)
    write_stand_ins(root)
    offer_driver_stub(workspace, cuda_home, make=bool(cuda_home))
    # A ccache that the package adds itself would not see all that decides an object.
    env.update(PATH=f"{wrappers}:{search}", CCACHE_DISABLE="1")


def _common_spelling(flags: list[str]) -> list[str]:
    """The same code generation, less what differs by accident from one Python to the next.

    3.12 swapped -fwrapv for a flag that implies it, warnings come and go, and conda repeats itself.
    """
    options: list[tuple[str, ...]] = []
    for flag in flags:
        if flag.startswith("-") or not options:
            options.append((flag,))
        else:
            options[-1] += (flag,)
    accidents = re.compile(r"-fwrapv|-fno-strict-overflow|-Wno-unused-result|-Wsign-compare|-f\w+-prefix-map=.*")
    kept = [o for n, o in enumerate(options) if o not in options[n + 1 :] and not accidents.fullmatch(o[0])]
    wraps = "-fwrapv" in flags or "-fno-strict-overflow" in flags
    return [*(["-fno-strict-overflow"] if wraps else []), *(word for option in kept for word in option)]


def _drop_pythons_own_link_flags(env: dict[str, str]) -> None:
    """conda's Pythons would bring their own linker; they and pyenv's would write their folder into every RPATH."""
    if re.search(r"compiler_compat|-rpath\b", str(sysconfig.get_config_var("LDSHARED"))):
        env.setdefault("CC", "gcc")
        env.setdefault("CXX", "g++")
        env.setdefault("LDSHARED", f"{env['CC']} -pthread -shared")
        env.setdefault("LDCXXSHARED", f"{env['CXX']} -pthread -shared")


def _find_toolkit(workspace: Workspace[Build]) -> Path:
    env, wanted = workspace.env, workspace.task.cuda_version
    on_path = shutil.which("nvcc", path=env["PATH"])
    homes = [env.get("CUDA_HOME"), f"/usr/local/cuda-{wanted}", "/usr/local/cuda", on_path and Path(on_path).parents[1]]
    releases: dict[str, Path] = {}
    for home in (Path(home) for home in homes if home and Path(home, "bin/nvcc").exists()):
        output = subprocess.run([home / "bin/nvcc", "--version"], env=env, capture_output=True, text=True).stdout
        release = re.search(r"release ([0-9.]+),", output)
        releases.setdefault(release[1] if release else "an nvcc that does not run", home)
    if wanted not in releases:
        raise ProblemError(
            f"The cell is for CUDA {wanted}, but the image has {' and '.join(releases) or 'no nvcc'}.\n"
            "Correct build.image, or set CUDA_HOME in build.env."
        )
    return releases[wanted]


def _borrow_from_nvidia_wheels(workspace: Workspace[Build], home: Path) -> list[str]:
    """Offers the headers and libraries that the image lacks and the environment has. Returns the compilers' flags."""
    borrowed, system = workspace.root / "borrowed", f"{platform.machine()}-linux-gnu"
    own = {
        "include": (home / "include", "/usr/local/include", "/usr/include", f"/usr/include/{system}"),
        "lib": (home / "lib64", "/usr/local/lib", "/usr/lib64", f"/usr/lib/{system}"),
    }
    for kind, folders in own.items():
        for path in sorted(workspace.site.glob(f"nvidia/*/{kind}/*")):
            # The wheels hold libcurand.so.10, but -lcurand looks for libcurand.so.
            link = borrowed / kind / re.sub(r"\.so\..*", ".so", path.name)
            if _BORROWED.match(link.name) and not any(Path(f, link.name).exists() for f in (*folders, link.parent)):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
    if (borrowed / "lib").exists():
        workspace.env["LIBRARY_PATH"] = ":".join(filter(None, [workspace.env.get("LIBRARY_PATH"), f"{borrowed}/lib"]))
    return [f"-I{borrowed}/include"] if (borrowed / "include").exists() else []


def _wrap_nvcc(workspace: Workspace[Build], wrappers: Path, home: Path, flags: list[str]) -> None:
    """Build scripts call $CUDA_HOME/bin/nvcc, so CUDA_HOME becomes a folder of links with the wrapper in it."""
    env, mirror = workspace.env, workspace.root / "cuda"
    (mirror / "bin").mkdir(parents=True)
    for path in [*home.iterdir(), *(home / "bin").iterdir()]:
        if path.relative_to(home).as_posix() not in ("bin", "bin/nvcc"):
            (mirror / path.relative_to(home)).symlink_to(path)
    for wrapper in (mirror / "bin/nvcc", wrappers / "nvcc"):
        _write_wrapper(workspace, wrapper, str(home / "bin/nvcc"), flags)
    env.update(CUDA_HOME=str(mirror), CUDA_PATH=str(mirror), CUDACXX=str(mirror / "bin/nvcc"))
    # Without this, nvcc writes its process id into objects. The variable also reaches an unwrapped nvcc.
    env["NVCC_APPEND_FLAGS"] = f"{env.get('NVCC_APPEND_FLAGS', '')} --objdir-as-tempdir".strip()


def wrapper_command(tools: Path) -> list[str]:
    """Returns the command that starts compiler.py, from the folder that holds this package."""
    # Collecting garbage would take a sixth of the wrapper's start, and it makes next to none.
    start = f"import gc, sys; gc.disable(); sys.path.append({str(tools)!r}); from inside.compiler.main import main"
    return [sys.executable, "-I", "-S", "-c", f"{start}; gc.freeze(); sys.exit(main())"]


def _write_wrapper(workspace: Workspace[Build], path: Path, real: str, flags: list[str]) -> None:
    tools = workspace.root / "tools"
    command = [*wrapper_command(tools), f"{tools}/compiler.json", real]
    path.parent.mkdir(exist_ok=True)
    nested = f'[ -z "$WHEELGRID_IN_COMPILER" ] || exec {shlex.quote(real)} "$@"'
    path.write_text(f'#!/bin/sh\n{nested}\nexec {shlex.join(command)} "$@" {shlex.join(flags)}\n')
    path.chmod(0o755)


def _takes_seed(home: Path) -> bool:
    return b"-frandom-seed" in subprocess.run([home / "bin/nvcc", "--help"], capture_output=True).stdout
