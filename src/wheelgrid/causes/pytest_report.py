"""The first failure in pytest's report."""

import re
from collections.abc import Iterator
from itertools import dropwhile, takewhile

from wheelgrid.causes import machine
from wheelgrid.causes.clues import Cause, Clue, Weight
from wheelgrid.causes.log import Log, indentation

_SECTION = re.compile(r"=+ (?:FAILURES|ERRORS) =+$")
_TITLE = re.compile(r"\s*_+ (?!_ )(.+) _+$")
_END_OF_TRACEBACK = re.compile(r"\s*(?:-+ Captured |=+ .* =+$)")
_LOCATION = re.compile(r"([^:]+\.py:\d+)(?::|$)")
_SUMMARY = re.compile(r"(?:FAILED|ERROR) \S+\.py(?:::| - |$)")


def read(line: str, log: Log) -> Clue | None:
    if _SUMMARY.match(line):
        return Clue(Weight.ERROR, Cause(line))
    lines = log.ahead()
    cause = None
    if line.startswith("ImportError while loading conftest"):
        cause = _failure("ERROR loading conftest.py", lines)
    elif _SECTION.match(line) and (title := _TITLE.match(next(lines, ""))):
        cause = _failure(title[1] if title[1].startswith("ERROR ") else f"FAILED {title[1]}", lines)
    return Clue(Weight.ROOT, cause) if cause else None


def _failure(title: str, lines: Iterator[str]) -> Cause | None:
    block = list(takewhile(lambda line: not (_TITLE.match(line) or _END_OF_TRACEBACK.match(line)), lines))
    before = list(takewhile(lambda line: not _is_explanation(line), block))
    explanation = [line[1:] for line in takewhile(_is_explanation, block[len(before) :]) if line != "E"]
    if not explanation:
        return None
    # A syntax error's excerpt comes first, further indented.
    message = min(explanation, key=indentation).strip()
    # The long format gives the location after the explanation, and the short one before it.
    after = [line for line in dropwhile(_is_explanation, block[len(before) :]) if line][:1]
    locations = [match[1] for match in map(_LOCATION.match, [*before, *after]) if match]
    if excerpt := re.match(r'\s*File "([^"]+)", line (\d+)$', explanation[0]):
        locations.append(f"{excerpt[1]}:{excerpt[2]}")
    where = f"{locations[-1]}: " if locations else ""
    if message.endswith(":") and len(explanation) > 1:
        message += f" {explanation[1].strip()}"
    return machine.blame(f"{where}{message}\n{title}", message)


def _is_explanation(line: str) -> bool:
    return line == "E" or line.startswith("E  ")
