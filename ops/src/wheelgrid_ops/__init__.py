"""RMSNorm, SwiGLU and rotary embedding for Paddle, on the CPU and on CUDA devices."""

from pathlib import Path

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

__all__ = ["LIBRARY", "rms_norm", "rotary_embedding", "swiglu"]

LIBRARY = Path(__file__).with_name("libwheelgrid_ops.so")

load_op_meta_info_and_register_op(str(LIBRARY))


def rms_norm(x: paddle.Tensor, weight: paddle.Tensor, epsilon: float = 1e-6) -> paddle.Tensor:
    """Return `x / sqrt(mean(x * x) + epsilon) * weight`, with the mean over the last dimension."""
    return paddle._C_ops._run_custom_op("wheelgrid_rms_norm", x, weight, float(epsilon))[0]


def swiglu(gate: paddle.Tensor, value: paddle.Tensor) -> paddle.Tensor:
    """Return `gate * sigmoid(gate) * value`, for two tensors of one shape."""
    return paddle._C_ops._run_custom_op("wheelgrid_swiglu", gate, value)[0]


def rotary_embedding(
    x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor, interleaved: bool = False
) -> paddle.Tensor:
    """Rotate the feature pairs of `x`, which is `[batch, positions, heads, head_size]`.

    `cos` and `sin` are constant tables of shape `[positions, head_size / 2]`. A pair is one feature from
    each half of a head, or two neighbours if `interleaved`.
    """
    if not (cos.stop_gradient and sin.stop_gradient):
        raise ValueError("rotary_embedding: cos and sin get no gradient; pass them detached")
    return paddle._C_ops._run_custom_op("wheelgrid_rotary_embedding", x, cos, sin, bool(interleaved))[0]
