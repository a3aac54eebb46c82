import tracemalloc

import pytest

from wheelgrid.causes import Cause, explain, explain_text


@pytest.mark.parametrize("command", ["absent-tool -v", "sh -c absent-tool", "env absent-tool"])
def test_missing_command(cause_of, command):
    assert cause_of(command).text.startswith("command not found: absent-tool\n")


def test_last_meaningful_line(cause_of):
    cause = cause_of("echo building error.o; echo unsupported platform; echo ======; echo; exit 7")
    assert cause == Cause("unsupported platform\nthe command exited with code 7")


def test_survived_error_does_not_hide_the_last_words(cause_of):
    assert cause_of("absent-tool; echo CUDA is too old; exit 1").text.endswith("\nCUDA is too old")


def test_no_log(tmp_path):
    assert explain(tmp_path / "absent.log", 139).text.startswith("the command was ended by SIGSEGV")


def test_roots_match_whole_folders_and_the_longest_wins():
    def shown(path):
        return explain_text(f"{path}:1: error: x", 1, ["/src", "/src/work/", ""]).text.partition(":")[0]

    assert shown("/src/work/my ops/a.cc") == "my ops/a.cc"
    assert shown("/usr/src/a.cc") == "/usr/src/a.cc"
    assert shown("/src2/a.cc") == "/src2/a.cc"


def test_control_characters_and_invalid_bytes(tmp_path):
    log = tmp_path / "log"
    log.write_bytes(b"\xff\xfe 10%\r\x1b[2K\x1b]0;title\x07a.cc:1:2: \x1b[31merror: \x1b[mbad\x00 \xff\x08\r\n")
    assert explain(log, 1) == Cause("a.cc:1:2: error: bad \ufffd")


def test_large_log_is_streamed(tmp_path):
    log = tmp_path / "log"
    log.write_text(f"g++ {'-Iinclude ' * 100}\n" * 5000 + "a.cc:1:2: error: " + "long " * 1_000_000 + "end")
    tracemalloc.start()
    try:
        cause = explain(log, 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < log.stat().st_size / 10
    assert cause.text.startswith("a.cc:1:2: error: long")
    assert cause.text.endswith("long end")
    assert len(cause.text) <= 300


@pytest.mark.parametrize("unit", ["a", " ", "/", ":1", "(1", "_ ", "= ", "\x1b[", "\x1b]", "a-", "tmpxft_", "\u2028"])
def test_repetitive_lines_give_a_short_printable_cause(unit):
    lines = explain_text(f"{unit * 3000} error\nerror: {unit * 3000}\n", 1).text.splitlines()
    assert 1 <= len(lines) <= 2
    assert all(line.isprintable() and len(line) <= 300 for line in lines)
