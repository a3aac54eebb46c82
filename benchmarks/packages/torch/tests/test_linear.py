import pytest
import torch
from fused_linear import linear


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_linear(activation):
    x, weight, bias = torch.randn(5, 8), torch.randn(3, 8), torch.randn(3)
    expected = getattr(torch.nn.functional, activation)(x @ weight.T + bias)
    torch.testing.assert_close(linear(x, weight, bias, activation), expected)
