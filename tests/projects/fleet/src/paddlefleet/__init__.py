import colorlog  # noqa: F401
import paddlefleet_ops


def scale_all(values):
    return [paddlefleet_ops.scale(value) for value in values]
