import tomllib

import pytest

from wheelgrid.model.config.settings import Audit, Waiver
from wheelgrid.model.findings import finding
from wheelgrid.model.records import FrameworkIdentity
from wheelgrid.steps.audit.checks.framework import check_framework
from wheelgrid.steps.audit.waivers import apply_waivers


def test_a_finding_gives_the_waiver_that_lets_it_and_no_other_through():
    found = [finding("prebuilt-binary", "Not ours.", member) for member in ('demo/a[1]".so', "demo/b.so")]
    table = found[0].how_to_waive.partition(" add ")[2].removesuffix(" to audit.waive.").replace("...", "a vendor's")
    waived, kept = apply_waivers(found, Audit.model_validate(tomllib.loads(f"waive = [{table}]")).waive)
    assert (waived.severity, waived.message, waived.how_to_waive) == ("waived", "Not ours. Waived: a vendor's", "")
    assert kept == found[1]


def test_waivers_apply_to_what_the_build_found(audit):
    found = (finding("prebuilt-binary", "Not ours.", "demo/a.so"),)
    assert audit({"demo.py": b""}, findings=found).errors == found
    assert not audit({"demo.py": b""}, findings=found, waive=(Waiver(code="prebuilt-binary", reason="why"),)).errors


@pytest.mark.parametrize(
    ("name", "built_for", "cell", "said"),
    [
        ("paddlepaddle", None, "cu130", "is a CPU build"),
        ("torch", "12.8", "cu130", "built for CUDA 12.8, but the cell is for CUDA 13"),
        ("torch", "13.0", "cu132", None),
        ("torch", None, "cpu", None),
        ("unknown", None, "cu130", None),
    ],
)
def test_a_framework_that_does_not_fit_its_cell_is_a_warning(name, built_for, cell, said):
    found = list(check_framework(FrameworkIdentity(name=name, version="1", cuda=built_for), cell))
    assert [(f.severity, said in f.message) for f in found] == ([("warning", True)] if said else [])
