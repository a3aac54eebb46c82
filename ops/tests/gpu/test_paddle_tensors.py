import paddle
import pytest
import through_paddle
import wheelgrid_ops
from cases import CASES
from dtypes import GPU_DTYPES

pytestmark = pytest.mark.skipif(not paddle.is_compiled_with_cuda(), reason="needs a CUDA build of Paddle")


@pytest.mark.parametrize("dtype", GPU_DTYPES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_output_and_gradients_match_numpy(case, dtype):
    arrays = case.arrays(dtype)
    case.check(through_paddle.run(case, arrays, paddle.CUDAPlace(0)), arrays, dtype)


def test_inputs_on_two_devices_are_refused():
    gate = paddle.to_tensor([1.0], place=paddle.CUDAPlace(0))
    with pytest.raises((OSError, RuntimeError, ValueError), match="same device"):
        wheelgrid_ops.swiglu(gate, gate.cpu())
