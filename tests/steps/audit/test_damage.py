"""Damaged input gives a finding or a clear error, never a traceback."""

import os
import random
import zipfile
from collections import Counter

import pytest
from steps.audit.helpers import KERNEL, SUFFIXED, gencode, only, pack, tamper

from wheelgrid.base.errors import CellError, ConfigError
from wheelgrid.steps.audit.readers import archive, elf, fatbin
from wheelgrid.steps.audit.readers.binary import MalformedError, Window
from wheelgrid.steps.audit.wheel import Expectation, audit_wheel

LIBRARY = "demo/libdemo.so"
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "200"))


def mutations(data, rounds):
    """Damaged copies of `data`. Headers and tables lie near its two ends, so most damage goes there."""
    chance = random.Random(0)
    for _ in range(rounds):
        copy = bytearray(data)
        for _ in range(chance.choice((1, 2, 8))):
            near = chance.randrange(min(len(data), chance.choice((128, 2500, len(data)))))
            start = chance.choice((near, len(data) - 1 - near))
            width = chance.choice((1, 1, 2, 4, 8))
            copy[start : start + width] = chance.choice((b"\0" * width, b"\xff" * width, chance.randbytes(width)))
        yield bytes(copy[: chance.randrange(len(copy))] if chance.random() < 0.05 else copy)


def outcomes(read, inputs, refusal):
    seen = Counter()
    for data in inputs:
        try:
            read(data)
            seen["read"] += 1
        except refusal:
            seen["refused"] += 1
    return set(seen)


def test_fuzzed_libraries(plain):
    inputs = mutations(plain.read_bytes(), 3 * ROUNDS)
    assert outcomes(lambda data: elf.Elf(Window.of(data)).library(), inputs, MalformedError) == {
        "read",
        "refused",
    }


@pytest.mark.parametrize("cuda", ["cu129", "cu132"])
def test_fuzzed_fat_binaries(cuda_compiler, cuda):
    # The same libraries as test_gpu_code.py compiles.
    library = cuda_compiler.nvcc(KERNEL, *gencode(*SUFFIXED), "-Xfatbin=-compress-all", cuda=cuda)
    inputs = mutations(elf.Elf(Window.of(library.read_bytes())).named(".nv_fatbin").read(), 3 * ROUNDS)
    assert outcomes(lambda data: fatbin.read_fatbins(Window.of(data)), inputs, MalformedError) == {
        "read",
        "refused",
    }


def test_fuzzed_archives(tmp_path, plain):
    wheel = pack(tmp_path, {LIBRARY: plain})

    def audit_bytes(data):
        wheel.write_bytes(data)
        audit_wheel(wheel, Expectation())

    assert outcomes(audit_bytes, mutations(wheel.read_bytes(), ROUNDS), CellError) == {"read", "refused"}


@pytest.mark.parametrize("member", [LIBRARY, *(f"demo-1.0.dist-info/{n}" for n in ("METADATA", "WHEEL", "RECORD"))])
def test_fuzzed_members_give_results_that_can_be_stored(tmp_path, plain, member):
    wheel = pack(tmp_path, {LIBRARY: plain}, requires=["frame>=1; python_version > '3'"])
    with zipfile.ZipFile(wheel) as file:
        sound = file.read(member)
    expectation = Expectation(cuda="cu130", python="3.12", waive=("record",))
    for data in mutations(sound, ROUNDS // 10):
        assert "no-kernels" in audit_wheel(tamper(wheel, {member: data}), expectation).model_dump_json()


def test_a_truncated_wheel(tmp_path, plain):
    wheel = pack(tmp_path, {LIBRARY: plain})
    wheel.write_bytes(wheel.read_bytes()[:-100])
    with pytest.raises(CellError, match="truncated or damaged"):
        audit_wheel(wheel, Expectation())


def test_a_truncated_or_empty_library(audit, plain):
    assert "cut short" in only(audit({LIBRARY: plain.read_bytes()[:5000]}), "library-malformed")
    assert "not an ELF file" in only(audit({LIBRARY: b""}), "library-malformed")
    assert audit({LIBRARY: b"INPUT(libdemo.so.1)\n"}).findings == ()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"../escape.py": b""}, "outside the environment"),
        ({"demo-1.0.dist-info/RECORD": None}, "has no demo-1.0.dist-info/RECORD"),
        ({"other-1.0.dist-info/METADATA": b""}, "2 .dist-info folders"),
    ],
)
def test_a_malformed_wheel(tmp_path, changes, reason):
    with pytest.raises(CellError, match=reason):
        audit_wheel(tamper(pack(tmp_path, {}), changes), Expectation())


def test_a_wrong_path_or_name(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        audit_wheel(tmp_path / "absent.whl", Expectation())
    with pytest.raises(CellError, match="not named like a wheel"):
        audit_wheel(pack(tmp_path, {}).rename(tmp_path / "download.whl"), Expectation())


def test_a_zip_bomb_is_refused(audit, monkeypatch):
    monkeypatch.setattr(archive, "ALWAYS_UNPACKED_BYTES", 1_000_000)
    with pytest.raises(CellError, match="unpacks to more than the limit"):
        audit({"demo/zeros": bytes(5_000_000)})


def test_a_library_too_large_for_memory_reads_the_same(audit, kernels, monkeypatch):
    in_memory = audit({LIBRARY: kernels})
    monkeypatch.setattr(archive, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(archive, "CHUNK_BYTES", 4096)
    assert audit({LIBRARY: kernels}) == in_memory
    assert in_memory.gpu_code
