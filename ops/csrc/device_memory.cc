// Just enough of the linked-in CUDA runtime for tests to feed the launchers when Paddle has no GPU support.
#include <cuda_runtime_api.h>

#include <cstddef>

extern "C" {

cudaError_t ops_device_count(int* count) { return cudaGetDeviceCount(count); }

cudaError_t ops_allocate(void** pointer, size_t bytes) { return cudaMalloc(pointer, bytes); }

cudaError_t ops_free(void* pointer) { return cudaFree(pointer); }

cudaError_t ops_copy(void* to, const void* from, size_t bytes) {
  return cudaMemcpy(to, from, bytes, cudaMemcpyDefault);
}

cudaError_t ops_synchronize() { return cudaDeviceSynchronize(); }

const char* ops_error_text(cudaError_t error) { return cudaGetErrorString(error); }
}
