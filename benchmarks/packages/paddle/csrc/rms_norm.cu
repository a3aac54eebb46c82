#include "helper.h"

template <typename T, int kPacks, bool kResidual>
__global__ void __launch_bounds__(kThreads)
    RmsNormKernel(const T* x, const T* residual, const T* weight, T* out, int width, float epsilon) {
  using Four = Pack<T, 4>;
  const int64_t row = int64_t{blockIdx.x} * width;
  float values[kPacks][4], squares = 0;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const int column = (p * kThreads + threadIdx.x) * 4;
    if (column >= width) continue;
    const Four in = *reinterpret_cast<const Four*>(x + row + column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[p][i] = float(in.values[i]) + (kResidual ? float(residual[row + column + i]) : 0.f);
      squares += values[p][i] * values[p][i];
    }
  }
  const float scale = rsqrtf(BlockReduce(squares, [](float a, float b) { return a + b; }) / width + epsilon);
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const int column = (p * kThreads + threadIdx.x) * 4;
    if (column >= width) continue;
    Four result = *reinterpret_cast<const Four*>(weight + column);
#pragma unroll
    for (int i = 0; i < 4; ++i) result.values[i] = T(values[p][i] * scale * float(result.values[i]));
    *reinterpret_cast<Four*>(out + row + column) = result;
  }
}

std::vector<paddle::Tensor> RmsNorm(const paddle::Tensor& x, const paddle::Tensor& weight,
                                    const paddle::optional<paddle::Tensor>& residual, float epsilon) {
  auto out = paddle::empty_like(x);
  const int64_t width = x.shape().back(), rows = x.numel() / width;
  if (x.is_cpu()) {
    for (int64_t start = 0; start < x.numel(); start += width) {
      float *row = out.data<float>() + start, squares = 0;
      for (int64_t i = 0; i < width; ++i) {
        row[i] = x.data<float>()[start + i] + (residual ? residual->data<float>()[start + i] : 0);
        squares += row[i] * row[i];
      }
      for (int64_t i = 0; i < width; ++i) row[i] *= weight.data<float>()[i] / std::sqrt(squares / width + epsilon);
    }
    return {out};
  }
  DispatchRow(x, [&](auto type, auto packs) {
    using T = decltype(type);
    constexpr int kPacks = decltype(packs)::value;
    auto kernel = residual ? RmsNormKernel<T, kPacks, true> : RmsNormKernel<T, kPacks, false>;
    kernel<<<rows, kThreads>>>(static_cast<const T*>(x.data()),
                               static_cast<const T*>(residual ? residual->data() : nullptr),
                               static_cast<const T*>(weight.data()), static_cast<T*>(out.data()), width, epsilon);
  });
  return {out};
}

PD_BUILD_OP(row_rms_norm)
    .Inputs({"x", "weight", paddle::Optional("residual")})
    .Outputs({"out"})
    .Attrs({"epsilon: float"})
    .SetKernelFn(PD_KERNEL(RmsNorm));
