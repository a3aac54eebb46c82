import tracemalloc

import pytest

from wheelgrid.report.excerpt import read_excerpt

CAUSE = "csrc/core.c:5:9: error: 'missing' undeclared (first use in this function)"
AS_LOGGED = (
    "/build/source/csrc/core.c:5:9: \x1b[31merror:\x1b[m \u2018missing\u2019 undeclared (first use in this function)"
)


def test_the_cause_is_found_deep_in_a_huge_log_that_is_not_utf8(tmp_path):
    log, noise = tmp_path / "build.log", b"noise \xff\xfe\x00\n" * 2_000_000
    log.write_bytes(
        noise + f"just before\r\n{AS_LOGGED}\njust after\n".encode() + noise + f"==== failed: {CAUSE}\n".encode()
    )
    tracemalloc.start()
    excerpt = read_excerpt(log, CAUSE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert excerpt.line.startswith("/build/source/csrc/core.c:5:9: error: \u2018missing")
    assert (excerpt.before[-1], excerpt.after[0]) == ("just before", "just after")
    assert len(excerpt.before + excerpt.after) < 40
    assert peak < len(noise) / 3


@pytest.mark.parametrize("offset", [0, (1 << 20) - 9, 3_000_000])
def test_one_endless_line_is_cut_around_the_cause(tmp_path, offset):
    (tmp_path / "log").write_text("x" * offset + CAUSE + "y" * 3_000_000)
    line = read_excerpt(tmp_path / "log", CAUSE).line
    assert CAUSE in line
    assert len(line) < 500


def test_the_end_stands_in_where_the_cause_is_not_in_the_log(tmp_path):
    (tmp_path / "log").write_text("".join(f"line {number}\n" for number in range(1000)))
    excerpt = read_excerpt(tmp_path / "log", CAUSE)
    assert (excerpt.line, excerpt.before[-1], len(excerpt.before) < 40) == (None, "line 999", True)


def test_no_log_no_excerpt(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "private").write_text("not a log")
    (tmp_path / "link").symlink_to("private")
    assert [read_excerpt(tmp_path / name, CAUSE) for name in ("empty", "link", "absent", ".")] == [None] * 4
