// Chooses NVFP4's E4M3 scales, on both devices. A scale is handled as its byte, since the bytes of
// positive numbers are in the order of their values.
#pragma once

#include "arithmetic.h"

namespace fp8conv::nvfp4 {

using Code = CodeType<Element::e2m1>;
using Scale = CodeType<Element::e4m3>;

// A search tries these distances from the byte of `nearest_scale`, in this order. Reaching further
// gains nothing measurable. The first of equally good scales wins.
constexpr int kSearchFirst = -2, kSearchLast = 6;

INLINE float value_of(uint32_t scale) { return from_bits(Scale::Type::decode(scale)); }

INLINE uint32_t byte_of(float scale) {
  float rounded;
  return Scale::encode_magnitude(to_bits(scale), rounded);
}

// The scale that takes a group's amax closest to the largest code. This is ModelOpt's arithmetic.
INLINE uint32_t nearest_scale(uint32_t amax, float global, const Format& format) {
  const uint32_t ideal = magnitude(from_bits(amax) / (Code::kMax * global));
  const uint32_t power_of_two =
      lesser((ideal + kExponentStep - 1) & ~(kExponentStep - 1), to_bits(256));
  const uint32_t chosen = select(format.power_of_two, power_of_two, ideal);
  return byte_of(from_bits(greater(chosen, to_bits(format.least_scale))));
}

// Keeps the better of the best scale so far and the one at `distance` from `nearest`. `size(i)` is
// the magnitude of the group's item i times the reciprocal of the global scale.
//
// The sum decides the output, so its order and its roundings are the same on every device.
template <class F>
INLINE void try_scale(F&& size, uint32_t nearest, int distance, const Format& format,
                      uint32_t& best, float& least_error) {
  const int lowest = byte_of(format.least_scale), highest = byte_of(Scale::kMax);
  const uint32_t candidate = lesser(greater(int(nearest) + distance, lowest), highest);
  const float scale = value_of(candidate), reciprocal = 1 / scale;
  float sum = 0;
  UNROLL
  for (int i = 0; i < kNvfp4Group; ++i) {
    const float v = size(i) * reciprocal;
    float rounded;
    Code::encode_magnitude(to_bits(v), rounded);
    sum += (rounded - v) * (rounded - v);
  }
  const float error = sum * (scale * scale);
  const bool is_better = error < least_error;
  best = select(is_better, candidate, best);
  least_error = from_bits(select(is_better, to_bits(error), to_bits(least_error)));
}

INLINE uint32_t flags_for(uint32_t amax, float global) {
  return (amax >= kInfinity ? kNonFinite : 0) | (is_bad_scale(to_bits(global)) ? kBadScale : 0);
}

// Stores a scale, and returns what its group's values are divided by.
INLINE float store_scale(const Task& task, uint32_t row, uint32_t col, uint32_t scale,
                         float global) {
  scale_at<uint8_t>(task, scale_index(task, row, col)) = uint8_t(scale);
  return value_of(scale) * global;
}

}  // namespace fp8conv::nvfp4
