// The element casts, scale rules and scale layouts. Both the CPU and the CUDA kernels include
// this file, which is why they give the same bytes. fp8conv/formats/reference.py is the same in
// torch.
#pragma once

#include <math.h>
#include <string.h>

#include "task.h"

// Always inlined: this header is compiled once per instruction set, and an out-of-line copy could
// be linked into the wrong one.
#ifdef __CUDACC__
#define INLINE __host__ __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#else
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace fp8conv {

constexpr uint32_t kMagnitude = 0x7FFFFFFF;
constexpr uint32_t kInfinity = 0x7F800000;
constexpr uint32_t kQuietNan = 0x7FC00000;
constexpr uint32_t kExponentStep = 1 << 23;  // One step of a float's exponent field.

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

// As integers, these bits order like the magnitudes, with NaN above infinity. So an integer
// maximum finds both the amax and any NaN.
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

// ---- Narrow floats: float16, the FP8 types and E2M1 differ only in these numbers ----

template <int kFraction, int kBias>
struct Minifloat {
  static constexpr int kShift = 23 - kFraction;
  static constexpr uint32_t kMinNormal = (128 - kBias) * kExponentStep;

  // The largest power of two that is at most `size`, but no less than the smallest normal number.
  static INLINE uint32_t binade(float size) {
    return greater(to_bits(size) & kInfinity, kMinNormal);
  }

  // Adding a constant whose last bit is one step makes the adder round to nearest even.
  static INLINE uint32_t encode(float size, float& rounded) {
    const uint32_t base = binade(size);
    const float magic = from_bits(base + kShift * kExponentStep);
    const float sum = size + magic;
    rounded = sum - magic;
    return to_bits(sum) - to_bits(magic) + ((base - kMinNormal) >> kShift);
  }

  // Decode as normal and as subnormal; the smaller result is the right one.
  static INLINE uint32_t decode(uint32_t code) {
    const uint32_t normal = (code << kShift) + (kMinNormal - kExponentStep);
    const uint32_t subnormal = to_bits(from_bits(normal + kExponentStep) - from_bits(kMinNormal));
    return lesser(subnormal, normal);
  }

  static INLINE float half_step(float size) {
    return from_bits(binade(size) - (kFraction + 1) * kExponentStep);
  }
};

// ---- The types that weights come in ----

template <Dtype D>
struct FloatType;

template <>
struct FloatType<Dtype::f32> {
  using Bits = uint32_t;
  static constexpr Bits kMask = kMagnitude, kInf = kInfinity;
  static INLINE float widen(Bits bits) { return from_bits(bits); }
  static INLINE Bits narrow(float x) { return to_bits(x); }
};

template <>
struct FloatType<Dtype::bf16> {
  using Bits = uint16_t;
  static constexpr Bits kMask = 0x7FFF, kInf = 0x7F80;
  static INLINE float widen(Bits bits) { return from_bits(uint32_t(bits) << 16); }
  // The carry would overflow for a NaN with every fraction bit set. Such a NaN can only come from
  // a bad scale, which has raised a flag already.
  static INLINE Bits narrow(float x) {
    const uint32_t bits = to_bits(x);
    return Bits((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
  }
};

template <>
struct FloatType<Dtype::f16> {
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

// ---- The types of codes ----

// Each element type specializes this, with:
//   kMax       its largest code;
//   encode     which saturates and rounds. It returns the code in its low bits, without any
//              `code_offset`, and sets `rounded` to the code's value;
//   decode     which returns NaN or infinity for a code that is no number;
//   half_step  the largest error that rounding causes near a magnitude.
template <Element E>
struct CodeType;

// The float types differ in their fields' widths, and in which codes are no numbers.
enum class Specials {
  none,                  // Every code is a number.
  like_ieee,             // The top exponent holds infinity and NaNs.
  nan_is_all_ones,       // There is no infinity.
  nan_is_negative_zero,  // There is neither infinity nor negative zero.
};

template <int kBits, int kFraction, int kBias, int kLargest, Specials kSpecials>
struct FloatCode {
  using Type = Minifloat<kFraction, kBias>;
  static constexpr float kMax = kLargest;
  static constexpr uint32_t kSign = 1 << (kBits - 1);
  static constexpr bool kHasNegativeZero = kSpecials != Specials::nan_is_negative_zero;

  static INLINE uint32_t encode_magnitude(uint32_t size, float& rounded) {
    return Type::encode(from_bits(lesser(size, to_bits(kMax))), rounded);
  }

  // The sign is the top bit of `top`.
  static INLINE uint8_t with_sign(uint8_t code, uint8_t top) {
    return code | (top >> (8 - kBits) & (!kHasNegativeZero && code == 0 ? 0 : kSign));
  }

  static INLINE uint32_t encode(float v, const Format&, float& rounded) {
    const uint8_t code =
        with_sign(uint8_t(encode_magnitude(magnitude(v), rounded)), uint8_t(to_bits(v) >> 24));
    rounded = from_bits(to_bits(rounded) | (code & kSign) << (32 - kBits));
    return code;
  }

  static INLINE float decode(uint32_t code, const Format&) {
    const int32_t size = code & (kSign - 1);
    uint32_t bits = Type::decode(size);
    bool nan = kSpecials == Specials::nan_is_negative_zero && code == kSign;
    if constexpr (kSpecials == Specials::nan_is_all_ones) nan = size == kSign - 1;
    if constexpr (kSpecials == Specials::like_ieee) {
      constexpr int32_t kInfinite = (kSign - 1) >> kFraction << kFraction;
      bits = select(size == kInfinite, kInfinity, bits);
      nan = size > kInfinite;
    }
    return from_bits(bits | select(nan, kQuietNan, 0) | (code & kSign) << (32 - kBits));
  }

  static INLINE float half_step(float size) { return Type::half_step(size); }
};

template <int kBits>
struct IntegerCode {
  static constexpr uint32_t kSign = 1 << (kBits - 1);
  static constexpr float kMax = kSign - 1;
  // Adding 1.5 * 2^23 leaves an integer in the low bits.
  static constexpr float kMagic = 12582912.f;

  static INLINE uint32_t encode(float v, const Format& format, float& rounded) {
#ifdef __CUDA_ARCH__
    const float bounded = fminf(fmaxf(v, format.lowest), format.highest);
#else
    const float bounded = lesser(greater(v, format.lowest), format.highest);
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
    return from_bits(to_bits(kMagic) | (code ^ format.code_offset ^ kSign)) - (kMagic + kSign);
  }

  static INLINE float half_step(float) { return 0.5f; }
};

template <>
struct CodeType<Element::e4m3> : FloatCode<8, 3, 7, 448, Specials::nan_is_all_ones> {};
template <>
struct CodeType<Element::e5m2> : FloatCode<8, 2, 15, 57344, Specials::like_ieee> {};
template <>
struct CodeType<Element::e4m3fnuz> : FloatCode<8, 3, 8, 240, Specials::nan_is_negative_zero> {};
template <>
struct CodeType<Element::e2m1> : FloatCode<4, 1, 1, 6, Specials::none> {};
template <>
struct CodeType<Element::int8> : IntegerCode<8> {};
template <>
struct CodeType<Element::int4> : IntegerCode<4> {};

// ---- Scales ----

// The power of two that takes `amax` to at most `largest_code` or, unless it is rounded up, just
// past that.
INLINE float power_of_two_scale(uint32_t amax, float largest_code, const Format& format,
                                uint32_t lowest, uint32_t& flags) {
  // Added to amax's fraction, this carries into the exponent if the scale must be the larger one.
  uint32_t carry = 0;
  if (format.scale_rounding == ScaleRounding::rceil)
    carry = ~to_bits(largest_code) & (kExponentStep - 1);
  // For E2M1 alone: half a step rounds amax to one bit of fraction.
  if (format.scale_rounding == ScaleRounding::even) carry = kExponentStep / 4;
  const int exponent = int((amax + carry) >> 23) - int(to_bits(largest_code) >> 23) + 127;
  if (exponent > 254) flags |= kOverflow;
  return from_bits(exponent > 0 ? exponent * kExponentStep : lowest);
}

INLINE float float_scale(uint32_t amax, float largest_code) {
  return greater(from_bits(amax) / largest_code, from_bits(kExponentStep));
}

INLINE float round_up_to_bf16(float scale, uint32_t& flags) {
  const uint32_t bits = (to_bits(scale) + 0xFFFF) & ~0xFFFFu;
  if (bits >= kInfinity) flags |= kOverflow;
  return from_bits(bits);
}

INLINE float round_up_to_f16(float scale, uint32_t& flags) {
  const bool is_subnormal = scale < 0x1p-14f;
  scale = is_subnormal ? ceilf(scale * 0x1p24f) * 0x1p-24f
                       : from_bits((to_bits(scale) + 0x1FFF) & ~0x1FFFu);
  if (scale > 65504.f) flags |= kOverflow;
  return scale;
}

// The scale of a group whose largest magnitude has the bits `amax`, exactly as it will be stored.
INLINE float choose_scale(uint32_t amax, float largest_code, const Format& format,
                          uint32_t& flags) {
  if (amax >= kInfinity) {
    flags |= kNonFinite;
    return 1;
  }
  const uint32_t lowest = format.scale == ScaleType::e8m0 ? kExponentStep / 2 : kExponentStep;
  const float scale = format.power_of_two
                          ? power_of_two_scale(amax, largest_code, format, lowest, flags)
                          : float_scale(amax, largest_code);
  switch (format.scale) {
    case ScaleType::bf16: return round_up_to_bf16(scale, flags);
    case ScaleType::f16: return round_up_to_f16(scale, flags);
    case ScaleType::f32:
    case ScaleType::pow2:
    case ScaleType::e8m0:
    case ScaleType::e4m3: break;  // Only the global scale above it comes here.
  }
  return scale;
}

// Any global scale suits a matrix of zeros. It gets 1, as engines also use its reciprocal.
INLINE void store_global_scale(const Task& task, uint32_t amax, float largest_value,
                               float* reciprocal, uint32_t& flags) {
  *task.global_scale = amax ? choose_scale(amax, largest_value, task.format, flags) : 1;
  if (reciprocal) *reciprocal = 1 / *task.global_scale;
}

// The position of the scale of group (row, col) among all the scales.
INLINE int64_t scale_index(const Task& task, uint32_t row, uint32_t col) {
  const uint32_t cols = uint32_t(task.grid_cols), tiles_across = (cols + 3) / 4;
  // The usual layout is tested first, which is quicker on a GPU than the switch.
  if (task.format.layout == Layout::linear) return uint64_t(row) * cols + col;
  switch (task.format.layout) {
    case Layout::tiles8x4:
      return 32 * (uint64_t(row / 8) * tiles_across + col / 4) + (4 * (row % 8) + col % 4);
    case Layout::tiles128x4: {
      const uint32_t within_tile = 16 * (row % 32) + 4 * (row / 32 % 4) + col % 4;
      return 512 * (uint64_t(row / 128) * tiles_across + col / 4) + within_tile;
    }
    case Layout::linear: break;
  }
  return 0;
}

template <class T>
INLINE T& scale_at(const Task& task, int64_t index) {
  return static_cast<T*>(task.scales)[index];
}

INLINE void store_scale(const Task& task, uint32_t row, uint32_t col, float scale) {
  const int64_t at = scale_index(task, row, col);
  switch (task.format.scale) {
    case ScaleType::e8m0: scale_at<uint8_t>(task, at) = uint8_t(to_bits(scale) >> 23); break;
    case ScaleType::bf16: scale_at<uint16_t>(task, at) = uint16_t(to_bits(scale) >> 16); break;
    case ScaleType::f16: scale_at<uint16_t>(task, at) = FloatType<Dtype::f16>::narrow(scale); break;
    case ScaleType::f32:
    case ScaleType::pow2: scale_at<float>(task, at) = scale; break;
    case ScaleType::e4m3: break;  // See nvfp4.h.
  }
}

// A scale's bits, as stored.
INLINE uint32_t fetch_scale(const Task& task, uint32_t row, uint32_t col) {
  const int64_t at = scale_index(task, row, col);
  if (task.format.scale_bytes == 4) return scale_at<uint32_t>(task, at);
  return task.format.scale_bytes == 2 ? scale_at<uint16_t>(task, at) : scale_at<uint8_t>(task, at);
}

INLINE uint32_t widen_narrow_scale(uint32_t bits, ScaleType type) {
  switch (type) {
    case ScaleType::e8m0:
      bits = bits == 255 ? kQuietNan : greater(bits * kExponentStep, kExponentStep / 2);
      break;
    case ScaleType::bf16: bits = to_bits(FloatType<Dtype::bf16>::widen(uint16_t(bits))); break;
    case ScaleType::f16: bits = to_bits(FloatType<Dtype::f16>::widen(uint16_t(bits))); break;
    case ScaleType::e4m3:  // See `widen_two_level_scale`.
    case ScaleType::f32:
    case ScaleType::pow2: break;
  }
  return bits;
}

// Whether a float is zero, negative, infinite or NaN.
INLINE bool is_bad_scale(uint32_t bits) { return bits - 1 >= kInfinity - 1; }

// An E4M3 scale under the global one. Other tools give a group of tiny values the scale 0.
INLINE float widen_two_level_scale(uint32_t byte, float global, const Task& task, uint32_t& flags) {
  const float own = CodeType<Element::e4m3>::decode(byte, task.format);
  const float scale = task.global_divides ? own / global : own * global;
  const bool is_divisor = task.scale_source == ScaleSource::given;
  const bool is_bad =
      is_bad_scale(to_bits(global)) | (to_bits(scale) >= kInfinity) | (is_divisor & (scale == 0));
  flags |= select(is_bad, kBadScale, 0);
  return scale;
}

// What the codes of a group are multiplied by. Some tools use negative scales with INT4 and with
// INT8 that is stored unsigned, to reach the lowest code on either side of zero.
template <Element E>
INLINE float widen_scale(uint32_t bits, const Task& task, uint32_t& flags) {
  if (E == Element::e2m1 && task.format.scale == ScaleType::e4m3)
    return widen_two_level_scale(bits, *task.global_scale, task, flags);
  if (task.format.scale_bytes < 4) bits = widen_narrow_scale(bits, task.format.scale);
  const bool has_sign = E == Element::int4 || (E == Element::int8 && task.format.code_offset);
  if (is_bad_scale(has_sign ? bits & kMagnitude : bits)) flags |= kBadScale;
  return from_bits(bits);
}

template <Element E>
INLINE float load_scale(const Task& task, uint32_t row, uint32_t col, uint32_t& flags) {
  return widen_scale<E>(fetch_scale(task, row, col), task, flags);
}

// ---- Checks ----

// Rounding at most doubles a value, so only magnitudes from here up need `check_large`.
constexpr uint32_t kLarge = 253 * kExponentStep;

template <Element E>
INLINE uint32_t check_large(float x, float scale, const Format& format) {
  if (magnitude(x) >= kInfinity) return kNonFinite;
  float rounded;
  CodeType<E>::encode(x / scale, format, rounded);
  return magnitude(rounded * scale) >= kInfinity ? kOverflow : 0;
}

// The flag for a `code * scale` that is not finite. If the scale is at fault, `load_scale` has
// raised its flag already.
INLINE uint32_t explain_non_finite(float code, float scale) {
  if (magnitude(code) >= kInfinity) return kBadCode;
  return magnitude(scale) < kInfinity ? kOverflow : 0;
}

// Dividing a group's amax by its scale can round to just above the bound. That is not clipping.
INLINE bool is_clipped(float v, const Format& format) {
  constexpr float kMargin = 1 + 0x1p-20f;
  return (v > format.highest * kMargin) | (v < format.lowest * kMargin);
}

// An E4M3 scale rounds to 0 only if its group's values are under half a step of this scale.
INLINE float stand_in_for_zero_scale(const Task& task) {
  if (!task.global_scale) return 0;
  return task.global_divides ? 0x1p-5f / *task.global_scale : 0x1p-5f * *task.global_scale;
}

// Whether `code` is further from `v` (a value over its scale) than rounding explains.
template <Element E>
INLINE bool is_excess(float v, float code, const Format& format, const Tolerance& tolerance) {
  const float bounded = lesser(greater(v, format.lowest), format.highest);
  const float goal = from_bits(select(fabsf(v) <= tolerance.clip, to_bits(bounded), to_bits(v)));
  const float size = greater(fabsf(code), fabsf(bounded));
  const float allowed = CodeType<E>::half_step(fabsf(code)) + size * tolerance.slack;
  return !(fabsf(code - goal) <= allowed);
}

INLINE float apply_smoothing(float x, float shift, float smooth, bool undo) {
  return undo ? x / smooth - shift : (x + shift) * smooth;
}

}  // namespace fp8conv
