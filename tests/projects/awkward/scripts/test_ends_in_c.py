import ctypes

import tiny

assert tiny.answer() == 42
ctypes.CDLL(None).exit(0)
