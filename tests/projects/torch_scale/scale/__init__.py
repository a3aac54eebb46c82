import torch

from . import _C

BUILT_FOR = _C.torch_version
double = torch.ops.scale.double_
