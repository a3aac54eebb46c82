"""Moves float64 arrays to and from the element types. As in Paddle, bfloat16 is stored as uint16."""

import numpy as np

CPU_DTYPES = ["float32", "float64"]
GPU_DTYPES = [*CPU_DTYPES, "float16", "bfloat16"]
TOLERANCES = {"float32": 1e-5, "float64": 1e-12, "float16": 1e-3, "bfloat16": 8e-3}


def encode(array, dtype):
    if dtype == "bfloat16":
        return np.asarray(np.asarray(array, "float32").view("uint32") >> 16, "uint16")
    return np.asarray(array, dtype)


def decode(array):
    if array.dtype == "uint16":
        array = np.asarray(array.astype("uint32") << 16, "uint32").view("float32")
    return array.astype("float64")
