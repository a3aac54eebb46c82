"""The operators and their gradients in NumPy. Each returns the output, then the inputs' gradients."""

import numpy as np


def rms_norm(x, weight, out_grad, epsilon):
    columns = max(x.shape[-1], 1)
    scale = 1 / np.sqrt((x * x).sum(-1, keepdims=True) / columns + epsilon)
    unit = x * scale
    unit_grad = out_grad * weight
    x_grad = scale * (unit_grad - unit * (unit_grad * unit).sum(-1, keepdims=True) / columns)
    return unit * weight, x_grad, (out_grad * unit).sum(tuple(range(x.ndim - 1)))


def swiglu(gate, value, out_grad):
    sigmoid = np.exp(-np.logaddexp(0, -gate))
    silu = gate * sigmoid
    return silu * value, out_grad * value * (sigmoid + silu * (1 - sigmoid)), out_grad * silu


def rotary_embedding(x, cos, sin, out_grad, interleaved):
    half = x.shape[-1] // 2
    real, imaginary = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :half], np.s_[..., half:])

    def multiply(features, factor):
        product = (features[real] + 1j * features[imaginary]) * factor
        result = np.empty_like(features)
        result[real], result[imaginary] = product.real, product.imag
        return result

    turn = (cos + 1j * sin)[:, None, :]
    return multiply(x, turn), multiply(out_grad, turn.conj())
