"""C++ symbols as a person writes them."""

import subprocess
import sys
from collections.abc import Sequence

# A crafted name can crash libstdc++'s demangler or make it spell out gigabytes, so it gets its own process.
_PROGRAM = """
import ctypes, resource, sys
demangle = ctypes.CDLL("libstdc++.so.6").__cxa_demangle
demangle.restype = ctypes.c_char_p
resource.setrlimit(resource.RLIMIT_DATA, (1 << 28, 1 << 28))
for name in sys.stdin.buffer.read().split(b"\\0"):
    plain = demangle(name, None, None, None) if name.startswith(b"_Z") else None
    sys.stdout.buffer.write((plain or name)[:4000] + b"\\0")
"""
_TIMEOUT_SECONDS = 10


def demangle(symbols: Sequence[str]) -> dict[str, str]:
    """Each symbol's readable form, or the symbol itself where there is none to be had."""
    unchanged = {symbol: symbol for symbol in symbols}
    if not any(symbol.startswith("_Z") for symbol in symbols):
        return unchanged
    try:
        output = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _PROGRAM],
            input="\0".join(symbols).encode("latin-1"),
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return unchanged
    return dict(zip(symbols, output.decode("latin-1").split("\0")[:-1], strict=True))
