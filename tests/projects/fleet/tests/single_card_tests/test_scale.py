import paddle
import paddlefleet
import paddlefleet_ops
import tilelang  # noqa: F401


def test_the_root_package_reaches_the_operator():
    assert paddlefleet.scale_all([1, 2]) == [3, 6]


def test_it_runs_with_the_paddle_that_it_was_built_against():
    assert paddlefleet_ops.built_against() == paddle.__version__
