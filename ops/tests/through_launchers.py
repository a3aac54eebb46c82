"""Runs a case on the GPU through the library's C interface (csrc/launchers.h), whatever Paddle supports."""

import ctypes
import math
from ctypes import byref, c_bool, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import wheelgrid_ops
from dtypes import GPU_DTYPES

DEFAULT_STREAM = c_void_p()


class Gpu:
    """The first CUDA device. It is an error if there is none; leaving the context frees the memory."""

    def __init__(self):
        self.library = ctypes.CDLL(str(wheelgrid_ops.LIBRARY))
        self.library.ops_error_text.restype = ctypes.c_char_p
        self.allocations = []
        self.call("device_count", byref(c_int()))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for pointer in self.allocations:
            self.library.ops_free(pointer)

    def call(self, name, *arguments):
        if status := getattr(self.library, f"ops_{name}")(*arguments):
            raise RuntimeError(f"CUDA {name} failed: {self.library.ops_error_text(status).decode()}")

    def upload(self, array):
        pointer = c_void_p()
        if array.size:
            self.call("allocate", byref(pointer), c_size_t(array.nbytes))
            self.allocations.append(pointer)
            self.call("copy", pointer, array.tobytes(), c_size_t(array.nbytes))
        return pointer

    def allocate_like(self, array):
        # All ones is NaN in every type, so an element that a kernel misses cannot pass.
        return self.upload(np.full(array.nbytes, 0xFF, "uint8"))

    def download(self, pointer, like):
        array = np.empty(like.shape, like.dtype)
        if array.size:
            self.call("copy", c_void_p(array.ctypes.data), pointer, c_size_t(array.nbytes))
        return array


class Launches:
    """A case's arrays on the GPU, ready to run forward and backward any number of times."""

    def __init__(self, gpu, case, arrays, dtype):
        self.gpu = gpu
        self.dtype = c_int(GPU_DTYPES.index(dtype))
        *inputs, out_grad = map(gpu.upload, arrays)
        variables = arrays[:1] if case.operator == "rotary_embedding" else arrays[:2]
        self.outputs = [(gpu.allocate_like(array), array) for array in (arrays[0], *variables)]
        out, *grads = (pointer for pointer, _ in self.outputs)

        if case.operator == "rms_norm":
            rows = math.prod(case.shape[:-1])
            settings = c_int64(rows), c_int64(case.shape[-1]), c_float(case.options["epsilon"])
            workspace = gpu.allocate_like(np.empty(rows, "float64"))
            forward = "rms_norm", *inputs, out, *settings
            backward = "rms_norm_grad", *inputs, out_grad, *grads, workspace, *settings
        elif case.operator == "swiglu":
            count = c_int64(math.prod(case.shape))
            forward = "swiglu", *inputs, out, count
            backward = "swiglu_grad", *inputs, out_grad, *grads, count
        else:
            settings = *map(c_int64, case.shape), c_bool(case.options["interleaved"])
            forward = "rotary", *inputs, out, *settings, c_bool(False)
            backward = "rotary", out_grad, *inputs[1:], *grads, *settings, c_bool(True)
        self.calls = {"forward": forward, "backward": backward}

    def run(self, direction, times=1):
        name, *arguments = self.calls[direction]
        for _ in range(times):
            self.gpu.call(name, self.dtype, *arguments, DEFAULT_STREAM)
        self.gpu.call("synchronize")

    def results(self):
        self.run("forward")
        self.run("backward")
        return [self.gpu.download(pointer, like) for pointer, like in self.outputs]
