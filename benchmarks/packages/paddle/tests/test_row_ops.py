import paddle
import row_ops


def test_rms_norm():
    x, residual, weight = paddle.randn([3, 8]), paddle.randn([3, 8]), paddle.randn([8])
    expected = (x + residual) * paddle.rsqrt(((x + residual) ** 2).mean(-1, keepdim=True) + 1e-6) * weight
    assert paddle.allclose(row_ops.row_rms_norm(x, weight, residual, 1e-6), expected, atol=1e-5)


def test_causal_softmax():
    x = paddle.randn([2, 4, 4])
    expected = paddle.nn.functional.softmax(x * 0.5 + paddle.triu(paddle.full([4, 4], -1e9), 1))
    assert paddle.allclose(row_ops.row_softmax(x, 0.5, True), expected, atol=1e-5)
