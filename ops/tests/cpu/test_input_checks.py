import re

import numpy as np
import paddle
import pytest
from wheelgrid_ops import rms_norm, rotary_embedding, swiglu


def ones(*shape, dtype="float32"):
    return paddle.to_tensor(np.ones(shape, dtype), place=paddle.CPUPlace())


BAD_CALLS = {
    "weight must have shape [4], not [3]": lambda: rms_norm(ones(2, 4), ones(3)),
    "x must have at least one dimension": lambda: rms_norm(ones(), ones(1)),
    "x and weight must have the same dtype": lambda: rms_norm(ones(4), ones(4, dtype="float64")),
    "epsilon must be 0 or more": lambda: rms_norm(ones(4), ones(4), -1),
    "same shape, not [2, 3] and [3, 2]": lambda: swiglu(ones(2, 3), ones(3, 2)),
    "float32 or float64, not int32": lambda: swiglu(ones(2, dtype="int32"), ones(2, dtype="int32")),
    "x must be [batch, positions, heads, head_size]": lambda: rotary_embedding(ones(3, 4), ones(3, 2), ones(3, 2)),
    "head_size must be even, not 5": lambda: rotary_embedding(ones(1, 3, 1, 5), ones(3, 2), ones(3, 2)),
    "cos and sin must have shape [3, 2]": lambda: rotary_embedding(ones(1, 3, 1, 4), ones(3, 2), ones(2, 2)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    # Which of these Paddle makes of a C++ exception depends on its version.
    with pytest.raises((OSError, RuntimeError, ValueError), match=re.escape(message)):
        BAD_CALLS[message]()


def test_rotary_tables_cannot_be_trained():
    cos = ones(3, 2)
    cos.stop_gradient = False
    with pytest.raises(ValueError, match="get no gradient"):
        rotary_embedding(ones(1, 3, 1, 4), cos, ones(3, 2))
