__global__ void fill(int *values) { values[threadIdx.x] = 1; }

extern "C" void launch(int *values) { fill<<<1, 32>>>(values); }

extern "C" int toolkit(void) { return CUDART_VERSION; }
