"""Records each kernel's time as `benchmark_seconds`, for wheelgrid to compare with the base's wheel."""

import statistics
import time

import pytest
from cases import rms_norm, rotary, swiglu
from through_launchers import Gpu, Launches

LAUNCHES_PER_SAMPLE = 50
SAMPLES = 15


def seconds_per_launch(launches, direction):
    start = time.perf_counter()
    launches.run(direction, LAUNCHES_PER_SAMPLE)
    return (time.perf_counter() - start) / LAUNCHES_PER_SAMPLE


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", [rms_norm(2048, 4096), swiglu(2048, 4096), rotary(1, 2048, 32, 128)], ids=str)
def test_kernel(case, dtype, direction, record_property):
    with Gpu() as gpu:
        arrays = case.arrays(dtype)
        launches = Launches(gpu, case, arrays, dtype)
        case.check(launches.results(), arrays, dtype)
        launches.run(direction, LAUNCHES_PER_SAMPLE)  # The GPU's clock fell while NumPy worked.
        samples = [seconds_per_launch(launches, direction) for _ in range(SAMPLES)]
    record_property("benchmark_seconds", statistics.median(samples))
