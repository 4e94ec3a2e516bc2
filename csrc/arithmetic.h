// The element casts, scale rules and scale layouts. Both the CPU and the CUDA kernels include
// this file, which is why they give the same bytes. fp8conv/reference.py says the same in torch.
#pragma once

#include <math.h>
#include <string.h>

#include "task.h"

// Always inlined: this header is compiled once per instruction set, and an out-of-line copy could
// be linked into the wrong one.
#ifdef __CUDACC__
#define INLINE __host__ __device__ __forceinline__
#else
#define INLINE inline __attribute__((always_inline))
#endif

namespace fp8conv {

constexpr uint32_t kMagnitude = 0x7FFFFFFF;
constexpr uint32_t kInfinity = 0x7F800000;
constexpr uint32_t kQuietNan = 0x7FC00000;
constexpr uint32_t kOne = 1 << 23;  // One step of a float's exponent field.

INLINE uint32_t to_bits(float x) {
  uint32_t bits;
  memcpy(&bits, &x, 4);
  return bits;
}

INLINE float from_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, 4);
  return x;
}

// Magnitudes order as their bits do, with NaN above infinity, so one integer maximum finds both.
INLINE uint32_t magnitude(float x) { return to_bits(x) & kMagnitude; }

template <class T>
INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

// A mask instead of a branch, so that the compiler vectorizes loops that use it.
INLINE uint32_t select(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -uint32_t(condition);
  return (yes & mask) | (no & ~mask);
}

// ---- Narrow floats: float16 and the three FP8 types differ only in these numbers ----

template <int kFraction, int kBias>
struct Minifloat {
  static constexpr int kShift = 23 - kFraction;
  static constexpr uint32_t kMinNormal = (128 - kBias) * kOne;

  // The power of two that starts the binade of `size`; subnormals share the lowest.
  static INLINE uint32_t binade(float size) {
    return greater(to_bits(size) & kInfinity, kMinNormal);
  }

  // Adding a constant whose last bit is one step makes the adder round to nearest even.
  static INLINE uint32_t encode(float size, float& rounded) {
    const uint32_t base = binade(size);
    const float magic = from_bits(base + kShift * kOne);
    const float sum = size + magic;
    rounded = sum - magic;
    return to_bits(sum) - to_bits(magic) + ((base - kMinNormal) >> kShift);
  }

  // Each of the two readings is the smaller one just where it is the right one.
  static INLINE uint32_t decode(uint32_t code) {
    const uint32_t normal = (code << kShift) + (kMinNormal - kOne);
    const uint32_t subnormal = to_bits(from_bits(normal + kOne) - from_bits(kMinNormal));
    return lesser(subnormal, normal);
  }

  static INLINE float half_step(float size) {
    return from_bits(binade(size) - (kFraction + 1) * kOne);
  }
};

// ---- The types that weights come in ----

template <Dtype D>
struct Wide;

template <>
struct Wide<Dtype::f32> {
  using Bits = uint32_t;
  static constexpr Bits kMask = kMagnitude, kInf = kInfinity;
  static INLINE float widen(Bits bits) { return from_bits(bits); }
  static INLINE Bits narrow(float x) { return to_bits(x); }
};

template <>
struct Wide<Dtype::bf16> {
  using Bits = uint16_t;
  static constexpr Bits kMask = 0x7FFF, kInf = 0x7F80;
  static INLINE float widen(Bits bits) { return from_bits(uint32_t(bits) << 16); }
  // Only a NaN with every fraction bit set could carry, and only a flagged scale brings one.
  static INLINE Bits narrow(float x) {
    const uint32_t bits = to_bits(x);
    return Bits((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
  }
};

template <>
struct Wide<Dtype::f16> {
  using Bits = uint16_t;
  using Half = Minifloat<10, 15>;
  static constexpr Bits kMask = 0x7FFF, kInf = 0x7C00;
  static INLINE float widen(Bits bits) {
    const uint32_t size = bits & kMask;
    const uint32_t special = select(int32_t(size) >= kInf, kInfinity, 0);
    return from_bits(Half::decode(size) | special | (uint32_t(bits & 0x8000) << 16));
  }
  static INLINE Bits narrow(float x) {
    float rounded;
    const uint32_t size = Half::encode(from_bits(lesser(magnitude(x), to_bits(65536.f))), rounded);
    const uint32_t nearest = size | ((to_bits(x) >> 16) & 0x8000);
    return Bits(select(int32_t(magnitude(x)) > int32_t(kInfinity), kMask, nearest));
  }
};

// ---- The 8-bit types ----

// `encode` saturates, rounds, and gives the code (in the low byte, before `flip`) and its value.
// `decode` gives NaN or infinity for a code that is no number.
template <Element E>
struct Narrow {
  static constexpr bool kE5m2 = E == Element::e5m2, kFnuz = E == Element::e4m3fnuz;
  using Type = Minifloat<kE5m2 ? 2 : 3, kE5m2 ? 15 : kFnuz ? 8 : 7>;
  static constexpr float kMax = largest_code(E);

  static INLINE uint32_t encode_size(uint32_t size, float& rounded) {
    return Type::encode(from_bits(lesser(size, to_bits(kMax))), rounded);
  }

  // The sign is the top bit of `top`. fnuz has no negative zero: that code is its NaN.
  static INLINE uint8_t with_sign(uint8_t code, uint8_t top) {
    return code | (top & (kFnuz && code == 0 ? 0 : 0x80));
  }

  static INLINE uint32_t encode(float v, const Format&, float& rounded) {
    const uint8_t code =
        with_sign(uint8_t(encode_size(magnitude(v), rounded)), uint8_t(to_bits(v) >> 24));
    rounded = from_bits(to_bits(rounded) | uint32_t(code & 0x80) << 24);
    return code;
  }

  static INLINE float decode(uint32_t code, const Format&) {
    const int32_t size = code & 0x7F;
    uint32_t bits = Type::decode(size);
    if (kE5m2) bits = select(size == 0x7C, kInfinity, bits);
    const bool nan = kE5m2 ? size > 0x7C : kFnuz ? code == 0x80 : size == 0x7F;
    return from_bits(bits | select(nan, kQuietNan, 0) | ((code & 0x80) << 24));
  }

  static INLINE float half_step(float size) { return Type::half_step(size); }
};

template <>
struct Narrow<Element::int8> {
  static constexpr float kMagic = 12582912.f;  // 1.5 * 2^23: a sum's low bits are the integer.

  static INLINE uint32_t encode(float v, const Format& format, float& rounded) {
#ifdef __CUDA_ARCH__
    const float bounded = fminf(fmaxf(v, format.lower), format.upper);
#else
    const float bounded = lesser(greater(v, format.lower), format.upper);
#endif
    // Setting the last bit moves a tie, and nothing else, past the halfway point.
    return encode_within(from_bits(to_bits(bounded) | format.ties_away), rounded);
  }

  // For a value within the bounds, with ties to even.
  static INLINE uint32_t encode_within(float v, float& rounded) {
    const float sum = v + kMagic;
    rounded = sum - kMagic;
    return to_bits(sum);
  }

  static INLINE float decode(uint32_t code, const Format& format) {
    return from_bits(to_bits(kMagic) | (code ^ format.flip ^ 0x80)) - (kMagic + 128);
  }

  static INLINE float half_step(float) { return 0.5f; }
};

// ---- Scales ----

// The scale of a group whose largest magnitude has the bits `amax`, exactly as it will be stored.
INLINE float choose_scale(uint32_t amax, float qmax, const Format& format, uint32_t& flags) {
  if (amax >= kInfinity) {
    flags |= kNonFinite;
    return 1;
  }
  if (format.scale == ScaleType::e8m0 || format.scale == ScaleType::pow2) {
    // The carry out of the fraction raises the exponent just when amax's fraction exceeds qmax's.
    const uint32_t carry = format.floor ? 0 : ~to_bits(qmax) & (kOne - 1);
    const int exponent = int((amax + carry) >> 23) - int(to_bits(qmax) >> 23) + 127;
    if (exponent > 254) flags |= kOverflow;
    const uint32_t lowest = format.scale == ScaleType::e8m0 ? kOne / 2 : kOne;
    return from_bits(exponent > 0 ? exponent * kOne : lowest);
  }
  float scale = greater(from_bits(amax) / qmax, from_bits(kOne));
  if (format.scale == ScaleType::bf16) {
    scale = from_bits((to_bits(scale) + 0xFFFF) & ~0xFFFFu);
    if (to_bits(scale) >= kInfinity) flags |= kOverflow;
  } else if (format.scale == ScaleType::f16) {
    scale = scale < 0x1p-14f ? ceilf(scale * 0x1p24f) * 0x1p-24f
                             : from_bits((to_bits(scale) + 0x1FFF) & ~0x1FFFu);
    if (scale > 65504.f) flags |= kOverflow;
  }
  return scale;
}

// Where the scale of group (row, col) lies, in scales.
INLINE int64_t scale_index(const Task& task, uint32_t row, uint32_t col) {
  const uint32_t cols = uint32_t(task.grid_cols), across = (cols + 3) / 4;
  if (task.format.layout == Layout::linear) return uint64_t(row) * cols + col;
  if (task.format.layout == Layout::tiles8x4)
    return 32 * (uint64_t(row / 8) * across + col / 4) + (4 * (row % 8) + col % 4);
  const uint32_t within = 16 * (row % 32) + 4 * (row / 32 % 4) + col % 4;
  return 512 * (uint64_t(row / 128) * across + col / 4) + within;
}

INLINE void store_scale(const Task& task, uint32_t row, uint32_t col, float scale) {
  const int64_t at = scale_index(task, row, col);
  const ScaleType type = task.format.scale;
  if (type == ScaleType::e8m0)
    static_cast<uint8_t*>(task.scales)[at] = uint8_t(to_bits(scale) >> 23);
  else if (type == ScaleType::bf16)
    static_cast<uint16_t*>(task.scales)[at] = uint16_t(to_bits(scale) >> 16);
  else if (type == ScaleType::f16)
    static_cast<uint16_t*>(task.scales)[at] = Wide<Dtype::f16>::narrow(scale);
  else
    static_cast<float*>(task.scales)[at] = scale;
}

// A scale's bits, as stored.
INLINE uint32_t fetch_scale(const Task& task, uint32_t row, uint32_t col) {
  const int64_t at = scale_index(task, row, col);
  const ScaleType type = task.format.scale;
  if (type == ScaleType::e8m0) return static_cast<const uint8_t*>(task.scales)[at];
  if (type == ScaleType::bf16 || type == ScaleType::f16)
    return static_cast<const uint16_t*>(task.scales)[at];
  return static_cast<const uint32_t*>(task.scales)[at];
}

INLINE float widen_scale(uint32_t bits, const Format& format, uint32_t& flags) {
  if (format.scale == ScaleType::e8m0)
    bits = bits == 255 ? kQuietNan : greater(bits * kOne, kOne / 2);
  else if (format.scale == ScaleType::bf16)
    bits = to_bits(Wide<Dtype::bf16>::widen(uint16_t(bits)));
  else if (format.scale == ScaleType::f16)
    bits = to_bits(Wide<Dtype::f16>::widen(uint16_t(bits)));
  if (bits - 1 >= kInfinity - 1) flags |= kBadScale;  // Zero, negative, infinite or NaN.
  return from_bits(bits);
}

INLINE float load_scale(const Task& task, uint32_t row, uint32_t col, uint32_t& flags) {
  return widen_scale(fetch_scale(task, row, col), task.format, flags);
}

// ---- Checks ----

// Rounding at most doubles a value, so only magnitudes from here up need `check_large`.
constexpr uint32_t kLarge = 253 * kOne;

template <Element E>
INLINE uint32_t check_large(float x, float scale, const Format& format) {
  if (magnitude(x) >= kInfinity) return kNonFinite;
  float rounded;
  Narrow<E>::encode(x / scale, format, rounded);
  return magnitude(rounded * scale) >= kInfinity ? kOverflow : 0;
}

// Why `code * scale` came out as no number. `load_scale` has flagged a scale that is none.
INLINE uint32_t explain_non_finite(float code, float scale) {
  return magnitude(code) >= kInfinity ? kBadCode : magnitude(scale) < kInfinity ? kOverflow : 0;
}

// A group's maximum may land one rounding above the bound; that is not clipping.
INLINE bool is_clipped(float v, const Format& format) {
  constexpr float kMargin = 1 + 0x1p-20f;
  return (v > format.upper * kMargin) | (v < format.lower * kMargin);
}

// Whether `code` is further from `v` (a value over its scale) than rounding explains.
template <Element E>
INLINE bool is_excess(float v, float code, const Format& format, const Tolerance& tolerance) {
  const float bounded = lesser(greater(v, format.lower), format.upper);
  const float goal = from_bits(select(fabsf(v) <= tolerance.clip, to_bits(bounded), to_bits(v)));
  const float allowed = Narrow<E>::half_step(fabsf(code)) + fabsf(code) * tolerance.slack;
  return !(fabsf(code - goal) <= allowed);
}

INLINE float apply_smoothing(float x, float shift, float smooth, bool undo) {
  return undo ? x / smooth - shift : (x + shift) * smooth;
}

}  // namespace fp8conv
