from datetime import UTC, datetime, timedelta

import pytest

from wheelgrid.base.errors import ConfigError
from wheelgrid.model.history import NightCell, read_history, stale_cells, trends, what_changed

# Never edited to suit the code: histories like it lie on users' disks.
FORMAT_1 = """{"format": 1, "nights": [
  {"started": "2026-07-01T02:00:00Z", "run": "first", "cells": {
    "a": {"status": "passed", "cause": null, "commit": "1111111111111111", "image": "devel@sha256:aaaaaaaaaaaaaaaa",
          "framework": {"name": "fw", "version": "1.0", "sha256": null, "commit": null, "cuda": null},
          "dependencies": {"numpy": "2.0", "six": "1.0"}},
    "b": {"status": "failed", "cause": "old", "commit": "1111111111111111"},
    "c": {"status": "failed", "cause": "old", "commit": "1111111111111111"},
    "arm": {"status": "skipped", "commit": "1111111111111111"}}},
  {"started": "2026-07-02T02:00:00Z", "run": "second", "cells": {
    "a": {"status": "error", "cause": "index down", "commit": "1111111111111111"}}},
  {"started": "2026-07-03T02:00:00Z", "run": "third", "cells": {
    "a": {"status": "failed", "cause": "new", "commit": "2222222222222222", "image": "devel@sha256:bbbbbbbbbbbbbbbb",
          "patch_sha256": null, "all_dependencies": true, "published": null, "dependencies": {"numpy": "2.1"}},
    "b": {"status": "failed", "cause": "old", "commit": "1111111111111111"},
    "c": {"status": "passed", "commit": "1111111111111111"}}}
]}"""


def nights_in(folder, text=FORMAT_1):
    (folder / "history.json").write_text(text)
    return read_history(folder).nights


def test_format_1_opens_and_gives_trends(tmp_path):
    changes = "commit 1111111111 -> 2222222222; image aaaaaaaaaaaa -> bbbbbbbbbbbb; numpy 2.0 -> 2.1; six 1.0 -> none"
    assert [(t.cell, t.kind, t.since.day, t.describe_changes()) for t in trends(nights_in(tmp_path))] == [
        ("a", "newly failing", 3, f"Changed since it was last green: {changes}"),
        ("b", "still failing", 1, "It has never been green."),
        ("c", "fixed", 1, "Nothing changed since it was last red."),
    ]


def test_only_cells_that_were_tried_grow_stale(tmp_path):
    nights, now = nights_in(tmp_path)[:2], datetime(2026, 7, 6, 3, tzinfo=UTC)
    assert stale_cells(nights, ["a", "b", "arm", "new"], now, timedelta(3)) == {"a": 5, "b": 5}
    assert stale_cells(nights, ["a", "b"], now, timedelta(6)) == {}


def test_what_a_cell_never_learned_is_no_change():
    green = NightCell(status="passed", commit="1", image="devel@sha256:a", dependencies={"numpy": "2", "six": "1"})
    early = NightCell(status="failed", commit="1", dependencies={"numpy": "3", "new": "1"}, all_dependencies=False)
    assert what_changed(green, early) == ("new none -> 1", "numpy 2 -> 3")


def test_edits_published_wheels_and_replaced_bytes_are_changes():
    def cell(digit):
        framework = {"name": "fw", "version": "1", "sha256": digit * 64}
        return NightCell(status="passed", commit="1", patch_sha256=digit, published=digit, framework=framework)

    expected = ("uncommitted changes", "published wheel 1 -> 2", "fw 1, with other bytes")
    assert what_changed(cell("1"), cell("2")) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"format": 1', '"format": 2', "Upgrade"), ("]}", "", "not valid JSON"), ("02:00:00Z", "02:00:00", "damaged")],
)
def test_a_history_that_cannot_be_read_is_named(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        nights_in(tmp_path, FORMAT_1.replace(old, new))
