// Quantizing one thread's chunk, and summing what the threads measured.
#pragma once

#include "codes.cuh"

namespace fp8conv::cuda {

// What one thread adds to a Report.
struct Tally {
  double signal = 0, noise = 0;
  uint32_t clipped = 0, underflowed = 0, excess = 0, max_error = 0, max_code = 0, flags = 0;

  DEVICE void add(float value, float decoded) {
    const float error = decoded - value;
    signal += double(value) * value;
    noise += double(error) * error;
    max_error = max(max_error, magnitude(error));
  }

  // Every thread of the block calls this, once.
  DEVICE void publish(Report* report, bool measured) {
    if (flags) atomicOr(&report->flags, flags);
    if (!measured) return;
    __shared__ double2 sums[32];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x, warps = blockDim.x * blockDim.y / 32;
    const auto sum_warp = [&] {
      for (int step = 16; step; step /= 2) {
        signal += __shfl_xor_sync(kWarp, signal, step);
        noise += __shfl_xor_sync(kWarp, noise, step);
      }
    };
    const auto count = [&](unsigned long long* total, uint32_t part) {
      part = __reduce_add_sync(kWarp, part);
      if (part && thread % 32 == 0) atomicAdd(total, part);
    };
    const auto raise = [&](uint32_t* largest, uint32_t part) {
      part = __reduce_max_sync(kWarp, part);
      if (part && thread % 32 == 0 && part > __ldca(largest)) atomicMax(largest, part);
    };
    count(&report->clipped, clipped);
    count(&report->underflowed, underflowed);
    count(&report->excess, excess);
    raise(&report->max_error, max_error);
    raise(&report->max_code, max_code);
    sum_warp();
    if (thread % 32 == 0) sums[thread / 32] = {signal, noise};
    __syncthreads();
    if (thread >= 32) return;
    signal = thread < warps ? sums[thread].x : 0;
    noise = thread < warps ? sums[thread].y : 0;
    sum_warp();
    if (thread > 0) return;
    atomicAdd(&report->signal, signal);
    atomicAdd(&report->noise, noise);
  }
};

// Correctly rounded division of many values by one scale, in three operations each: a product with
// the correctly rounded reciprocal, corrected once by its exact remainder (Markstein's method).
struct Divisor {
  float scale, reciprocal;

  // Within these bounds neither a remainder nor the square of an error leaves float's range.
  static DEVICE bool is_ordinary_scale(float scale) {
    return scale >= 0x1p-32f && scale <= 0x1p32f;
  }
  static DEVICE bool is_ordinary_amax(uint32_t amax) { return amax < to_bits(0x1p50f); }

  // One Newton step on the hardware's estimate rounds correctly. `1 / scale` compiles to the same.
  static DEVICE Divisor of(float scale) {
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(scale));
    return {scale, fmaf(estimate, fmaf(-scale, estimate, 1), estimate)};
  }

  // The signs are arranged so that -0 stays -0.
  DEVICE float divide(float x) const {
    const float estimate = x * reciprocal;
    return fmaf(-fmaf(estimate, scale, -x), reciprocal, estimate);
  }
};

// Encodes values and scales of ordinary size. `divisor(i)` belongs to item i, and `may_clip` is
// false only if nothing clips.
template <Element E, bool kMeasure, bool kPlain = false, Dtype D, int N, class F>
DEVICE Codes<E, N> encode_ordinary(const Values<D, N>& x, F&& divisor, bool may_clip,
                                   const Format& format, Tally& tally) {
  Codes<E, N> codes;
  float signal = 0, noise = 0, worst = from_bits(tally.max_error);
#pragma unroll
  for (int w = 0; w < N / 4; ++w) {
    float v[4], rounded[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] = divisor(4 * w + i).divide(x[4 * w + i]);
    codes.template encode<kPlain>(w, v, format, rounded);
#pragma unroll
    for (int i = 0; kMeasure && i < 4; ++i) {
      const float value = x[4 * w + i], error = rounded[i] * divisor(4 * w + i).scale - value;
      signal = fmaf(value, value, signal);
      noise = fmaf(error, error, noise);
      worst = fmaxf(worst, fabsf(error));
    }
  }
  if constexpr (kMeasure) {
    tally.signal += signal;
    tally.noise += noise;
    tally.max_error = to_bits(worst);
    if (const int zeros = codes.zeros(format)) tally.underflowed += zeros - x.zeros();
    if (may_clip) {
      Values<D, N> again = x;
#pragma unroll
      for (int w = 0; w < x.kWords; ++w)
        asm volatile(
            ""
            : "+r"(again.words[w]));  // This keeps the compiler from holding on to all N floats.
#pragma unroll
      for (int i = 0; i < N; ++i) tally.clipped += is_clipped(divisor(i).divide(again[i]), format);
    }
  }
  return codes;
}

// Encodes any other values, one at a time and by plain division. `scale(i)` belongs to item i.
template <Element E, bool kMeasure, Dtype D, int N, class F>
DEVICE Codes<E, N> encode_extreme(Values<D, N> x, F&& scale, const Format& format, Tally& tally) {
  Codes<E, N> codes{};
#pragma unroll 1
  for (int i = 0; i < N; ++i) {
    const float value = x[0], s = scale(i), v = value / s;
    float rounded;
    const uint32_t code = CodeType<E>::encode(v, format, rounded) ^ format.code_offset;
    if (magnitude(value) >= kLarge) tally.flags |= check_large<E>(value, s, format);
    if constexpr (kMeasure) {
      tally.add(value, rounded * s);
      tally.clipped += is_clipped(v, format);
      tally.underflowed += rounded == 0 && value != 0;
    }
    x.shift_in(0);
    codes.shift_in(code);
  }
  return codes;
}

// Encodes values that share a scale, and whose magnitudes reach at most `amax`.
struct Encoder {
  Divisor divisor;
  bool is_ordinary, may_clip;

  // Zeros get the same codes from any scale, and 1 keeps them off the slow path.
  DEVICE Encoder(uint32_t amax, float scale, const Format& format)
      : divisor(Divisor::of(amax ? scale : 1)),
        is_ordinary(Divisor::is_ordinary_scale(divisor.scale) && Divisor::is_ordinary_amax(amax)) {
    const float largest = divisor.divide(from_bits(amax));
    may_clip = is_clipped(largest, format) || is_clipped(-largest, format);
  }

  template <Element E, bool kMeasure, Dtype D>
  DEVICE Codes<E, 16> encode(const Values<D, 16>& x, const Format& format, Tally& tally) const {
    if (!is_ordinary)
      return encode_extreme<E, kMeasure>(x, [&](int) { return divisor.scale; }, format, tally);
    const auto same = [&](int) { return divisor; };
    if constexpr (E == Element::int8 && kMeasure)  // Only this case is limited by arithmetic.
      if (!may_clip && !format.ties_away)
        return encode_ordinary<E, kMeasure, true>(x, same, false, format, tally);
    return encode_ordinary<E, kMeasure>(x, same, may_clip, format, tally);
  }
};

}  // namespace fp8conv::cuda
