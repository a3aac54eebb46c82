import io
import subprocess
import zipfile

from elftools.elf.elffile import ELFFile
from support.wheels import make_framework

LIBRARY_CALLS = """\
    #include <cublas_v2.h>
    #include <cudnn.h>
    #include <cusolverDn.h>
    #include <cusparse.h>

    int open_handles(cublasHandle_t *dense, cusparseHandle_t *sparse) {
      return cublasCreate(dense) + cusparseCreate(sparse) + CUDNN_MAJOR;
    }
"""


def linked_by(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (library,) = (archive.read(name) for name in archive.namelist() if name.endswith(".so"))
    dynamic = ELFFile(io.BytesIO(library)).get_section_by_name(".dynamic")
    return {tag.needed for tag in dynamic.iter_tags("DT_NEEDED")}


def test_cuda_libraries_can_be_included_and_linked(docker_project):
    # A real framework would bring them.
    docker_project.configure(audit={"waive": ["toolkit-library"]}).write({"csrc/libraries.c": LIBRARY_CALLS})
    docker_project.edit("setup.py", '"csrc/core.c"', '"csrc/core.c", "csrc/libraries.c"')
    docker_project.edit("setup.py", '"include",', 'f"{cuda}/include",')
    docker_project.edit("setup.py", '"-lcudart_static"', '"-lcublas", "-lcusparse", "-lcudart_static"').commit()
    assert {"libcublas.so.13", "libcusparse.so.12"} <= linked_by(docker_project.wheelgrid("build").wheel())


def test_what_the_toolkit_lacks_comes_from_nvidias_wheels(cuda_project, index, tmp_path):
    # Under names that no toolkit has, since the host may have a whole one.
    stand_in = tmp_path / "libcurand_fake.so.10"
    compiler = ["gcc", "-shared", "-xc", "-", f"-Wl,-soname,{stand_in.name}", "-o", stand_in]
    subprocess.run(compiler, input=b"int curandSeed(void) { return 4; }", check=True)
    files = {
        f"nvidia/cu13/lib/{stand_in.name}": stand_in.read_bytes(),
        "nvidia/cu13/include/curand_fake.h": "int curandSeed(void);\n",
        "nvidia/cu13/include/cuda_runtime.h": "#error the toolkit has its own\n",
    }
    make_framework(index.folder, "2.0", files=files)
    cuda_project.edit("csrc/kernel.cu", "#ifndef FILL", "#include <curand_fake.h>\n#ifndef FILL")
    cuda_project.edit(
        "csrc/core.c", "int answer", "#include <curand_fake.h>\nint seed() { return curandSeed(); }\nint answer"
    )
    cuda_project.edit("setup.py", '"-lcudart_static"', '"-lcurand_fake", "-lcudart_static"').commit()
    assert stand_in.name in linked_by(cuda_project.wheelgrid("build").wheel())
