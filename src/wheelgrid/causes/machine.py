"""Trouble with memory, the disk or the network, whichever tool reports it."""

import re

from wheelgrid.causes.clues import Cause, Clue, Weight
from wheelgrid.causes.log import Log

# Whole phrases, because words such as bad_alloc also occur in source code and symbol names.
_MEMORY = re.compile(
    r"(?:^|\d )Killed(?:$|  )|Killed signal terminated program|internal compiler error: Killed"
    r"|died due to signal 9\b|died with <Signals\.SIGKILL|terminated with signal 9\b"
    r"|(?:exit (?:code|status):?|\] Error) (?:137|-9)\b|\[code=137\]|\] Killed$"
    r"|instance of 'std::bad_alloc'|: +std::bad_alloc$|virtual memory exhausted|Cannot allocate memory"
    r"|(?:^|: )MemoryError$|MemoryError: Unable to allocate|out of memory allocating"
    r"|(?:catastrophic error|LLVM ERROR): out of memory"
    r"|: memory exhausted|Memory allocation failure|memory allocation of \d+ bytes failed"
)
_DISK = re.compile(r"(?:[:\]] '?|^)(?:No space left on device|Disk quota exceeded)")
_NETWORK = re.compile(
    r"Network is unreachable|Temporary failure (?:in name resolution|resolving)|Name or service not known"
    r"|Could(?: not|n't) resolve (?:host|proxy)|unable to resolve host address|failed to lookup address"
)
_FATAL = re.compile(r"fatal:|curl:|wget:|error:|E:")


def read(line: str, log: Log) -> Clue | None:
    if cause := shortage(line):
        return Clue(Weight.ROOT, cause)
    if cause := no_network(line):
        return Clue(Weight.ERROR if _FATAL.match(line) else Weight.HINT, cause)
    return None


def blame(text: str, evidence: str) -> Cause:
    """`text` as the user's error, unless `evidence` shows trouble with the machine."""
    summary = text.partition("\n")[0]
    return shortage(evidence, summary) or no_network(evidence, summary) or Cause(text)


def shortage(evidence: str, summary: str = "") -> Cause | None:
    summary = summary or evidence
    if _MEMORY.search(evidence):
        return out_of_memory(summary)
    if _DISK.search(evidence):
        advice = "Free some space; `wheelgrid gc` trims the cache."
        return Cause(f"disk full: {summary}\n{advice}", infrastructure=True)
    return None


def no_network(evidence: str, summary: str = "") -> Cause | None:
    if not _NETWORK.search(evidence):
        return None
    advice = 'Containers have no network by default: set `network = "host"` in the runner file.'
    return Cause(f"no network: {summary or evidence}\n{advice}", offline=True)


def out_of_memory(summary: str) -> Cause:
    advice = "Lower `jobs` or raise `memory` in the runner file."
    return Cause(f"out of memory: {summary}\n{advice}", infrastructure=True, out_of_memory=True)
