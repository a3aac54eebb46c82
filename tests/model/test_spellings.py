import codecs

import pytest
from support.planning import ONE_CELL, plan_of

from wheelgrid.base.errors import ConfigError
from wheelgrid.model.axes import target_runs_on
from wheelgrid.model.config.runner import read_size


def only_cell(tmp_path, text):
    (cell,) = plan_of(tmp_path, text).cells
    return cell


@pytest.mark.parametrize(
    "cuda", ['"cu129"', '"cu12.9"', '"12.9"', "12.9", '"CU129"', '" cuda-12.9 "', '["cu129", "12.9"]']
)
def test_cuda(tmp_path, cuda):
    assert only_cell(tmp_path, f'[matrix]\ncuda = {cuda}\npython = "3.12"').id == "cu129-py312-x86_64"


@pytest.mark.parametrize("python", ['"3.10"', "3.10", "[3.10]", '"py310"', '"cp310"', '"Python3.10"', "310"])
def test_python_310_is_never_taken_for_31(tmp_path, python):
    assert only_cell(tmp_path, f'[matrix]\ncuda = "cpu"\npython = {python}').python == "3.10"


@pytest.mark.parametrize(("written", "arch"), [("arm64", "aarch64"), ("AMD64", "x86_64"), ("x86-64", "x86_64")])
def test_cpu(tmp_path, written, arch):
    assert only_cell(tmp_path, f'{ONE_CELL}arch = "{written}"').arch == arch


@pytest.mark.parametrize(
    "line",
    [
        'gpu-archs = ["sm_80", "sm_90"]',
        'gpu-archs = "8.0;9.0"',
        'gpu-archs = "8.0, 9.0 8.0"',
        "gpu-archs = [8.0, 9.0]",
        "gpu-archs = [80, 90]",
        'gpu_archs = ["8.0", "9.0"]',
        'GPU-Archs = ["SM80", "9.0"]',
    ],
)
def test_gpu_architectures(tmp_path, line):
    assert only_cell(tmp_path, f"{ONE_CELL}[build]\n{line}").settings.build.gpu_archs == ("8.0", "9.0")


def test_suffixed_gpu_architectures(tmp_path):
    cell = only_cell(tmp_path, f'{ONE_CELL}[build]\ngpu-archs = "sm_90a 100f 12.0+ptx"')
    assert cell.settings.build.gpu_archs == ("9.0a", "10.0f", "12.0+PTX")


def test_spellings_work_in_selectors_too(tmp_path):
    text = f'{ONE_CELL}[[override]]\nwhen = {{ cuda = 13.0, python = "cp312", arch = "amd64", event = "LOCAL" }}\n'
    assert only_cell(tmp_path, text + "build.env.Mixed_Case = 1").settings.build.env == {"Mixed_Case": "1"}


def test_a_string_where_a_list_belongs(tmp_path):
    settings = only_cell(tmp_path, f'{ONE_CELL}[test]\npaths = "tests"\nrequires = "numpy>=1,<3"').settings
    assert (settings.test.paths, settings.test.requires) == (("tests",), ("numpy>=1,<3",))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-16"),
    ],
    ids=["byte-order mark", "CRLF", "CR", "UTF-16 with blank lines"],
)
def test_files_as_editors_save_them(tmp_path, save):
    text = f'{ONE_CELL}[build]\nbefore = """\necho é\n"""\n'
    assert only_cell(tmp_path, save(text)).settings.build.before[0].strip() == "echo é"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[matrix]\ncuda = "cpu"\npython = 3.1', "matrix.python[1]: Python 3.1 is too old"),
        ('[matrix]\ncuda = "cpu"\npython = "3.12.1"', "no patch number"),
        ('[matrix]\ncuda = "13"\npython = "3.12"', "'13' is not a CUDA version"),
        ('[matrix]\ncuda = "cpu"', "matrix.python is missing"),
        ("", "matrix is missing"),
        (f"{ONE_CELL}[biuld]", "unknown key 'biuld'.\nDid you mean 'build'?"),
        (f"{ONE_CELL}[build]\ngpu-arch = []", "unknown key 'build.gpu-arch'.\nDid you mean 'gpu-archs'?"),
        (f"{ONE_CELL}[[override]]\nwhen = {{}}\ntest.suites.a.gpu = 1", "'override[1].test.suites.a.gpu'"),
        (f'{ONE_CELL}[build]\ngpu-archs = "8.0"\ngpu_archs = "9.0"', "given twice"),
        (f'{ONE_CELL}[build]\ngpu-archs = "ampere"', "not a GPU architecture"),
        (f"{ONE_CELL}[build]\nenv.A = true", "could mean 'true', 'True' or '1'"),
        (f'{ONE_CELL}[build]\nenv.BOS_SECRET_ACCESS_KEY = "x"', "is a storage key"),
        (f'{ONE_CELL}[build]\nrequires = "numpy scipy"', "is not a requirement"),
        (f'{ONE_CELL}[test]\ngpus = "many"', "test.gpus"),
        (f"build = 3\n{ONE_CELL}", "a table is expected"),
        (f'{ONE_CELL}[audit]\nwaive = "no-such-code"', "not an audit code"),
        (f'{ONE_CELL}[framework]\npackage = "a"\nindex = "b"\nurl = "c"', "both an index and a url"),
        (f'{ONE_CELL}[framework]\npackage = "a"\nversion = "newest"', "is not a specifier"),
        (f'{ONE_CELL}[[publish]]\nto = "bos://a/b/"', "give the refs that may publish"),
        (f'{ONE_CELL}[[publish]]\nto = "ftp://a"\ntags = "v*"', "must start with bos://"),
        ("[matrix\n", "is not valid TOML"),
        (b"# \xe9\n", "line 1: this is not UTF-8"),
        ("#" * 1_000_001, "larger than the limit of 1 MB"),
        ("a = " + "[" * 5000 + "]" * 5000, "nested more than 16 levels"),
        ("a" + ".a" * 20 + " = 1", "nested more than 16 levels"),
        (f"{ONE_CELL}flavor = {[f'f{n}' for n in range(10_001)]}", "10,001 cells; the limit is 10,000"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_bad_files_are_refused_with_the_file_and_the_reason(tmp_path, text, words):
    with pytest.raises(ConfigError) as raised:
        plan_of(tmp_path, text)
    assert words in str(raised.value)
    assert "wheelgrid.toml" in str(raised.value)


@pytest.mark.parametrize(("text", "size"), [(512, 512), ("512m", 512 << 20), ("1.5 GiB", 3 << 29), ("32GB", 32 << 30)])
def test_sizes(text, size):
    assert read_size(text) == size


@pytest.mark.parametrize(
    ("target", "runs_on"),
    [
        ("sm_80", ["8.0", "8.6"]),
        ("sm_86", ["8.6"]),
        ("sm_90a", ["9.0"]),
        ("sm_100f", ["10.0", "10.3"]),
        ("compute_90", ["9.0", "10.0", "10.3", "12.0"]),
        ("compute_100a", ["10.0"]),
    ],
)
def test_which_gpus_run_which_code(target, runs_on):
    gpus = ["7.5", "8.0", "8.6", "9.0", "10.0", "10.3", "12.0"]
    assert [gpu for gpu in gpus if target_runs_on(target, gpu)] == runs_on
