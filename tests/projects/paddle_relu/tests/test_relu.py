import paddle
import relu_ops


def test_negative_values_become_zero():
    assert relu_ops.plain_relu(paddle.to_tensor([-1.0, 2.0])).tolist() == [0, 2]
