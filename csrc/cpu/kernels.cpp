// Compiled once per instruction set. Every group shape takes the same route: a run of columns gets
// one scale per column, and a branch-free loop that the compiler vectorizes does the rest.
#include "kernels.h"

#include "../feedback.h"
#include "../nvfp4.h"
#include "low_rank.h"

namespace fp8conv {
namespace {

constexpr int kRun = 2048;  // Columns at a time: the arrays of one run stay in the L1 cache.

template <Dtype D>
using Bits = typename FloatType<D>::Bits;

template <Dtype D>
Bits<D>* values_at(const Task& task, int64_t row, int64_t col) {
  return static_cast<Bits<D>*>(task.values) + row * task.cols + col;
}

// How many of the `count` columns from `col` are not padding.
int64_t real_columns(const Task& task, int64_t col, int64_t count) {
  return greater<int64_t>(0, lesser(count, task.cols - col));
}

// Calls f(top, bottom, col, count) for each block of at most one group's rows and kRun columns. A
// block holds whole groups' columns, or part of one group's.
template <class F>
void for_each_block(const Task& task, int64_t first, int64_t last, int64_t width, F&& f) {
  const int64_t span = greater(task.group_cols, kRun / task.group_cols * task.group_cols);
  for (int64_t top = first, bottom; top < last; top = bottom) {
    bottom = lesser(last, (top / task.group_rows + 1) * task.group_rows);
    for (int64_t left = 0; left < width; left += span) {
      const int64_t right = lesser(width, left + span);
      for (int64_t col = left; col < right; col += kRun)
        f(top, bottom, col, int(lesser<int64_t>(kRun, right - col)));
    }
  }
}

// log2(N) perfect shuffles of N x N items transpose them; each shuffle is a few vector unpacks.
template <class T, int N>
INLINE void transpose_tile(const T* in, int64_t in_pitch, T* out, int64_t out_pitch) {
  alignas(64) T a[N * N], b[N * N];
  T *from = a, *to = b;
  for (int row = 0; row < N; ++row) memcpy(a + row * N, in + row * in_pitch, N * sizeof(T));
  for (int round = 1; round < N; round *= 2) {
    for (int i = 0; i < N * N / 2; ++i) {
      to[2 * i] = from[i];
      to[2 * i + 1] = from[i + N * N / 2];
    }
    T* const done = to;
    to = from;
    from = done;
  }
  for (int row = 0; row < N; ++row) memcpy(out + row * out_pitch, from + row * N, N * sizeof(T));
}

// ---- Group maxima ----

template <Dtype D>
INLINE Bits<D> largest(const Bits<D>* x, int64_t count) {
  Bits<D> amax = 0;
  for (int64_t i = 0; i < count; ++i) amax = greater<Bits<D>>(amax, x[i] & FloatType<D>::kMask);
  return amax;
}

// The maxima, as float bits, of the groups in columns [col, col + count). Returns their number.
template <Dtype D>
int block_maxima(const Task& task, int64_t top, int64_t bottom, int64_t col, int64_t count,
                 uint32_t* maxima) {
  const int64_t size = task.group_cols, real = real_columns(task, col, count);
  const int groups = int(ceil_div(count, size));
  const Bits<D>* x = values_at<D>(task, top, col);
  const auto widen = [](Bits<D> bits) { return to_bits(FloatType<D>::widen(bits)); };
  if (groups == 1) {
    Bits<D> amax = 0;
    for (int64_t row = 0; row < bottom - top; ++row)
      amax = greater(amax, largest<D>(x + row * task.cols, real));
    maxima[0] = widen(amax);
    return 1;
  }
  alignas(64) Bits<D> columns[kRun];
  if (bottom - top > 1) {
    memset(columns, 0, sizeof columns);
    for (int64_t row = top; row < bottom; ++row, x += task.cols)
      for (int i = 0; i < real; ++i)
        columns[i] = greater<Bits<D>>(columns[i], x[i] & FloatType<D>::kMask);
    x = columns;
  }
  int group = 0;
  if (size == 32)  // A constant length unrolls.
    for (; group < real / 32; ++group) maxima[group] = widen(largest<D>(x + group * 32, 32));
  if (size == 1)
    for (; group < real; ++group) maxima[group] = widen(x[group] & FloatType<D>::kMask);
  for (; group < groups; ++group)
    maxima[group] = widen(largest<D>(x + group * size, lesser(size, real - group * size)));
  return groups;
}

void find_amax(const Task& task, int64_t first, int64_t last, uint32_t* grid) {
  with_dtype(task.dtype, [&](auto d) {
    for_each_block(task, first, last, task.cols, [&](auto top, auto bottom, auto col, int count) {
      uint32_t maxima[kRun];
      const int groups = block_maxima<d()>(task, top, bottom, col, count, maxima);
      uint32_t* entry = grid + top / task.group_rows * task.grid_cols + col / task.group_cols;
      for (int i = 0; i < groups; ++i) {  // Other threads may be raising the same entry.
        if (maxima[i] >= kInfinity) task.report->flags |= kNonFinite;
        uint32_t seen = __atomic_load_n(entry + i, __ATOMIC_RELAXED);
        while (seen < maxima[i] &&
               !__atomic_compare_exchange_n(entry + i, &seen, maxima[i], true, __ATOMIC_RELAXED,
                                            __ATOMIC_RELAXED)) {
        }
      }
    });
  });
}

// ---- NVFP4's scales ----

constexpr int kGroupsInRun = kRun / kNvfp4Group;

// Sets the E4M3 scales of the groups in `count` values. The groups are laid side by side, so that
// each lane of a vector works on one of them. Whole tiles are worked on, padded with zeros.
template <Dtype D>
uint32_t choose_nvfp4_scales(const Bits<D>* x, int count, int groups, float global,
                             const Format format, uint32_t* __restrict best) {
  constexpr int N = kNvfp4Group;
  groups = int(ceil_div(groups, N)) * N;
  alignas(64) Bits<D> padded[kRun], items[N][kGroupsInRun];
  if (count < groups * N) {
    memcpy(padded, x, count * sizeof *x);
    memset(padded + count, 0, (groups * N - count) * sizeof *x);
    x = padded;
  }
  for (int group = 0; group < groups; group += N)
    transpose_tile<Bits<D>, N>(x + group * N, N, &items[0][group], kGroupsInRun);

  alignas(64) uint32_t nearest[kGroupsInRun];
  uint32_t largest_amax = 0;
  for (int group = 0; group < groups; ++group) {
    Bits<D> amax = 0;
    UNROLL
    for (int i = 0; i < N; ++i)
      amax = greater<Bits<D>>(amax, items[i][group] & FloatType<D>::kMask);
    const uint32_t bits = to_bits(FloatType<D>::widen(amax));
    largest_amax = greater(largest_amax, bits);
    best[group] = nearest[group] = nvfp4::nearest_scale(bits, global, format);
  }
  if (format.search) {
    alignas(64) float sizes[N][kGroupsInRun], least_error[kGroupsInRun];
    const float reciprocal = 1 / global;
    for (int i = 0; i < N; ++i)
      for (int group = 0; group < groups; ++group)
        sizes[i][group] = FloatType<D>::widen(items[i][group] & FloatType<D>::kMask) * reciprocal;
    for (int group = 0; group < groups; ++group) least_error[group] = from_bits(kInfinity);
    for (int distance = nvfp4::kSearchFirst; distance <= nvfp4::kSearchLast; ++distance)
      for (int group = 0; group < groups; ++group)
        nvfp4::try_scale([&](int i) { return sizes[i][group]; }, nearest[group], distance, format,
                         best[group], least_error[group]);
  }
  return nvfp4::flags_for(largest_amax, global);
}

// ---- The scales of one block, repeated so that each column has its own ----

// The power of two that brings `scale` near 1. Error sums are taken in these units, where their
// squares neither overflow nor vanish.
INLINE float unit_factor(float scale) {
  return from_bits(254 * kExponentStep - lesser(to_bits(scale) & kInfinity, 253 * kExponentStep));
}

struct Scales {
  alignas(64) float of[kRun];
  float largest_scale, factor;  // The second is the unit_factor of the first.
  bool may_clip;

  // `scale(i)` gives the scale of the block's i-th group.
  template <class F>
  INLINE void fill(int64_t size, int count, F&& scale) {
    uint32_t amax = 0;
    for (int group = 0, start = 0; start < count; ++group) {
      const float value = scale(group);
      const int length = int(lesser<int64_t>(size, count - start));
      amax = greater(amax, magnitude(value));
      if (length == 32)
        for (int i = 0; i < 32; ++i) (of + start)[i] = value;
      else if (length == 16)
        for (int i = 0; i < 16; ++i) (of + start)[i] = value;
      else
        for (int i = 0; i < length; ++i) (of + start)[i] = value;
      start += length;
    }
    largest_scale = from_bits(amax);
    factor = unit_factor(largest_scale);
  }

  // Gives the scales of a row of `count` columns to so many rows, which lie end to end.
  void repeat(int count, int rows) {
    for (int row = 1; row < rows; ++row) memcpy(of + row * count, of, count * sizeof(float));
  }

  template <Element E>
  void load(const Task task, int64_t top, int64_t col, int count) {
    const int64_t row = top / task.group_rows, group = col / task.group_cols;
    uint32_t flags = 0;
    if (task.format.scale_bytes == 1 && task.format.layout == Layout::linear) {
      // Small groups have many scales, which are worth widening a vector at a time.
      alignas(64) float widened[kRun];
      const uint8_t* bytes = &scale_at<uint8_t>(task, scale_index(task, row, group));
      const int groups = int(ceil_div(count, task.group_cols));
      if (task.format.scale == ScaleType::e4m3) {
        const float global = *task.global_scale;
        for (int i = 0; i < groups; ++i)
          widened[i] = widen_two_level_scale(bytes[i], global, task, flags);
      } else {
        for (int i = 0; i < groups; ++i) {
          widened[i] = from_bits(widen_narrow_scale(bytes[i], ScaleType::e8m0));
          flags |= select(is_bad_scale(to_bits(widened[i])), kBadScale, 0);
        }
      }
      fill(task.group_cols, count, [&](int i) { return widened[i]; });
    } else {
      fill(task.group_cols, count,
           [&](int i) { return load_scale<E>(task, row, group + i, flags); });
    }
    task.report->flags |= flags;
  }

  template <Dtype D>
  void compute(const Task task, float largest_code, int64_t top, int64_t bottom, int64_t col,
               int count) {
    if (col % task.group_cols) return;  // This is a later run of a wide group, whose scale is set.
    uint32_t maxima[kRun], flags = 0;
    block_maxima<D>(task, top, bottom, col,
                    count < kRun ? count : greater<int64_t>(count, task.group_cols), maxima);
    const int64_t row = top / task.group_rows, group = col / task.group_cols;
    fill(task.group_cols, count, [&](int i) {
      const float scale = choose_scale(maxima[i], largest_code, task.format, flags);
      store_scale(task, row, group + i, scale);
      return scale;
    });
    task.report->flags |= flags;
  }

  template <Dtype D>
  void compute_nvfp4(const Task task, int64_t row, int64_t col, int count) {
    alignas(64) uint32_t chosen[kGroupsInRun];
    const float global = *task.global_scale;
    const int real = int(real_columns(task, col, count)), groups = ceil_div(count, kNvfp4Group);
    task.report->flags |= choose_nvfp4_scales<D>(values_at<D>(task, row, col), real, groups, global,
                                                 task.format, chosen);
    fill(kNvfp4Group, count, [&](int i) {
      return nvfp4::store_scale(task, row, col / kNvfp4Group + i, chosen[i], global);
    });
  }
};

// ---- 4-bit codes, which the loops below handle as a byte each ----

template <Element E>
uint8_t* codes_at(const Task& task, int64_t row, int64_t col) {
  return task.codes + (row * task.pitch + col) / (8 / bits_of(E));
}

void pack(const uint8_t* __restrict codes, uint8_t* __restrict bytes, int count,
          const Format format) {
  for (int i = 0; i < count / 2; ++i) {
    const uint8_t first = codes[2 * i] & 15, second = codes[2 * i + 1] & 15;
    bytes[i] = format.high_nibble_first ? first << 4 | second : second << 4 | first;
  }
}

void unpack(const uint8_t* __restrict bytes, uint8_t* __restrict codes, int count,
            const Format format) {
  for (int i = 0; i < (count + 1) / 2; ++i) {
    const uint8_t low = bytes[i] & 15, high = bytes[i] >> 4;
    codes[2 * i] = format.high_nibble_first ? high : low;
    codes[2 * i + 1] = format.high_nibble_first ? low : high;
  }
}

// ---- One run of values ----

void add_errors(Report& report, float signal, float noise, uint32_t worst, float factor) {
  const double back = 1.0 / factor;
  report.signal += signal * back * back;
  report.noise += noise * back * back;
  report.max_error = greater(report.max_error, worst);
}

// Error sums are not part of the output, so they may differ in rounding between instruction sets.
INLINE float plus_square(float sum, float x) {
#ifdef __FP_FAST_FMAF
  return __builtin_fmaf(x, x, sum);
#else
  return sum + x * x;
#endif
}

// The first loop works on floats. The second does all that can be done on narrow integers, of which
// a vector holds more. So the float types round only magnitudes in the first, and get their signs
// after.
template <Dtype D, Element E, bool kMeasure>
void encode_run(const Bits<D>* __restrict x, const Scales& scales, uint8_t* __restrict codes,
                int count, const Format format, Report& report) {
  constexpr bool kSigned = is_integer(E);
  alignas(64) uint32_t wide[kRun];
  const float factor = scales.factor;
  float signal = 0, noise = 0;
  uint32_t worst = 0;
#pragma omp simd reduction(+ : signal, noise) reduction(max : worst)
  for (int i = 0; i < count; ++i) {
    const float value = FloatType<D>::widen(kSigned ? x[i] : x[i] & FloatType<D>::kMask);
    float rounded;
    if constexpr (kSigned)
      wide[i] = CodeType<E>::encode(value / scales.of[i], format, rounded);
    else
      wide[i] = CodeType<E>::encode_magnitude(to_bits(value / scales.of[i]), rounded);
    if constexpr (kMeasure) {
      const float error = rounded * scales.of[i] - value;
      signal = plus_square(signal, value * factor);
      noise = plus_square(noise, error * factor);
      worst = greater(worst, magnitude(error));
    }
  }
  Bits<D> amax = 0;
  uint16_t underflowed = 0;
  for (int i = 0; i < count; ++i) {
    const Bits<D> size = x[i] & FloatType<D>::kMask;
    const uint8_t code = uint8_t(wide[i]);
    amax = greater(amax, size);
    underflowed += (code == 0) & (size != 0);
    if constexpr (kSigned)
      codes[i] = code ^ uint8_t(format.code_offset);
    else
      codes[i] = CodeType<E>::with_sign(code, uint8_t(x[i] >> (8 * sizeof(Bits<D>) - 8)));
  }

  if (to_bits(FloatType<D>::widen(amax)) >= kLarge)
    for (int i = 0; i < count; ++i)
      report.flags |= check_large<E>(FloatType<D>::widen(x[i]), scales.of[i], format);
  if constexpr (kMeasure) {
    add_errors(report, signal, noise, worst, factor);
    report.underflowed += underflowed;
    if (scales.may_clip) {
      uint32_t clipped = 0;
      for (int i = 0; i < count; ++i)
        clipped += is_clipped(FloatType<D>::widen(x[i]) / scales.of[i], format);
      report.clipped += clipped;
    }
  }
}

void encode(const Task& task, int64_t first, int64_t last) {
  with_types(task, [&](auto d, auto e) {
    constexpr Dtype D = d();
    constexpr Element E = e();
    const auto run = task.measure ? encode_run<D, E, true> : encode_run<D, E, false>;
    Scales scales;
    alignas(64) uint8_t unpacked[kRun];
    constexpr float kMax = CodeType<E>::kMax;
    const Format& format = task.format;
    const bool is_nvfp4 = format.scale == ScaleType::e4m3;
    const bool bounded = format.highest < kMax || format.lowest > -kMax;
    scales.may_clip = task.scale_source == ScaleSource::given || bounded || is_nvfp4 ||
                      format.scale_rounding != ScaleRounding::rceil;
    for_each_block(task, first, last, task.pitch, [&](auto top, auto bottom, auto col, int count) {
      const int real = int(real_columns(task, col, count));
      if (!task.finds_scales())
        scales.load<E>(task, top, col, real);
      else if (is_nvfp4)
        scales.compute_nvfp4<D>(task, top, col, count);
      else
        scales.compute<D>(task, kMax, top, bottom, col, count);
      // Whole rows without padding lie end to end, so several narrow ones can make one run.
      const int step = real == task.pitch ? int(lesser<int64_t>(bottom - top, kRun / real)) : 1;
      scales.repeat(real, step);
      for (int64_t row = top; task.codes && row < bottom; row += step) {
        const int rows = int(lesser<int64_t>(step, bottom - row));
        uint8_t* codes = bits_of(E) == 4 ? unpacked : codes_at<E>(task, row, col);
        run(values_at<D>(task, row, col), scales, codes, rows * real, format, *task.report);
        memset(codes + real, format.code_offset, count - real);
        if (bits_of(E) == 4) pack(unpacked, codes_at<E>(task, row, col), rows * count, format);
      }
    });
  });
}

// Calls f(values, scales, codes, count) for each run of a task whose codes and scales exist.
template <Dtype D, Element E, class F>
void for_each_encoded_run(const Task& task, int64_t first, int64_t last, F&& f) {
  Scales scales;
  alignas(64) Bits<D> discarded[kRun];
  alignas(64) uint8_t unpacked[kRun];
  for_each_block(task, first, last, task.cols, [&](auto top, auto bottom, auto col, int count) {
    scales.load<E>(task, top, col, count);
    for (int64_t row = top; row < bottom; ++row) {
      const uint8_t* codes = codes_at<E>(task, row, col);
      if (bits_of(E) == 4) unpack(codes, unpacked, count, task.format);
      f(task.values ? values_at<D>(task, row, col) : discarded, scales,
        bits_of(E) == 4 ? unpacked : codes, count);
    }
  });
}

template <Dtype D, Element E>
void decode_run(Bits<D>* __restrict y, const Scales& scales, const uint8_t* __restrict codes,
                int count, const Format format, Report& report) {
  for (int i = 0; i < count; ++i)
    y[i] = FloatType<D>::narrow(CodeType<E>::decode(codes[i], format) * scales.of[i]);
  const Bits<D> amax = largest<D>(y, count);
  report.max_value = greater(report.max_value, to_bits(FloatType<D>::widen(amax)));
  if (amax < FloatType<D>::kInf) return;
  for (int i = 0; i < count; ++i)
    if ((y[i] & FloatType<D>::kMask) >= FloatType<D>::kInf)
      report.flags |= explain_non_finite(CodeType<E>::decode(codes[i], format), scales.of[i]);
}

void decode(const Task& task, int64_t first, int64_t last) {
  with_types(task, [&](auto d, auto e) {
    constexpr Dtype D = d();
    constexpr Element E = e();
    for_each_encoded_run<D, E>(
        task, first, last, [&](auto* y, auto& scales, auto* codes, int count) {
          // Every E2M1 code is a number, so a check has only the largest value to look for.
          const float reach = CodeType<E>::kMax * scales.largest_scale;
          if (E == Element::e2m1 && !task.values && reach <= from_bits(task.report->max_value))
            return;
          decode_run<D, E>(y, scales, codes, count, task.format, *task.report);
        });
  });
}

template <Dtype D, Element E>
void compare_run(const Bits<D>* __restrict x, const Scales& scales, const uint8_t* __restrict codes,
                 int count, const Format format, const Tolerance tolerance, float stand_in,
                 Report& report) {
  alignas(64) float decoded[kRun];
  for (int i = 0; i < count; ++i) decoded[i] = CodeType<E>::decode(codes[i], format);
  const float factor = scales.factor;
  float signal = 0, noise = 0;
  uint32_t worst = 0, peak = 0, excess = 0;
#pragma omp simd reduction(+ : signal, noise, excess) reduction(max : worst, peak)
  for (int i = 0; i < count; ++i) {
    const float value = FloatType<D>::widen(x[i]), error = decoded[i] * scales.of[i] - value;
    signal += (value * factor) * (value * factor);
    noise += (error * factor) * (error * factor);
    worst = greater(worst, magnitude(error));
    peak = greater(peak, magnitude(decoded[i]));
    const float divisor = E == Element::e2m1 && scales.of[i] == 0 ? stand_in : scales.of[i];
    excess += is_excess<E>(value / divisor, decoded[i], format, tolerance);
  }
  add_errors(report, signal, noise, worst, factor);
  report.excess += excess;
  report.max_code = greater(report.max_code, peak);
  if (peak >= kInfinity) report.flags |= kBadCode;
}

void compare(const Task& task, int64_t first, int64_t last, Tolerance tolerance) {
  with_types(task, [&](auto d, auto e) {
    constexpr Dtype D = d();
    constexpr Element E = e();
    for_each_encoded_run<D, E>(task, first, last,
                               [&](auto* x, auto& scales, auto* codes, int count) {
                                 compare_run<D, E>(x, scales, codes, count, task.format, tolerance,
                                                   stand_in_for_zero_scale(task), *task.report);
                               });
  });
}

void smooth(const Task& task, int64_t first, int64_t last, float* smoothed, const float* shift,
            const float* factor, bool undo) {
  with_dtype(task.dtype, [&](auto d) {
    using W = FloatType<d()>;
    const int64_t cols = task.cols;
    for (int64_t row = first; row < last; ++row) {
      Bits<d()>* __restrict x = values_at<d()>(task, row, 0);
      float* __restrict y = smoothed + row * cols;
      if (undo) {
        for (int64_t i = 0; i < cols; ++i)
          x[i] = W::narrow(apply_smoothing(y[i], shift[i], factor[i], true));
        if (largest<d()>(x, cols) >= W::kInf) task.report->flags |= kOverflow;
      } else {
        for (int64_t i = 0; i < cols; ++i)
          y[i] = apply_smoothing(W::widen(x[i]), shift[i], factor[i], false);
      }
    }
  });
}

// ---- Error feedback ----

constexpr int kFeedbackRows = 64;  // Their targets stay in registers.

template <Element E>
void round_rows(const Feedback task, int64_t matrix, int64_t top, int rows, int64_t start,
                int width) {
  alignas(64) float errors[kFeedbackColumns][kFeedbackRows] = {};
  for (int j = width - 1; j >= 0; --j) {
    const int64_t at = column_start(task, matrix, task.cols, start + j) + top;
    const float* coefficients = coefficients_of(task, matrix, start + j) + start;
    const float* __restrict scales = scales_of(task, matrix, start + j) + top;
    alignas(64) float targets[kFeedbackRows] = {};
    memcpy(targets, task.targets + at, rows * sizeof(float));
    for (int i = j + 1; i < width; ++i)
      for (int row = 0; row < kFeedbackRows; ++row)
        targets[row] += coefficients[i] * errors[i][row];
    float* __restrict values = task.targets + at;
    float* __restrict weights = task.errors + at;
    for (int row = 0; row < rows; ++row) {
      values[row] = nearest_value<E>(targets[row], scales[row], task.format);
      errors[j][row] = weights[row] -= values[row];
    }
  }
}

void round_with_feedback(const Feedback& task, int64_t start, int64_t end, int64_t first,
                         int64_t last) {
  with_element(task.format.element, [&](auto e) {
    for (int64_t row = first, rows; row < last; row += rows) {
      const int64_t top = row % task.rows;
      rows = lesser<int64_t>(kFeedbackRows, lesser(task.rows - top, last - row));
      round_rows<e()>(task, row / task.rows, top, int(rows), start, int(end - start));
    }
  });
}

template <Element E>
void try_scale(const Search task, int64_t number) {
  const Trial trial = trial_of(task, number);
  const float* __restrict scales = task.scales + number * task.rows;
  float* __restrict sums = task.errors + number * task.rows;
  memset(sums, 0, task.rows * sizeof(float));
  for (int64_t col = 0; col < trial.cols; ++col) {
    const float* __restrict values = trial.values + col * task.rows;
    const float importance = trial.importance[col];
    for (int64_t row = 0; row < task.rows; ++row)
      sums[row] += importance * squared_error<E>(values[row], scales[row], task.format);
  }
}

void try_scales(const Search& task, int64_t first_trial, int64_t last_trial) {
  with_element(task.format.element, [&](auto e) {
    for (int64_t number = first_trial; number < last_trial; ++number) try_scale<e()>(task, number);
  });
}

// ---- Plain floats ----

template <class T>
uint64_t largest_of(const void* floats, int64_t count) {
  constexpr T kAllButSign = T(~T(0)) >> 1;
  T amax = 0;
  for (int64_t i = 0; i < count; ++i) {
    T bits;  // Copied, because a file may place a tensor at any address.
    memcpy(&bits, static_cast<const char*>(floats) + i * sizeof(T), sizeof(T));
    amax = greater<T>(amax, bits & kAllButSign);
  }
  return amax;
}

uint64_t largest_magnitude(const void* floats, int64_t count, int item_bytes) {
  if (item_bytes == 1) return largest_of<uint8_t>(floats, count);
  if (item_bytes == 2) return largest_of<uint16_t>(floats, count);
  if (item_bytes == 4) return largest_of<uint32_t>(floats, count);
  return largest_of<uint64_t>(floats, count);
}

template <Dtype D, Dtype kActual>
void compare_floats_as(const Bits<D>* expected, const Bits<kActual>* actual, int64_t count,
                       Report& report) {
  double signal = 0, noise = 0;
  uint32_t worst = 0;
#pragma omp simd reduction(+ : signal, noise) reduction(max : worst)
  for (int64_t i = 0; i < count; ++i) {
    const float value = FloatType<D>::widen(expected[i]);
    const float error = FloatType<kActual>::widen(actual[i]) - value;
    signal += double(value) * value;
    noise += double(error) * error;
    worst = greater(worst, magnitude(error));
  }
  report.signal += signal;
  report.noise += noise;
  report.max_error = greater(report.max_error, worst);
  if (worst >= kInfinity) report.flags |= kNonFinite;
}

void compare_floats(const void* expected, Dtype expected_dtype, const void* actual,
                    Dtype actual_dtype, int64_t count, Report& report) {
  with_dtype(expected_dtype, [&](auto d) {
    constexpr Dtype D = d();
    with_dtype(actual_dtype, [&](auto a) {
      compare_floats_as<D, a()>(static_cast<const Bits<D>*>(expected),
                                static_cast<const Bits<a()>*>(actual), count, report);
    });
  });
}

void cast_floats(void* to, Dtype to_dtype, const void* from, Dtype from_dtype, int64_t count) {
  with_dtype(to_dtype, [&](auto t) {
    constexpr Dtype kTo = t();
    with_dtype(from_dtype, [&](auto f) {
      Bits<kTo>* __restrict out = static_cast<Bits<kTo>*>(to);
      const Bits<f()>* in = static_cast<const Bits<f()>*>(from);
      for (int64_t i = 0, end = count; i < end; ++i) {
        const uint32_t bits = to_bits(FloatType<f()>::widen(in[i]));
        const bool is_nan = (bits & kMagnitude) > kInfinity;
        const Bits<kTo> rounded = FloatType<kTo>::narrow(from_bits(bits));
        out[i] = Bits<kTo>(select(is_nan, FloatType<kTo>::kMask, rounded));
      }
    });
  });
}

// ---- Transposition ----

void transpose(const void* from, void* to, int64_t rows, int64_t cols, int64_t pitch, Dtype dtype) {
  with_dtype(dtype, [&](auto d) {
    using T = Bits<d()>;
    constexpr int N = 64 / sizeof(T);  // Whole cache lines, in and out.
    const T* in = static_cast<const T*>(from);
    T* out = static_cast<T*>(to);
    for (int64_t left = 0; left < cols; left += N)
      for (int64_t top = 0; top < rows; top += N) {
        if (top + N <= rows && left + N <= cols) {
          transpose_tile<T, N>(in + top * pitch + left, pitch, out + left * rows + top, rows);
          continue;
        }
        for (int64_t col = left; col < lesser(cols, left + N); ++col)
          for (int64_t row = top; row < lesser(rows, top + N); ++row)
            out[col * rows + row] = in[row * pitch + col];
      }
  });
}

}  // namespace

const CpuKernels KERNELS = {
    find_amax,     encode,       decode,  compare,     smooth,    round_with_feedback,
    try_scales,    add_low_rank, rescale, cast_floats, transpose, largest_magnitude,
    compare_floats};

}  // namespace fp8conv
