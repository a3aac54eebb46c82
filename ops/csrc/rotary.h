// Rotary position embedding: turns each pair of a head's features by an angle. The maths, and the CPU kernel.
#pragma once

#include <cstdint>

#include "host_device.h"

namespace wheelgrid_ops {

// x is [batch, positions, heads, head_size]; the cos and sin tables are [positions, head_size / 2].
struct Rotation {
  int64_t batch;
  int64_t positions;
  int64_t heads;
  int64_t head_size;
  bool interleaved;  // Pairs are neighbours; otherwise one feature from each half of the head.
  bool inverse;

  HOST_DEVICE int64_t pairs() const { return batch * positions * heads * (head_size / 2); }
};

template <typename Compute, typename T>
HOST_DEVICE void rotate_pair(const T* x, const T* cos, const T* sin, T* out, Rotation rotation, int64_t pair) {
  const int64_t half_size = rotation.head_size / 2;
  const int64_t head = pair / half_size;
  const int64_t frequency = pair % half_size;
  const int64_t angle = head / rotation.heads % rotation.positions * half_size + frequency;
  const int64_t first = head * rotation.head_size + (rotation.interleaved ? 2 * frequency : frequency);
  const int64_t second = first + (rotation.interleaved ? 1 : half_size);

  const Compute cosine = Compute(cos[angle]);
  const Compute sine = rotation.inverse ? -Compute(sin[angle]) : Compute(sin[angle]);
  const Compute a = Compute(x[first]);
  const Compute b = Compute(x[second]);
  out[first] = T(a * cosine - b * sine);
  out[second] = T(a * sine + b * cosine);
}

template <typename T>
void rotary_cpu(const T* x, const T* cos, const T* sin, T* out, Rotation rotation) {
  for (int64_t pair = 0; pair < rotation.pairs(); ++pair) rotate_pair<T>(x, cos, sin, out, rotation, pair);
}

}  // namespace wheelgrid_ops
