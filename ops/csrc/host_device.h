#pragma once

// Marks the maths that the CPU and the CUDA kernels share.
#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ inline
#else
#define HOST_DEVICE inline
#endif
