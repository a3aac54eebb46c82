import paddle
import pytest


@pytest.fixture(autouse=True)
def cpu_as_default_device():
    # A CUDA build of Paddle would run static graphs on the GPU.
    previous = paddle.get_device()
    paddle.set_device("cpu")
    yield
    paddle.set_device(previous)
