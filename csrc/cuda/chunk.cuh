// A few neighbouring values, held in one thread's registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "../arithmetic.h"

#define DEVICE __device__ __forceinline__

namespace fp8conv::cuda {

constexpr unsigned kWarp = 0xFFFFFFFF;

// Division of an index by a number known at launch, as a multiplication.
struct IndexDivider {
  uint32_t divisor, low, high;  // `high` and `low` are the halves of (2^64 - 1) / divisor.
  explicit IndexDivider(int64_t d)
      : divisor(uint32_t(d)), low(uint32_t(~0ull / d)), high(uint32_t(~0ull / d >> 32)) {}
  DEVICE uint32_t quotient(uint32_t n) const {
    return uint32_t((uint64_t(n + 1) * high + __umulhi(n + 1, low)) >> 32);
  }
};

// None of the three is negative. Without signs, the sum is one instruction.
template <class T>
DEVICE T* offset(T* matrix, int row, int64_t pitch, int col) {
  return matrix + (uint64_t(uint32_t(row)) * uint32_t(pitch) + uint32_t(col));
}

// An unaligned chunk is waited for as soon as it is read. So a thread that reads several asks for
// them all first.
DEVICE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// N items of type T, moved 16 bytes at a time wherever the address and the matrix's edge allow.
// Only the first `count` exist; the others read as zero.
template <class T, int N>
struct Packed {
  static constexpr int kWords = N * sizeof(T) / 4, kPerWord = 4 / sizeof(T);
  static constexpr int kVector = kWords >= 4 ? 4 : kWords, kAlignment = 4 * kVector;
  using Vector =
      std::conditional_t<kVector == 4, uint4, std::conditional_t<kVector == 2, uint2, uint32_t>>;
  uint32_t words[kWords];

  DEVICE T get(int i) const { return T(words[i / kPerWord] >> (i % kPerWord * 8 * sizeof(T))); }
  DEVICE void put(int i, T item) {
    const uint32_t kept = i % kPerWord ? words[i / kPerWord] : 0;  // Items are put in order.
    words[i / kPerWord] = kept | uint32_t(item) << (i % kPerWord * 8 * sizeof(T));
  }

  // The 16 bytes that start at byte `16 * i`.
  DEVICE uint4 piece(int i) const {
    const uint32_t* w = words + 4 * i;
    return {w[0], w[1], w[2], w[3]};
  }

  // Drops the first item and appends one. Loops use it where an index would spill the registers.
  DEVICE void shift_in(uint32_t item) {
#pragma unroll
    for (int w = 0; w < kWords; ++w)
      words[w] = __funnelshift_rc(words[w], w + 1 < kWords ? words[w + 1] : item, 8 * sizeof(T));
  }

  static DEVICE int misalignment(const T* at) {
    return reinterpret_cast<uintptr_t>(at) % kAlignment;
  }
  static DEVICE bool whole(const T* at, int count) { return count >= N && !misalignment(at); }

  // `inner` says that the memory just before and after the chunk may be read.
  DEVICE void load(const T* at, int count, bool inner) {
    if (whole(at, count)) return load_aligned<kWords>(at, words);
    if (count >= N && inner) {
      uint32_t window[kWords + kVector];
      load_aligned<kWords + kVector>(reinterpret_cast<const char*>(at) - misalignment(at), window);
      return extract(window, misalignment(at));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) put(i, i < count ? __ldg(at + i) : T(0));
  }

  // For an aligned array of whole chunks.
  DEVICE void load_chunk(const void* array, uint32_t index) {
    load_aligned<kWords>(static_cast<const Packed*>(array) + index, words);
  }
  DEVICE void store_chunk(void* array, uint32_t index) const {
    store_aligned(static_cast<Packed*>(array) + index);
  }

  DEVICE void store(T* at, int count) const {
    if (whole(at, count)) return store_aligned(at);
    if constexpr (kWords == kVector) {
      if (count >= N) return store_with_neighbours(reinterpret_cast<char*>(at), misalignment(at));
      Packed rest = *this;
#pragma unroll 1
      for (int i = 0; i < count; ++i, rest.shift_in(0)) at[i] = rest.get(0);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (i < count) at[i] = get(i);
    }
  }

 private:
  template <int kCount>
  static DEVICE void load_aligned(const void* at, uint32_t (&to)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount / kVector; ++i) {
      const Vector vector = __ldg(static_cast<const Vector*>(at) + i);
      memcpy(to + i * kVector, &vector, sizeof vector);
    }
  }

  DEVICE void store_aligned(void* at) const {
#pragma unroll
    for (int i = 0; i < kWords / kVector; ++i) {
      Vector vector;
      memcpy(&vector, words + i * kVector, sizeof vector);
      __stwb(static_cast<Vector*>(at) + i, vector);
    }
  }

  // Lanes whose chunks adjoin form a run. Each takes the last bytes of the lane before it, and so
  // can store an aligned vector. The first lane takes those of the last, which gives it the bytes
  // of both ends of the run. The lanes share those out, as one lane would need a store for each.
  DEVICE void store_with_neighbours(char* at, int skew) const {
    const unsigned lanes = __activemask(), lane = threadIdx.x % 32;
    const uintptr_t own = reinterpret_cast<uintptr_t>(at);
    const bool previous_lane_is_active = lanes << 1 >> lane & 1;
    const bool follows =
        (__shfl_up_sync(lanes, own, 1) + kAlignment == own) & previous_lane_is_active;
    const unsigned followers = __ballot_sync(lanes, follows);
    const int before = __clz(~followers << (31 - lane));
    const int after = __clz(__brev(~(followers >> lane >> 1)));

    uint32_t window[2 * kWords];
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      window[w] = __shfl_sync(lanes, words[w], follows ? lane - 1 : lane + after);
      window[kWords + w] = words[w];
    }
    Packed joined;
    joined.extract(window, kAlignment - skew);
    if (follows) joined.store_aligned(at - skew);

    uint32_t ends[4] = {};
#pragma unroll
    for (int w = 0; w < kWords; ++w) ends[w] = __shfl_sync(lanes, joined.words[w], lane - before);
    const int length = before + 1 + after;
#pragma unroll 1
    for (int i = before; i < kAlignment; i += length) {
      const bool is_high = kWords > 2 && i >= 8;
      const uint32_t byte =
          __byte_perm(is_high ? ends[2] : ends[0], is_high ? ends[3] : ends[1], i % 8);
      at[(i < skew ? after + 1 : -before) * kAlignment + i - skew] = char(byte);
    }
  }

  // Takes the words that start `skip` bytes, less than a vector, into the window.
  DEVICE void extract(uint32_t (&window)[kWords + kVector], int skip) {
    if constexpr (kVector > 2) drop_words<2>(window, skip & 8);
    if constexpr (kVector > 1) drop_words<1>(window, skip & 4);
#pragma unroll
    for (int w = 0; w < kWords; ++w) words[w] = __funnelshift_r(window[w], window[w + 1], 8 * skip);
  }

  // The count must be a constant. With a loop over counts, nvcc indexes the registers at run time,
  // which takes hundreds of instructions.
  template <int kCount>
  static DEVICE void drop_words(uint32_t (&window)[kWords + kVector], bool drops) {
#pragma unroll
    for (int w = 0; w < kWords + kCount; ++w) window[w] = drops ? window[w + kCount] : window[w];
  }
};

DEVICE bool is_inner(const Task& task, int row) { return row > 0 && row + 1 < int(task.rows); }

template <class To, class From>
DEVICE To reinterpret(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// N weights.
template <Dtype D, int N>
struct Values : Packed<typename FloatType<D>::Bits, N> {
  using Bits = typename FloatType<D>::Bits;
  using Pair = std::conditional_t<D == Dtype::f16, __half2, __nv_bfloat162>;
  using Packed<Bits, N>::words;

  static DEVICE Bits* address(const Task& task, int row, int col) {
    return offset(static_cast<Bits*>(task.values), row, task.cols, col);
  }

  static DEVICE bool has_unaligned_rows(const Task& task) {
    return unsigned(task.cols) % (16 / sizeof(Bits)) != 0 && task.rows > 1;
  }

  static DEVICE void ask_for(const Task& task, int row, int col) {
    if (row < int(task.rows) && col < int(task.cols)) prefetch(address(task, row, col));
  }

  DEVICE void read(const Task& task, int row, int col) {
    const int count = row < int(task.rows) ? int(task.cols) - col : 0;
    this->load(address(task, row, col), count, is_inner(task, row));
  }

  DEVICE float operator[](int i) const {
    if constexpr (D == Dtype::f32) return from_bits(words[i]);
    if constexpr (D == Dtype::f16) return __half2float(__ushort_as_half(this->get(i)));
    if constexpr (D == Dtype::bf16)
      return from_bits(i % 2 ? words[i / 2] & ~0xFFFFu : words[i / 2] << 16);
  }

  DEVICE void assign(const float (&x)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      if constexpr (D == Dtype::f32) words[i] = to_bits(x[i]), words[i + 1] = to_bits(x[i + 1]);
      if constexpr (D == Dtype::f16)
        words[i / 2] = reinterpret<uint32_t>(__floats2half2_rn(x[i], x[i + 1]));
      if constexpr (D == Dtype::bf16)
        words[i / 2] = reinterpret<uint32_t>(__floats2bfloat162_rn(x[i], x[i + 1]));
    }
  }

  // Item i becomes its code times `scale(i)`.
  template <class Codes, class F>
  DEVICE void assign_products(const Codes& codes, const Format& format, F&& scale) {
    float products[N];
#pragma unroll
    for (int w = 0; w < N / 4; ++w) {
      float code[4];
      codes.decode(w, format, code);
#pragma unroll
      for (int i = 0; i < 4; ++i) products[4 * w + i] = code[i] * scale(4 * w + i);
    }
    assign(products);
  }

  // The larger magnitude of each item of two words. NaN wins.
  static DEVICE uint32_t larger(uint32_t a, uint32_t b) {
    if constexpr (D == Dtype::f32)
      return max(a & kMagnitude, b & kMagnitude);
    else
      return reinterpret<uint32_t>(
          __hmax2_nan(__habs2(reinterpret<Pair>(a)), __habs2(reinterpret<Pair>(b))));
  }

  // Each item becomes the larger of its magnitude and the other's.
  DEVICE void raise(const Values& other) {
#pragma unroll
    for (int w = 0; w < this->kWords; ++w) words[w] = larger(words[w], other.words[w]);
  }

  DEVICE int zeros() const {
    int count = 0;
    if constexpr (D == Dtype::f32) {
#pragma unroll
      for (int i = 0; i < N; ++i) count += (*this)[i] == 0;
    } else {
      Pair counts{};
#pragma unroll
      for (int i = 0; i < N / 2; ++i)
        counts = __hadd2(counts, __heq2(reinterpret<Pair>(words[i]), Pair{}));
      count = int(__low2float(counts) + __high2float(counts));
    }
    return count;
  }

  // The largest magnitude, as float bits.
  DEVICE uint32_t amax() const {
    Values largest{};
#pragma unroll
    for (int i = 0; i < this->kWords; ++i) largest.words[0] = larger(largest.words[0], words[i]);
    return max(magnitude(largest[0]), magnitude(largest[1]));
  }
};

}  // namespace fp8conv::cuda
