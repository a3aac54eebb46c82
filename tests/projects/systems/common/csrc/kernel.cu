#include "answer.h"

namespace {
__global__ void fill(float *values) { values[threadIdx.x] = ANSWER / values[0]; }
}

extern "C" void launch(float *values) { fill<<<1, 32>>>(values); }
