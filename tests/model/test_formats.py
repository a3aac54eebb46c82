"""tests/formats/N holds the JSON files of a real run by the N-th release. Every later release must open them whole."""

import json
import shutil

import pytest
from support.project import REPOSITORY

from wheelgrid.base.errors import ConfigError
from wheelgrid.model.records import CellRecord, Lock, Plan, RunSummary
from wheelgrid.model.runfolder import RunFolder

FORMATS = REPOSITORY / "tests" / "formats"
KINDS = {"plan.json": Plan, "lock.json": Lock, "run.json": RunSummary, "cell.json": CellRecord}


def holds(newer, older):
    if isinstance(older, dict):
        return all(key in newer and holds(newer[key], value) for key, value in older.items())
    if isinstance(older, list):
        return len(newer) == len(older) and all(map(holds, newer, older))
    return newer == older


@pytest.mark.parametrize("path", sorted(FORMATS.glob("?/**/*.json")), ids=lambda path: str(path.relative_to(FORMATS)))
def test_no_stored_value_is_lost(path):
    assert holds(json.loads(KINDS[path.name].read(path).to_json()), json.loads(path.read_text()))


@pytest.mark.parametrize("release", ["1", "2"])
def test_a_stored_run_gives_its_own_summary_again(tmp_path, release):
    folder = RunFolder(shutil.copytree(FORMATS / release, tmp_path / "run"))
    summary = folder.summarize(folder.read_plan())
    assert summary == RunSummary.read(FORMATS / release / "run.json")
    assert [cell.status for cell in summary.cells] == ["passed", "failed"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"format": 2}', "has format 2, and this wheelgrid reads up to 1"),
        ("[]", "has no format number"),
        ('{"format": 1, "cells": 3}', "is damaged or of another kind"),
        ('{"format": 1, "ce', "is not valid JSON"),
        ("[" * 100_000, "is not valid JSON"),
    ],
    ids=range(5),
)
def test_a_file_that_cannot_be_read_says_why(text, words):
    with pytest.raises(ConfigError, match=words):
        Lock.from_json(text, "lock.json")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("status", ["error", "pending"])
def test_a_builders_record_does_not_hide_what_happened_on_the_test_host(tmp_path, status, order):
    hosts = [RunFolder(shutil.copytree(FORMATS / "1", tmp_path / name)) for name in ("builder", "tester")]
    passed = next(record for record in hosts[0].read_records().values() if record.status == "passed")
    hosts[0].write_record(passed.changed(status="untested", step="audit"))
    hosts[1].write_record(passed.changed(status=status))
    (merged := RunFolder(tmp_path / "merged")).merge([host.path for host in hosts[::order]])
    assert merged.read_record(passed.id).status == status


def test_a_change_of_a_value_is_validated():
    summary = RunSummary.read(FORMATS / "1" / "run.json")
    with pytest.raises(TypeError, match="no field statsu"):
        summary.changed(statsu="passed")
    with pytest.raises(ValueError, match="status"):
        summary.changed(status="green")
