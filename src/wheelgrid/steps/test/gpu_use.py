"""Whether a suite that was given GPUs has shown anything about them."""

import re
from collections.abc import Sequence

from wheelgrid.base.errors import CellError, InfrastructureError
from wheelgrid.steps.test.outcomes import CaseResult

_NAMES_A_GPU = re.compile(r"(?i)cuda|gpu|nvidia")
_LACKS_IT = re.compile(r"(?i)\b(no|not|non|without|missing|only|need\w*|requir\w*)\b|unavailable|n't|is_available")
# A test may rightly want more GPUs, a newer one, or another build than a sound host has.
_WANTS_MORE = re.compile(r"(?i)[0-9]|\b(two|four|eight|multi\w*|several|memory|capability|arch\w*|hopper|rocm|build)\b")


def why_unproven(outcomes: Sequence[CaseResult], used_gpu: bool | None) -> CellError | InfrastructureError | None:
    """The error for tests that skipped for want of CUDA or never used it. `used_gpu` is None where unknown."""
    reasons = [outcome.message for outcome in outcomes if outcome.outcome == "skipped"]
    lacking = [r for r in reasons if _NAMES_A_GPU.search(r) and _LACKS_IT.search(r) and not _WANTS_MORE.search(r)]
    passed = sum(outcome.outcome == "passed" for outcome in outcomes)
    if lacking and (used_gpu is False or len(lacking) > passed or (used_gpu is None and len(lacking) == passed)):
        return InfrastructureError(
            f"{len(lacking)} of {len(outcomes)} tests found no GPU, though the suite had one: {lacking[0][:150]}",
            "Run `wheelgrid doctor --gpu` on this host, and check that the framework is a CUDA build.",
        )
    if used_gpu is False and passed:
        return CellError(
            "The suite had a GPU, but none of its processes used it, so no kernel ran.",
            "Give it tests that run on the GPU, or set gpus = 0.",
        )
    return None
