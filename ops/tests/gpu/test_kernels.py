"""These need a GPU but not a CUDA build of Paddle. With no GPU they fail."""

import pytest
from cases import CASES, rms_norm, rotary, swiglu
from dtypes import GPU_DTYPES
from through_launchers import Gpu, Launches

# More work than kMaxBlocks blocks take in one pass.
BEYOND_ONE_GRID = [rms_norm(8201, 3), rms_norm(2, 262_201), swiglu(2_100_001), rotary(3, 1367, 8, 128)]


@pytest.mark.parametrize("dtype", GPU_DTYPES)
@pytest.mark.parametrize("case", [*CASES, *BEYOND_ONE_GRID], ids=str)
def test_output_and_gradients_match_numpy(case, dtype):
    with Gpu() as gpu:
        arrays = case.arrays(dtype)
        case.check(Launches(gpu, case, arrays, dtype).results(), arrays, dtype)


def test_weight_gradient_is_the_same_on_every_run():
    case = rms_norm(515, 67)
    with Gpu() as gpu:
        launches = Launches(gpu, case, case.arrays("float32"), "float32")
        assert len({launches.results()[-1].tobytes() for _ in range(3)}) == 1
