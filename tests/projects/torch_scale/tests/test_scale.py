import pytest
import scale
import torch


def test_values():
    scale.double(x := torch.arange(3.0))
    assert x.tolist() == [0, 2, 4]
    assert torch.__version__.startswith(scale.BUILT_FOR)


def test_a_strided_tensor_is_refused():
    with pytest.raises(RuntimeError, match="contiguous"):
        scale.double(torch.arange(4.0)[::2])
