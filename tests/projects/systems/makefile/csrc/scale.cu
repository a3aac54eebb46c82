__device__ int twice(int x);
__global__ void scale(int *values) { values[threadIdx.x] = twice(values[threadIdx.x]); }

extern "C" void launch(int *values) { scale<<<1, 32>>>(values); }
