import torch  # noqa: F401  It loads the libraries that _C needs.

from quick_gelu._C import quick_gelu

__all__ = ["quick_gelu"]
