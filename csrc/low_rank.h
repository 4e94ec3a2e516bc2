// The arithmetic of merging an adapter, for both devices. They give the same bytes because every
// sum has a fixed order: an update is a chain of fused multiply-adds over the rank, from 0 upwards.
#pragma once

#include "arithmetic.h"

namespace fp8conv {

template <Dtype D>
INLINE float sum_with_update(typename FloatType<D>::Bits base, float product, float scale,
                             bool rounds_update) {
  const float update = product * scale;
  const float rounded = FloatType<D>::widen(FloatType<D>::narrow(update));
  const bool takes_rounded = rounds_update & (magnitude(update) < kInfinity);  // NaN must stay NaN.
  return FloatType<D>::widen(base) +
         from_bits(select(takes_rounded, to_bits(rounded), to_bits(update)));
}

// Rounds a result to its type, and raises `flags` unless it is finite there.
template <Dtype D>
INLINE typename FloatType<D>::Bits narrow_checked(float value, uint32_t& flags) {
  const auto bits = FloatType<D>::narrow(value);
  const bool overflows = (bits & FloatType<D>::kMask) >= FloatType<D>::kInf;
  flags |= select(overflows | (magnitude(value) >= kInfinity), kNonFinite, 0);
  return bits;
}

// A row's squares are added up in so many partial sums. Column c belongs to sum c % kNormLanes.
constexpr int kNormLanes = 32;

// The factor that gives a row this length. A row of zeros stays one.
INLINE float length_factor(float length, const double* partial_sums) {
  double squares = 0;
  for (int lane = 0; lane < kNormLanes; ++lane) squares += partial_sums[lane];
  return squares == 0 ? 0.0f : length / float(sqrt(squares));
}

}  // namespace fp8conv
