"""The inputs that every suite runs, and the comparison with the references."""

import zlib
from dataclasses import dataclass, field

import numpy as np
import references
from dtypes import TOLERANCES, decode, encode


@dataclass(frozen=True)
class Case:
    operator: str
    shape: tuple[int, ...]
    options: dict = field(default_factory=dict)
    spread: float = 1.0

    def __str__(self):
        options = [f"{name}={value:.3g}" for name, value in self.options.items()]
        return "-".join([self.operator, "x".join(map(str, self.shape)) or "scalar", *options])

    def arrays(self, dtype):
        """The operator's inputs, then the gradient of its output."""
        random = np.random.default_rng(zlib.crc32(str(self).encode()))
        if self.operator == "rotary_embedding":
            angles = random.uniform(-np.pi, np.pi, (self.shape[1], self.shape[3] // 2))
            others = [np.cos(angles), np.sin(angles)]
        else:
            others = [random.normal(size=self.shape[-1:] if self.operator == "rms_norm" else self.shape)]
        first, out_grad = random.normal(0, self.spread, self.shape), random.normal(size=self.shape)
        return [encode(array, dtype) for array in (first, *others, out_grad)]

    def reference(self, arrays):
        return getattr(references, self.operator)(*map(decode, arrays), **self.options)

    def check(self, results, arrays, dtype):
        tolerance = TOLERANCES[dtype]
        for result, expected in zip(results, self.reference(arrays), strict=True):
            assert (result.shape, result.dtype) == (np.shape(expected), arrays[0].dtype)
            # A sum that nearly cancels keeps the rounding error of its terms.
            typical = np.abs(expected).mean() if result.size else 0
            np.testing.assert_allclose(decode(result), expected, rtol=tolerance, atol=tolerance * max(typical, 1))


def rms_norm(*shape, epsilon=1e-6, spread=1.0):
    # The operator holds epsilon as a float32.
    return Case("rms_norm", shape, {"epsilon": float(np.float32(epsilon))}, spread)


def swiglu(*shape, spread=1.0):
    return Case("swiglu", shape, spread=spread)


def rotary(*shape, interleaved=False):
    return Case("rotary_embedding", shape, {"interleaved": interleaved})


SMALL = [
    rms_norm(2, 3, 5, epsilon=0.5),
    swiglu(3, 5),
    rotary(2, 3, 2, 6),
    rotary(2, 3, 2, 6, interleaved=True),
]
CASES = [
    *SMALL,
    rms_norm(7),
    rms_norm(5, 1),
    rms_norm(37, 1031),
    rms_norm(3, 4, epsilon=0.25, spread=0),
    rms_norm(0, 8),
    rms_norm(3, 0),
    swiglu(),
    swiglu(7, 1031),
    swiglu(257, spread=500),  # exp overflows
    swiglu(0, 4),
    rotary(1, 1, 1, 2),
    rotary(3, 17, 5, 66),
    rotary(3, 17, 5, 66, interleaved=True),
    rotary(0, 3, 2, 4),
    rotary(2, 0, 2, 4),
]
