import pytest
from steps.audit.helpers import KERNEL, PLAIN, Compiler, gencode, pack

from wheelgrid.steps.audit.wheel import Expectation, audit_wheel


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("compiled"))


@pytest.fixture(scope="session")
def cuda_compiler(tmp_path_factory, cuda_home):
    return Compiler(tmp_path_factory.mktemp("compiled"), cuda_home)


@pytest.fixture(scope="session")
def plain(compiler):
    return compiler.cxx(PLAIN)


@pytest.fixture(scope="session")
def kernels(cuda_compiler):
    """CUDA 13, with the runtime linked statically."""
    return cuda_compiler.nvcc(KERNEL, *gencode("sm_80", "sm_90", "compute_90"))


@pytest.fixture
def audit(tmp_path):
    """Packs files into a wheel and audits it."""

    def pack_and_audit(files, wheel=None, **expected):
        return audit_wheel(pack(tmp_path, files, **wheel or {}), Expectation(**expected))

    return pack_and_audit
