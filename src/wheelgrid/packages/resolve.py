"""Resolving dependencies with uv, for a Python and platform that this machine need not have."""

import subprocess
import sys
import tomllib
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uv

from wheelgrid.base.errors import CellError, InfrastructureError
from wheelgrid.causes import explain_text
from wheelgrid.machine.host import Machine
from wheelgrid.machine.network import local_path
from wheelgrid.model.frameworks import framework_named
from wheelgrid.model.records import Pin
from wheelgrid.model.wheelfile import Metadata
from wheelgrid.packages.download import download
from wheelgrid.packages.index import Target, link_to

# uv has a name for each of these glibc versions only.
_UV_GLIBC_MINORS = (17, 28, *range(31, 41))


@dataclass(frozen=True)
class Needs:
    target: Target
    requirements: tuple[str, ...]
    framework: Metadata | None = None
    indexes: tuple[str, ...] = ()
    constraints: tuple[Pin, ...] = ()


def resolve(machine: Machine, needs: Needs) -> tuple[Pin, ...]:
    """Every package that is needed, the framework aside. Only wheels count, so no code runs."""
    if not needs.requirements and not (needs.framework and needs.framework.requires):
        return ()
    with machine.cache.scratch() as scratch:
        lines = list(needs.requirements)
        rivals: set[str] = set()
        if framework := needs.framework:
            lines.append(f"{framework.name} @ {_write_stand_in(framework, scratch).as_uri()}")
            rivals = set(framework_named(framework.name).distributions) - {framework.name}
        (scratch / "requirements.in").write_text("\n".join(lines))
        (scratch / "excludes.in").write_text("\n".join(rivals))
        (scratch / "constraints.in").write_text("\n".join(f"{p.name}=={p.version}" for p in needs.constraints))
        packages = tomllib.loads(_run_uv(machine, needs, scratch)).get("packages", [])
        skipped = needs.framework and needs.framework.name
        return tuple(_pin(machine, p, needs.target, scratch) for p in packages if p["name"] != skipped)


def requirements_text(framework: Pin | None, packages: Iterable[Pin]) -> str:
    """The hashed form that pip, pip-tools and uv all read."""
    lines = [(f"{framework.name} @ {framework.url}", framework.sha256)] if framework else []
    lines += [(f"{pin.name}=={pin.version}", pin.sha256) for pin in packages]
    return "".join(f"{line} \\\n    --hash=sha256:{sha256}\n" for line, sha256 in lines)


def _write_stand_in(framework: Metadata, folder: Path) -> Path:
    """A wheel with only the framework's metadata. Given that, uv never looks for the framework on an index."""
    stem = f"{framework.name.replace('-', '_')}-{framework.version}"
    lines = ["Metadata-Version: 2.1", f"Name: {framework.name}", f"Version: {framework.version}"]
    lines += [f"Requires-Dist: {text}" for text in framework.requires]
    lines += [f"Provides-Extra: {extra}" for extra in framework.extras]
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        archive.writestr(f"{stem}.dist-info/RECORD", "")
    return path


def _run_uv(machine: Machine, needs: Needs, scratch: Path) -> str:
    target, network = needs.target, machine.network
    minor = max((m for m in _UV_GLIBC_MINORS if m <= int(target.glibc.split(".")[1])), default=17)
    folders, indexes = _sort_indexes(needs.indexes)
    command = [
        *(uv.find_uv_bin(), "pip", "compile", "requirements.in", "--format=pylock.toml", "--quiet"),
        *("--constraints=constraints.in", "--excludes=excludes.in", "--only-binary=:all:", "--no-config"),
        *(f"--python={sys.executable}", f"--python-version={target.python}", "--no-python-downloads"),
        f"--python-platform={target.arch}-manylinux_2_{minor}",
        *(f"--find-links={folder}" for folder in folders),
    ]
    # Addresses go by variable, since a password on a command line shows in ps.
    variables = {
        **{name: machine.environ[name] for name in ("HOME", "NETRC", "SSL_CERT_DIR") if name in machine.environ},
        **network.proxies,
        "UV_CACHE_DIR": str(machine.cache.folder("uv")),
        "UV_SYSTEM_CERTS": "1",
        "UV_HTTP_TIMEOUT": "180",
        "UV_INDEX": " ".join(map(network.with_credentials, indexes)),
        "UV_DEFAULT_INDEX": network.with_credentials(network.mirror or ""),
        "SSL_CERT_FILE": network.ca_bundle or "",
        "NO_COLOR": "1",
    }
    env = {name: value for name, value in variables.items() if value}
    result = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True, errors="replace")
    machine.check_stop()
    if result.returncode:
        cause = explain_text(machine.redact(result.stderr), result.returncode)
        if cause.offline:
            # The usual advice is about containers, and this ran on the host.
            raise InfrastructureError(cause.text.splitlines()[0], "Check this host's network and proxy.")
        raise (InfrastructureError if cause.infrastructure else CellError)(cause.text)
    return result.stdout


def _sort_indexes(addresses: Sequence[str]) -> tuple[list[str], list[str]]:
    """Flat lists of wheels, and real indexes: uv takes them by different options."""
    flat = [a for a in addresses if a.endswith(".html") or ((path := local_path(a)) and any(path.glob("*.whl")))]
    return flat, [address for address in addresses if address not in flat]


def _pin(machine: Machine, package: dict[str, Any], target: Target, scratch: Path) -> Pin:
    ranks = target.tag_ranks()
    candidates = []
    for file in package.get("wheels") or filter(None, [package.get("archive")]):
        url = file.get("url") or (scratch / file["path"]).resolve().as_uri()
        link = link_to(url, file.get("hashes", {}).get("sha256"))
        if link and (rank := link.rank(ranks)) is not None:
            candidates.append((rank, link.pin))
    if not candidates:
        raise CellError(
            f"{package['name']} has no wheel for Python {target.python} on {target.arch}.",
            "Build one, and name its folder or index in package.indexes.",
        )
    pin = min(candidates, key=lambda candidate: candidate[0])[1]
    return pin if pin.sha256 else download(machine, pin)[0]
