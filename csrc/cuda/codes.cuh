// A few neighbouring codes, held in one thread's registers. They are encoded and decoded in fours.
#pragma once

#include "chunk.cuh"

namespace fp8conv::cuda {

// N codes of 8 bits. Ada and later convert two FP8 values in one instruction.
template <Element E, int N>
struct ByteCodes : Packed<uint8_t, N> {
  using Packed<uint8_t, N>::words;
#if __CUDA_ARCH__ >= 890
  static constexpr bool kHardware = E == Element::e4m3 || E == Element::e5m2;
#else
  static constexpr bool kHardware = false;
#endif

  DEVICE void read(const Task& task, int row, int col, int count) {
    this->load(offset(task.codes, row, task.pitch, col), count, is_inner(task, row));
  }

  DEVICE void write(const Task& task, int row, int col, int count) const {
    this->store(offset(task.codes, row, task.pitch, col), count);
  }

  static DEVICE uint32_t encode_word(const float (&v)[4]) {
    uint16_t low, high;
    if constexpr (E == Element::e4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(v[1]), "f"(v[0]));
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(v[3]), "f"(v[2]));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(low) : "f"(v[1]), "f"(v[0]));
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(high) : "f"(v[3]), "f"(v[2]));
    }
    uint32_t word;
    asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
    return word;
  }

  static DEVICE float2 decode_pair(uint16_t pair) {
    uint32_t halves;
    if constexpr (E == Element::e4m3)
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    else
      asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
    return __half22float2(reinterpret<__half2>(halves));
  }

  // Sets word `w` from four values over their scales, and gives the values of the four codes.
  // `kPlain` promises that none clips and that ties go to even.
  template <bool kPlain>
  DEVICE void encode(int w, const float (&v)[4], const Format& format, float (&rounded)[4]) {
    if constexpr (kHardware) {
      words[w] = encode_word(v);
      decode(w, format, rounded);
    } else {
      uint32_t c[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kPlain)
          c[i] = CodeType<E>::encode_within(v[i], rounded[i]);
        else
          c[i] = CodeType<E>::encode(v[i], format, rounded[i]);
      }
      words[w] = __byte_perm(__byte_perm(c[0], c[1], 0x40), __byte_perm(c[2], c[3], 0x40), 0x5410);
      if constexpr (E == Element::int8) words[w] ^= format.code_offset * 0x01010101;
    }
  }

  DEVICE void decode(int w, const Format& format, float (&out)[4]) const {
    if constexpr (kHardware) {
      const float2 low = decode_pair(uint16_t(words[w])), high = decode_pair(words[w] >> 16);
      out[0] = low.x, out[1] = low.y, out[2] = high.x, out[3] = high.y;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) out[i] = CodeType<E>::decode(this->get(4 * w + i), format);
    }
  }

  // How many codes are zero: adding 0x7F to a byte's low bits sets its top bit unless they all are.
  DEVICE int zeros(const Format& format) const {
    uint32_t marks = 0;
#pragma unroll
    for (int w = 0; w < N / 4; ++w) {
      const uint32_t word =
          E == Element::int8 ? words[w] ^ format.code_offset * 0x01010101 : words[w];
      const uint32_t filled = ((word & 0x7F7F7F7F) + 0x7F7F7F7F) | (E == Element::int8 ? word : 0);
      marks |= (~filled & 0x80808080) >> w;
    }
    return __popc(marks);
  }
};

// N codes of 4 bits. In registers, the first of each pair is always the low one.
template <Element E, int N>
struct NibbleCodes : Packed<uint8_t, N / 2> {
  using Bytes = Packed<uint8_t, N / 2>;
  using Bytes::kWords;
  using Bytes::words;

  static DEVICE uint8_t* address(const Task& task, int row, int col) {
    return offset(task.codes, row, int(task.pitch) >> 1, col >> 1);
  }

  DEVICE void read(const Task& task, int row, int col, int count) {
    Bytes::load(address(task, row, col), (count + 1) >> 1, is_inner(task, row));
    reorder(task.format);
  }

  DEVICE void write(const Task& task, int row, int col, int count) {
    reorder(task.format);
    Bytes::store(address(task, row, col), count >> 1);
  }

  DEVICE uint32_t get(int i) const { return words[i / 8] >> (i % 8 * 4) & 15; }

  DEVICE void shift_in(uint32_t code) {
#pragma unroll
    for (int w = 0; w < kWords; ++w)
      words[w] = __funnelshift_r(words[w], w + 1 < kWords ? words[w + 1] : code, 4);
  }

  template <bool kPlain>
  DEVICE void encode(int w, const float (&v)[4], const Format& format, float (&rounded)[4]) {
    uint32_t four = 0;
#pragma unroll
    for (int i = 3; i >= 0; --i)
      four = __funnelshift_l(code_in_top_bits(v[i], format, rounded[i]), four, 4);
    words[w / 2] = w % 2 ? __byte_perm(words[w / 2], four, 0x5410) : four;
  }

  DEVICE void decode(int w, const Format& format, float (&out)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (E == Element::e2m1) {
        const int32_t top = words[w / 2] << (28 - 4 * (w % 2 * 4 + i));
        out[i] = from_bits(top >> 6 & 0x81C00000) * (1 / kAlign);
      } else {
        out[i] = CodeType<E>::decode(get(4 * w + i), format);
      }
    }
  }

  DEVICE int zeros(const Format& format) const {
    int count = 0;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const uint32_t word = words[w] ^ format.code_offset * 0x11111111;
      const uint32_t filled = ((word & 0x77777777) + 0x77777777) | (is_integer(E) ? word : 0);
      count += __popc(~filled & 0x88888888);
    }
    return count;
  }

 private:
  // This makes E2M1's subnormals those of a float, whose bits 22 to 24 are then the code's. A GPU
  // multiplies subnormals at full speed, and has twice as many units for floats as for bits.
  static constexpr float kAlign = 0x1p-126f;

  static DEVICE uint32_t code_in_top_bits(float v, const Format& format, float& rounded) {
    if constexpr (E == Element::e2m1) {
      const float size = fminf(fabsf(v), CodeType<E>::kMax);
      const float binade = from_bits(to_bits(fmaxf(size, 1)) & kInfinity);
      rounded = copysignf(fmaf(binade, -0x1p22f, fmaf(binade, 0x1p22f, size)), v);
      return to_bits(rounded * kAlign) * 65;  // The sign stays, and a copy of the rest moves up.
    } else {
      return (CodeType<E>::encode(v, format, rounded) ^ format.code_offset) << 28;
    }
  }

  DEVICE void reorder(const Format& format) {
    if (!format.high_nibble_first) return;
#pragma unroll
    for (int w = 0; w < kWords; ++w)
      words[w] = (words[w] << 4 & 0xF0F0F0F0) | (words[w] >> 4 & 0x0F0F0F0F);
  }
};

template <Element E, int N>
using Codes = std::conditional_t<bits_of(E) == 4, NibbleCodes<E, N>, ByteCodes<E, N>>;

// One code, for kernels that need no speed.
template <Element E>
DEVICE uint32_t code_at(const Task& task, int row, int col) {
  if (bits_of(E) == 8) return *offset(task.codes, row, task.pitch, col);
  const bool is_high = (col % 2 == 0) == task.format.high_nibble_first;
  return *offset(task.codes, row, task.pitch / 2, col / 2) >> (is_high ? 4 : 0) & 15;
}

}  // namespace fp8conv::cuda
