// RMSNorm over each row: out = x / sqrt(mean(x * x) + epsilon) * weight. The maths, and the CPU kernels.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "host_device.h"

namespace wheelgrid_ops {

template <typename T>
HOST_DEVICE T inverse_rms(T sum_of_squares, int64_t columns, float epsilon) {
  return T(1) / std::sqrt(sum_of_squares / T(columns) + T(epsilon));
}

// `mean_product` is the row's mean of out_grad * weight * x, and `scale` is its inverse RMS.
template <typename T>
HOST_DEVICE T rms_norm_x_grad(T x, T weight, T out_grad, T scale, T mean_product) {
  return scale * (out_grad * weight - (x * scale) * (mean_product * scale));
}

// On the CPU a sum is one long chain, so it is kept in double.
template <typename T>
double row_inverse_rms(const T* row, int64_t columns, float epsilon) {
  double squares = 0;
  for (int64_t column = 0; column < columns; ++column) squares += double(row[column]) * row[column];
  return inverse_rms(squares, columns, epsilon);
}

template <typename T>
void rms_norm_cpu(const T* x, const T* weight, T* out, int64_t rows, int64_t columns, float epsilon) {
  for (int64_t start = 0; start < rows * columns; start += columns) {
    const T scale = T(row_inverse_rms(x + start, columns, epsilon));
    for (int64_t column = 0; column < columns; ++column) {
      out[start + column] = x[start + column] * scale * weight[column];
    }
  }
}

template <typename T>
void rms_norm_grad_cpu(const T* x, const T* weight, const T* out_grad, T* x_grad, T* weight_grad,
                       int64_t rows, int64_t columns, float epsilon) {
  std::vector<double> column_sums(columns);
  for (int64_t start = 0; start < rows * columns; start += columns) {
    const double scale = row_inverse_rms(x + start, columns, epsilon);
    double products = 0;
    for (int64_t column = 0; column < columns; ++column) {
      products += double(out_grad[start + column]) * weight[column] * x[start + column];
    }
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t i = start + column;
      x_grad[i] = T(rms_norm_x_grad<double>(x[i], weight[column], out_grad[i], scale, products / columns));
      column_sums[column] += scale * x[i] * out_grad[i];
    }
  }
  for (int64_t column = 0; column < columns; ++column) weight_grad[column] = T(column_sums[column]);
}

}  // namespace wheelgrid_ops
