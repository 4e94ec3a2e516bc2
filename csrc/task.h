// What a kernel is asked to do and what it reports: plain numbers and pointers.
#pragma once

#include <stdint.h>

#include <type_traits>

#ifdef __CUDACC__
#define CONSTEXPR __host__ __device__ constexpr
#else
#define CONSTEXPR __attribute__((always_inline)) constexpr
#endif

namespace fp8conv {

enum class Dtype { bf16, f16, f32 };
enum class Element { e4m3, e5m2, e4m3fnuz, int8 };
enum class ScaleType { f32, bf16, f16, pow2, e8m0 };
enum class Layout { linear, tiles128x4, tiles8x4 };

CONSTEXPR int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
CONSTEXPR int size_of(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }
CONSTEXPR float largest_code(Element e) {
  return e == Element::e4m3 ? 448 : e == Element::e5m2 ? 57344 : e == Element::int8 ? 127 : 240;
}

struct Format {
  Element element;
  ScaleType scale;
  Layout layout;
  bool floor;          // Power-of-two scales round down.
  uint32_t ties_away;  // 1 or 0; int8 only.
  uint32_t flip;       // 0x80 stores int8 codes as code + 128.
  float lower, upper;  // Codes saturate here.
};

// Bits of Report::flags.
constexpr uint32_t kNonFinite = 1, kOverflow = 2, kBadCode = 4, kBadScale = 8;

// Kernels add to a report, so that one can cover many calls. Magnitudes are float bits.
struct Report {
  double signal, noise;
  unsigned long long clipped, underflowed, excess;
  uint32_t max_error, max_code, flags, unused;
};

// How far `compare` lets a code lie from its value.
struct Tolerance {
  float clip;   // Values over their scale may saturate up to this magnitude.
  float slack;  // Relative error allowed on top of half a step.
};

// Rows and columns are counted in 32 bits, which keeps the CUDA kernels' indexing cheap. Offsets
// are 64-bit.
constexpr int64_t kLongestSide = (int64_t(1) << 31) - (1 << 20);

// One row-major matrix. Rows of codes are `pitch` long; the columns past `cols` count as zeros.
struct Task {
  Format format;
  Dtype dtype;
  int64_t rows, cols, pitch;
  int64_t group_rows, group_cols, grid_rows, grid_cols;
  void* values;
  uint8_t* codes;  // Null: compute the scales alone.
  void* scales;
  Report* report;
  bool given;    // Read the scales instead of computing them.
  bool fitted;   // Given scales that were made from these values' maxima.
  bool measure;  // Sum the error into the report.
};

// Calls `f` with a run-time enum as a compile-time constant.
template <auto... kValues, class T, class F>
void dispatch(T value, F&& f) {
  (void)((value == kValues && (f(std::integral_constant<T, kValues>{}), true)) || ...);
}

template <class F>
void with_dtype(Dtype dtype, F&& f) {
  dispatch<Dtype::bf16, Dtype::f16, Dtype::f32>(dtype, f);
}

template <class F>
void with_element(Element element, F&& f) {
  dispatch<Element::e4m3, Element::e5m2, Element::e4m3fnuz, Element::int8>(element, f);
}

template <class F>
void with_types(const Task& task, F&& f) {
  with_dtype(task.dtype,
             [&](auto d) { with_element(task.format.element, [&](auto e) { f(d, e); }); });
}

}  // namespace fp8conv
