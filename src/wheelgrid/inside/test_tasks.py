"""The tasks of the test step, as `Job.task`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class RunSuite:
    paths: Sequence[str]
    command: str | None
    isolate: str
    workers: int
    markers: str | None
    args: Sequence[str]
    timeout: int
    retries: int
    coverage: bool
    skipped_files: Sequence[str]
    skipped_tests: Sequence[str]
    only: Sequence[str]
    modules: Sequence[str]
    imports: Sequence[str]
    gpu_groups: Sequence[str]
    gpu_count: str | None
    cuda_major: int
