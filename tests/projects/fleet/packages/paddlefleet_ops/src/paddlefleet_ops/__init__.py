from paddlefleet_ops._native import built_against, scale

__all__ = ["built_against", "scale"]
