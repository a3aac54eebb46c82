#ifndef FILL
#define FILL 1
#endif

__global__ void fill(int *values) {
#if __CUDA_ARCH__ == 800
  values[0] = 80;
#endif
  values[threadIdx.x + 1] = FILL;
}

extern "C" void launch(int *values) { fill<<<1, 32>>>(values); }
