__global__ void relu_kernel(float* x) { x[threadIdx.x] = fmaxf(x[threadIdx.x], 0); }

void launch_relu(float* x, int count) { relu_kernel<<<1, count>>>(x); }
