import hashlib
import io
import json
import subprocess
import zipfile

from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from support.project import git

from wheelgrid.model.config.settings import CellSettings
from wheelgrid.model.records import Cell, Environment, Pin, Recipe, ToolPin
from wheelgrid.steps.build.sbom import Materials, bill_of


def valid_parts(text):
    """The components by role and name, after checking the bill against CycloneDX's own schema."""
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text.decode()) is None
    parts = {}
    for component in json.loads(text)["components"]:
        parts.setdefault(component["properties"][0]["value"], {})[component["name"]] = component
    return parts


def parts_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return valid_parts(archive.read("-".join(wheel.name.split("-")[:2]) + ".dist-info/sboms/wheelgrid.cdx.json"))


def test_a_wheel_with_a_bill_passes_its_audit_and_replays_to_its_bytes(docker_project, tmp_path):
    project, library = docker_project, docker_project.at(tmp_path / "library")
    git(tmp_path, "init", "-q", "library")
    commit = library.write({"lib.h": ""}).commit()
    git(project.root, "submodule", "add", "-q", library.root, "third_party/lib")
    project.edit(".gitmodules", str(library.root), "https://me:hidden@example.invalid/lib.git")
    project.configure(build={"sbom": True}, package={"local-version": "{cuda}", "inputs": ["*.*", "csrc/", "tiny/"]})
    project.commit()
    result = project.wheelgrid("run")
    record, parts = result.record(), parts_of(result.wheel())
    assert (record["status"], record["audit"]["findings"]) == ("passed", [])
    assert parts["framework"]["tinyfw"]["hashes"][0]["content"] == record["framework"]["sha256"]
    assert parts["compiler"]["g++-12"]["version"].startswith("12.2.0-") and "GCC" in parts["object-compiler"]
    assert "setuptools" in parts["build-requirement"]
    toolkit = parts["toolkit"]["CUDA Toolkit"]
    assert toolkit["version"] == "13.0" and "cuda-nvcc-tools" in [part["name"] for part in toolkit["components"]]
    submodule = parts["submodule"]["third_party/lib"]
    assert (submodule["version"], submodule["externalReferences"][0]["url"]) == (
        commit,
        "https://example.invalid/lib.git",
    )
    assert "submodules" in record["wheel"]["inputs"]
    assert project.wheelgrid("repro", result.record_file(), "--json", folder=None).json["same_bytes"]


def materials():
    settings = CellSettings(cuda="cu130", python="3.12", arch="x86_64", build={"image": "registry.example/cuda"})
    tools = [
        ToolPin(source="conda-forge", name="cuda-crt", filename="noarch/cuda-crt-13.0.88-h1_0.conda", sha256="1" * 64),
        ToolPin(source="pypi", name="nvidia-nvvm", filename="nvidia_nvvm-13.0.88-py3-none-any.whl", sha256="2" * 64),
    ]
    base = "registry.example/cuda@sha256:" + "3" * 64
    recipe = Recipe(
        arch="x86_64",
        base=base,
        dockerfile="",
        debian_packages=["g++-12=12.2.0-14+deb12u1", "make=4.3"],
        toolchains={"cuda": tools},
    )
    torch = Pin(
        name="torch", version="2.14+cu130", filename="torch-2.14+cu130-py3-none-any.whl", url="", sha256="4" * 64
    )
    ninja = Pin(name="ninja", version="1", filename="ninja-1-py3-none-any.whl", url="", sha256="5" * 64)
    environment, cell = Environment(glibc="2.28", packages=[ninja]), Cell.of("cell", settings, {})
    return Materials(cell, torch, environment, "default:key", recipe, {"cutlass": ("6" * 40, None)})


def bill_for(files):
    with zipfile.ZipFile(io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
        return bill_of("ops-1.0+cu130-py3-none-any.whl", archive, materials())


def test_the_text_never_changes_since_records_replay_to_it():
    bill = bill_for({"ops.libs/libz-1234.so.1": b"\x7fELF"})
    assert valid_parts(bill).keys() == {
        "framework",
        "toolkit",
        "compiler",
        "image",
        "build-requirement",
        "submodule",
        "bundled",
    }
    assert hashlib.sha256(bill).hexdigest() == "554503eefa0bb634eeb53496d1a2c3b3477e048ff09c49e5d9e83c1b97fc855a"


def test_libraries_are_bundled_and_only_the_packages_own_name_its_compilers(tmp_path):
    def signed(text):
        command = ["gcc", "-shared", "-nostdlib", "-fno-ident", "-xassembler", "-", "-o", tmp_path / "out"]
        subprocess.run(command, input=f'.ident "{text}"\n', text=True, check=True)
        return (tmp_path / "out").read_bytes()

    files = {
        "ops.libs/libgomp-1234.so.1.0.0": signed("GCC: (Elsewhere) 4.8.5"),
        "ops/lib/libkernels.so": signed("Debian clang version 17.0.6"),
        "ops/libops.cpython-312-x86_64-linux-gnu.so": signed("GCC: (GNU) 14.2.1 20250110 (Red Hat 14.2.1-7)"),
        "ops/libtext.so": b"INPUT(libkernels.so)",
        "ops/damaged": b"\x7fELF\x02",
    }
    parts = valid_parts(bill := bill_for(files))
    assert {name: part["version"] for name, part in parts["object-compiler"].items()} == {
        "GCC": "14.2.1",
        "clang": "17.0.6",
    }
    digests = {name: part["hashes"][0]["content"] for name, part in parts["bundled"].items()}
    assert digests == {name: hashlib.sha256(files[name]).hexdigest() for name in list(files)[:2]}
    assert bill_for(dict(reversed(files.items()))) == bill
