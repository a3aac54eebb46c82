import functools

import numpy as np
import paddle
import pytest
import through_paddle
import wheelgrid_ops
from cases import CASES, SMALL
from dtypes import CPU_DTYPES

CPU = paddle.CPUPlace()


@pytest.mark.parametrize("dtype", CPU_DTYPES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_output_and_gradients_match_numpy(case, dtype):
    arrays = case.arrays(dtype)
    case.check(through_paddle.run(case, arrays, CPU), arrays, dtype)


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_gradients_match_finite_differences(case):
    arrays = case.arrays("float64")
    _, *gradients = through_paddle.run(case, arrays, CPU)

    def loss(position, change):
        moved = [array + change if index == position else array for index, array in enumerate(arrays)]
        return (through_paddle.run(case, moved, CPU)[0] * arrays[-1]).sum()

    for position, gradient in enumerate(gradients):
        step = np.random.default_rng(position).normal(0, 1e-6, gradient.shape)
        difference = (loss(position, step) - loss(position, -step)) / 2
        assert (gradient * step).sum() == pytest.approx(difference, rel=1e-6)


# Kept alive: Paddle finds a graph's executor by id(), and crashes when a new graph gets a freed one's address.
@functools.cache
def to_static(operator):
    return paddle.jit.to_static(operator, full_graph=True, backend=None)


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_static_graph_matches_numpy(case):
    arrays = case.arrays("float32")
    case.check(through_paddle.run(case, arrays, CPU, to_static), arrays, "float32")


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_strided_inputs_and_gradients_match_numpy(case):
    def reverse_axes(tensor):
        return tensor.transpose(list(reversed(range(tensor.ndim))))

    def strided(tensor):
        return reverse_axes(reverse_axes(tensor).contiguous())

    def with_strides(operator):
        return lambda *inputs, **options: strided(operator(*map(strided, inputs), **options))

    arrays = case.arrays("float64")
    case.check(through_paddle.run(case, arrays, CPU, with_strides), arrays, "float64")


def test_rms_norm_with_a_frozen_weight():
    case = SMALL[0]
    arrays = case.arrays("float64")
    x, weight, out_grad = (paddle.to_tensor(array, place=CPU) for array in arrays)
    x.stop_gradient = False
    wheelgrid_ops.rms_norm(x, weight, **case.options).backward(out_grad)
    np.testing.assert_allclose(x.grad.numpy(), case.reference(arrays)[1])
    assert weight.grad is None
