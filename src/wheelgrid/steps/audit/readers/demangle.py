"""C++ symbols as a person writes them."""

import subprocess
import sys
from collections.abc import Sequence

# A name of 350 bytes can make the demangler spell out gigabytes, and a long one crashes it, so it gets its own process.
_PROGRAM = """
import contextlib, resource, sys, pycxxfilt
resource.setrlimit(resource.RLIMIT_DATA, (1 << 28, 1 << 28))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for name in sys.stdin.buffer.read().decode("latin-1").split("\\0"):
    with contextlib.suppress(ValueError):
        name = name.startswith("_Z") and pycxxfilt.itanium_demangle(name) or name
    sys.stdout.buffer.write(name[:4000].encode("latin-1", "replace") + b"\\0")
"""
_TIMEOUT_SECONDS = 10


def demangle(symbols: Sequence[str]) -> dict[str, str]:
    """Returns each symbol's readable form, or the symbol itself where there is none to be had."""
    unchanged = {symbol: symbol for symbol in symbols}
    if not any(symbol.startswith("_Z") for symbol in symbols):
        return unchanged
    try:
        output = subprocess.run(
            [sys.executable, "-P", "-c", _PROGRAM],
            input="\0".join(symbols).encode("latin-1"),
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return unchanged
    return dict(zip(symbols, output.decode("latin-1").split("\0")[:-1], strict=True))
