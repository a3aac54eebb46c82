#include "factor.h"

__host__ __device__ long scaled(long value) { return value * FACTOR; }

__global__ void scale_each(long *values) { values[threadIdx.x] = scaled(values[threadIdx.x]); }

extern "C" void scale_on_gpu(long *values, int count) { scale_each<<<1, count>>>(values); }

extern "C" long scale_on_cpu(long value) { return scaled(value); }
