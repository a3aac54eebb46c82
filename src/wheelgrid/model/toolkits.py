"""Which GPU architectures a CUDA version can compile for."""

from wheelgrid.model.axes import cuda_version

_NEVER = (99, 0)
# The first version that compiles each, and the first that no longer does. One that is not here is left to nvcc.
_SUPPORT = {
    **dict.fromkeys(("3.0", "3.2"), ((0, 0), (11, 0))),
    **dict.fromkeys(("3.5", "3.7"), ((0, 0), (12, 0))),
    **dict.fromkeys(("5.0", "5.2", "5.3", "6.0", "6.1", "6.2", "7.0", "7.2"), ((0, 0), (13, 0))),
    "8.0": ((11, 0), _NEVER),
    "8.6": ((11, 1), _NEVER),
    **dict.fromkeys(("8.9", "9.0"), ((11, 8), _NEVER)),
    **dict.fromkeys(("10.0", "12.0"), ((12, 8), _NEVER)),
    "10.1": ((12, 8), (13, 0)),
    **dict.fromkeys(("10.3", "12.1"), ((12, 9), _NEVER)),
    **dict.fromkeys(("8.8", "11.0"), ((13, 0), _NEVER)),
}
_FAMILIES_SINCE = (12, 9)


def why_not_compilable(gpu_arch: str, cuda: str) -> str | None:
    """Returns why this CUDA version is known not to compile for an architecture such as 9.0a+PTX."""
    plain = gpu_arch.removesuffix("+PTX")
    since, until = _SUPPORT.get(plain.rstrip("af"), ((0, 0), _NEVER))
    if plain.endswith("f"):
        since = max(since, _FAMILIES_SINCE)
    version = tuple(map(int, cuda_version(cuda).split(".")))
    if version < since:
        return f"it needs CUDA {since[0]}.{since[1]} or later"
    if version >= until:
        return f"CUDA {until[0]}.{until[1]} dropped it"
    return None
