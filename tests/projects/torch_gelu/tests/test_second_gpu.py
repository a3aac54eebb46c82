import pytest
import torch
from quick_gelu import quick_gelu


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_result_stays_on_its_device():
    x = torch.ones(3, device="cuda:1")
    assert quick_gelu(x).device == x.device
