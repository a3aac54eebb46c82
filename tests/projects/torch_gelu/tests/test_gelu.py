import numpy as np
import pytest
import torch
from quick_gelu import quick_gelu

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.mark.parametrize("device", DEVICES)
def test_values(device):
    x = np.linspace(-4, 4, 1000)
    y = quick_gelu(torch.tensor(x, device=device))
    np.testing.assert_allclose(y.cpu().numpy(), x / (1 + np.exp(-1.702 * x)))


def test_integers_are_refused():
    with pytest.raises(RuntimeError, match="floating-point"):
        quick_gelu(torch.arange(3))
