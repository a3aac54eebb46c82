// The CUDA kernels behind a C interface, so that they need no Paddle header and tests can call them directly.
// Pointers are to dense arrays on the current device. A launcher queues its work on `stream` and does not wait.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

extern "C" {

enum OpsDtype : int { kOpsFloat32 = 0, kOpsFloat64 = 1, kOpsFloat16 = 2, kOpsBfloat16 = 3 };

cudaError_t ops_rms_norm(OpsDtype dtype, const void* x, const void* weight, void* out, int64_t rows,
                         int64_t columns, float epsilon, cudaStream_t stream);

// `workspace` has room for one double a row.
cudaError_t ops_rms_norm_grad(OpsDtype dtype, const void* x, const void* weight, const void* out_grad,
                              void* x_grad, void* weight_grad, void* workspace, int64_t rows, int64_t columns,
                              float epsilon, cudaStream_t stream);

cudaError_t ops_swiglu(OpsDtype dtype, const void* gate, const void* value, void* out, int64_t count,
                       cudaStream_t stream);

cudaError_t ops_swiglu_grad(OpsDtype dtype, const void* gate, const void* value, const void* out_grad,
                            void* gate_grad, void* value_grad, int64_t count, cudaStream_t stream);

// The gradient of a rotation is the inverse rotation of the output's gradient.
cudaError_t ops_rotary(OpsDtype dtype, const void* x, const void* cos, const void* sin, void* out,
                       int64_t batch, int64_t positions, int64_t heads, int64_t head_size, bool interleaved,
                       bool inverse, cudaStream_t stream);
}
