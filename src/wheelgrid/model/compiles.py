"""What a record says of how its wheel was compiled."""

from wheelgrid.model.stored import Value

# A replay follows its record's rules, since they decide the bytes.
# 1: each command as the build gave it. 2: unused Python bindings are left out, and nvcc is given a random seed.
COMPILE_RULES = 2


class CompiledFile(Value):
    """A source file that did not come whole from the cache."""

    source: str
    # Summed over its processes, and the bytes that the largest of them took.
    seconds: float
    peak_memory: int
    # Such as "cicc compute_90", and how many others the cache had.
    steps_run: tuple[str, ...] = ()
    steps_cached: int = 0
    # None where no cache was asked.
    missed_because: str | None = None
    without_bindings: bool = False
