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
enum class Element { e4m3, e5m2, e4m3fnuz, int8, e2m1, int4 };
enum class ScaleType { f32, bf16, f16, pow2, e8m0, e4m3 };
enum class ScaleRounding { rceil, floor, even };
enum class Layout { linear, tiles128x4, tiles8x4 };

CONSTEXPR int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

CONSTEXPR int size_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::bf16:
    case Dtype::f16: return 2;
    case Dtype::f32: return 4;
  }
  return 0;
}

CONSTEXPR int bits_of(Element element) {
  switch (element) {
    case Element::e2m1:
    case Element::int4: return 4;
    case Element::e4m3:
    case Element::e5m2:
    case Element::e4m3fnuz:
    case Element::int8: break;
  }
  return 8;
}

CONSTEXPR bool is_integer(Element element) {
  return element == Element::int8 || element == Element::int4;
}

CONSTEXPR int size_of(ScaleType type) {
  switch (type) {
    case ScaleType::e4m3:
    case ScaleType::e8m0: return 1;
    case ScaleType::bf16:
    case ScaleType::f16: return 2;
    case ScaleType::f32:
    case ScaleType::pow2: break;
  }
  return 4;
}

// How a matrix is stored, and the options for rounding it.
struct Format {
  Element element;
  ScaleType scale;
  int scale_bytes;
  Layout layout;
  bool high_nibble_first;  // Of the two 4-bit codes in a byte.
  bool power_of_two;       // Scales are chosen among the powers of two, whatever their type.
  bool search;             // E4M3 scales are chosen by their error.
  ScaleRounding scale_rounding;
  float least_scale;      // E4M3 scales are raised to this.
  uint32_t ties_away;     // 1 if integer codes round ties away from zero, and else 0.
  uint32_t code_offset;   // The sign bit if integer codes are stored unsigned, and else 0.
  float lowest, highest;  // Codes saturate here.
};

// E4M3 scales are NVFP4's. Each covers so many E2M1 codes, and all lie under one global scale.
constexpr int kNvfp4Group = 16;

// Where `encode` gets its scales.
enum class ScaleSource {
  find,       // It finds each group's amax, and stores the scale for that.
  from_amax,  // They are stored already, and were made from these values' amax.
  given,      // They are stored already, and may be anything.
};

// Bits of Report::flags.
constexpr uint32_t kNonFinite = 1, kOverflow = 2, kBadCode = 4, kBadScale = 8;

// Kernels add to a report, so that one can cover many calls. Magnitudes are float bits.
struct Report {
  double signal, noise;
  unsigned long long clipped, underflowed, excess;
  uint32_t max_error, max_code, flags;
  uint32_t max_value;  // Of those that the CPU decoded.
};

// How far `compare` lets a code lie from its value.
struct Tolerance {
  float clip;   // Values over their scale may saturate up to this magnitude.
  float slack;  // Relative error allowed on top of half a step.
};

// Rows and columns are counted in 32 bits, which keeps the CUDA kernels' indexing cheap. Offsets
// are 64-bit.
constexpr int64_t kMaxSide = (int64_t(1) << 31) - (1 << 20);

// One row-major matrix. Rows are `pitch` codes long; the columns past `cols` count as zeros.
// With 4-bit codes `pitch` is even, and each aligned run of 16 columns lies in one group.
struct Task {
  Format format;
  Dtype dtype;
  int64_t rows, cols, pitch;
  int64_t group_rows, group_cols, grid_rows, grid_cols;
  void* values;
  uint8_t* codes;  // If null, only the scales are computed.
  void* scales;
  float* global_scale;  // For E4M3 scales, which are multiplied by it
  bool global_divides;  // or, if this is set, divided.
  Report* report;
  ScaleSource scale_source;
  bool measure;  // Add the error to the report.

  CONSTEXPR bool finds_scales() const { return scale_source == ScaleSource::find; }
};

// Some float32 matrices to round a column at a time, from the last column to the first. Each column
// lies in memory as one run of `rows` values.
struct Feedback {
  Format format;
  int64_t count, rows, cols, groups;
  float* targets;             // [count][cols][rows]: what to round, and afterwards its rounding.
  float* errors;              // The same shape: the weights, and afterwards less that rounding.
  const float* coefficients;  // [count][cols][cols]: of each later column's error, for a column.
  const float* scales;        // [count][groups][rows]
  const int64_t* group_of;    // [count][cols]
};

// The most columns in one call. Between calls, a matrix product carries the errors further.
constexpr int kFeedbackColumns = 128;

// The squared error that each of several scales would give. Each column is stored as a row.
struct Search {
  Format format;
  int64_t count, rows, cols, group_cols, groups, candidates;
  const float* values;      // [count][cols][rows]
  const float* importance;  // [count][cols]: how much each column's error counts.
  const float* scales;      // [count][groups][candidates][rows]
  float* errors;            // As `scales`: the sum over a group's columns.
};

// A matrix, and the update `scale * left * right` that an adapter adds to it. All are row-major.
struct LowRank {
  Dtype dtype;
  int64_t rows, cols, rank;
  const void* base;
  const float* left;   // [rows][rank]
  const float* right;  // [rank][cols]
  float scale;
  bool rounds_update;  // To `dtype`, before it is added.
  void* sums;          // In `dtype`. They may overwrite `base`.
  float* wide_sums;    // If not null, the sums go here instead, as they are.
  Report* report;
};

// DoRA's last step, which takes float32 sums to `dtype`.
struct Rescale {
  Dtype dtype;
  int64_t rows, cols;
  const float* sums;
  const float* vector;  // The length that each row must have or, `by_columns`, each one's factor.
  bool by_columns;
  void* values;
  Report* report;
};

// The next functions call `f` with a run-time value as a compile-time constant. The build makes a
// missing case an error, so a new enum value cannot be forgotten here.
template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

template <class F>
void with_dtype(Dtype dtype, F&& f) {
  switch (dtype) {
    case Dtype::bf16: return f(Constant<Dtype::bf16>{});
    case Dtype::f16: return f(Constant<Dtype::f16>{});
    case Dtype::f32: return f(Constant<Dtype::f32>{});
  }
}

template <class F>
void with_element(Element element, F&& f) {
  switch (element) {
    case Element::e4m3: return f(Constant<Element::e4m3>{});
    case Element::e5m2: return f(Constant<Element::e5m2>{});
    case Element::e4m3fnuz: return f(Constant<Element::e4m3fnuz>{});
    case Element::int8: return f(Constant<Element::int8>{});
    case Element::e2m1: return f(Constant<Element::e2m1>{});
    case Element::int4: return f(Constant<Element::int4>{});
  }
}

template <class F>
void with_bool(bool value, F&& f) {
  return value ? f(Constant<true>{}) : f(Constant<false>{});
}

template <class F>
void with_types(const Task& task, F&& f) {
  with_dtype(task.dtype,
             [&](auto d) { with_element(task.format.element, [&](auto e) { f(d, e); }); });
}

}  // namespace fp8conv
