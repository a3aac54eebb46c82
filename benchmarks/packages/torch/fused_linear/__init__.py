import torch  # noqa: F401  It loads the libraries that _C needs.

from fused_linear._C import linear

__all__ = ["linear"]
