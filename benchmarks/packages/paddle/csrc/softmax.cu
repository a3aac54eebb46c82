#include "helper.h"

template <typename T, int kPacks, bool kCausal>
__global__ void __launch_bounds__(kThreads) SoftmaxKernel(const T* x, T* out, int width, int height, float scale) {
  using Four = Pack<T, 4>;
  const int64_t row = int64_t{blockIdx.x} * width;
  const int visible = kCausal ? blockIdx.x % height + 1 : width;
  float values[kPacks][4], largest = -INFINITY, sum = 0;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const int column = (p * kThreads + threadIdx.x) * 4;
    const Four in = column < width ? *reinterpret_cast<const Four*>(x + row + column) : Four{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[p][i] = column + i < min(visible, width) ? float(in.values[i]) * scale : -INFINITY;
      largest = fmaxf(largest, values[p][i]);
    }
  }
  largest = BlockReduce(largest, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += values[p][i] = expf(values[p][i] - largest);
  }
  sum = BlockReduce(sum, [](float a, float b) { return a + b; });
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const int column = (p * kThreads + threadIdx.x) * 4;
    Four result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result.values[i] = T(values[p][i] / sum);
    if (column < width) *reinterpret_cast<Four*>(out + row + column) = result;
  }
}

std::vector<paddle::Tensor> Softmax(const paddle::Tensor& x, float scale, bool causal) {
  PD_CHECK(x.shape().size() >= 2, "x must have two dimensions or more");
  auto out = paddle::empty_like(x);
  const int64_t width = x.shape().back(), height = x.shape().end()[-2], rows = x.numel() / width;
  if (x.is_cpu()) {
    for (int64_t row = 0; row < rows; ++row) {
      const float* in = x.data<float>() + row * width;
      const int64_t visible = causal ? std::min(width, row % height + 1) : width;
      float *result = out.data<float>() + row * width, largest = -INFINITY, sum = 0;
      for (int64_t i = 0; i < visible; ++i) largest = std::max(largest, in[i] * scale);
      for (int64_t i = 0; i < width; ++i) sum += result[i] = i < visible ? std::exp(in[i] * scale - largest) : 0;
      for (int64_t i = 0; i < width; ++i) result[i] /= sum;
    }
    return {out};
  }
  DispatchRow(x, [&](auto type, auto packs) {
    using T = decltype(type);
    constexpr int kPacks = decltype(packs)::value;
    auto kernel = causal ? SoftmaxKernel<T, kPacks, true> : SoftmaxKernel<T, kPacks, false>;
    kernel<<<rows, kThreads>>>(static_cast<const T*>(x.data()), static_cast<T*>(out.data()), width, height, scale);
  });
  return {out};
}

PD_BUILD_OP(row_softmax)
    .Inputs({"x"})
    .Outputs({"out"})
    .Attrs({"scale: float", "causal: bool"})
    .SetKernelFn(PD_KERNEL(Softmax));
