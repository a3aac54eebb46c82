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
    """The error for a suite in which no process had a CUDA context. The skips' wording only says whom to blame."""
    if used_gpu is not False:
        return None
    if lacking := _skips_for_want_of_cuda(outcomes):
        return InfrastructureError(
            f"{len(lacking)} of {len(outcomes)} tests found no GPU, though the suite had one: {lacking[0][:150]}",
            "Run `wheelgrid doctor --gpu` on this host, and check that the framework is a CUDA build.",
        )
    return CellError(
        "The suite had a GPU, but none of its processes used it, so no kernel ran.",
        "Give it tests that run on the GPU, or set gpus = 0.",
    )


def doubts_about_gpu(outcomes: Sequence[CaseResult], used_gpu: bool | None) -> list[str]:
    """Warnings about a suite that used its GPU, or may have. `used_gpu` is None where the driver cannot tell."""
    if used_gpu is None:
        return ["the driver cannot tell whether a test used the GPU"]
    lacking = _skips_for_want_of_cuda(outcomes)
    passed = sum(outcome.outcome == "passed" for outcome in outcomes)
    if used_gpu and len(lacking) > passed:
        return [f"{len(lacking)} of {len(outcomes)} tests were skipped, perhaps for want of CUDA: {lacking[0][:150]}"]
    return []


def _skips_for_want_of_cuda(outcomes: Sequence[CaseResult]) -> list[str]:
    reasons = [outcome.message for outcome in outcomes if outcome.outcome == "skipped"]
    return [r for r in reasons if _NAMES_A_GPU.search(r) and _LACKS_IT.search(r) and not _WANTS_MORE.search(r)]
