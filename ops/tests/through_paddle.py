"""Runs a case forward and backward on Paddle tensors."""

import paddle
import wheelgrid_ops


def run(case, arrays, place, wrap=lambda operator: operator):
    *inputs, out_grad = (paddle.to_tensor(array, place=place) for array in arrays)
    variables = inputs[:1] if case.operator == "rotary_embedding" else inputs
    for variable in variables:
        variable.stop_gradient = False
    out = wrap(getattr(wheelgrid_ops, case.operator))(*inputs, **case.options)
    out.backward(out_grad)
    return [out.numpy(), *(variable.grad.numpy() for variable in variables)]
