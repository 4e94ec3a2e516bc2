// The CPU kernels that merge an adapter. kernels.cpp includes this once for each instruction set.
#pragma once

#include <stdlib.h>

#include <new>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../low_rank.h"

namespace fp8conv {
namespace {

// A tile's products stay in vector registers: 24 of AVX-512's 32, and 12 of AVX2's 16.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 2;
#else
constexpr int kLanes = 4, kTileVectors = 2;
#endif
constexpr int kTileRows = 6, kTileCols = kTileVectors * kLanes;
constexpr int kStripRows = 8 * kTileRows;  // Each panel of `right` serves so many rows in turn.
constexpr int kPanelsInRun = 512 / kTileCols;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

INLINE Vector multiply_add(float factor, Vector x, Vector sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(_mm512_set1_ps(factor), x, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(_mm256_set1_ps(factor), x, sum);
#else
  for (int lane = 0; lane < kLanes; ++lane) sum[lane] = fmaf(factor, x[lane], sum[lane]);
  return sum;
#endif
}

// Copies kTileCols columns of `right` so that they lie together. Those beyond its edge are zeros.
INLINE void pack_panel(const LowRank& task, int64_t col, Vector* panel) {
  const int64_t count = lesser<int64_t>(kTileCols, task.cols - col);
  if (count < kTileCols) memset(panel, 0, task.rank * kTileCols * sizeof(float));
  for (int64_t k = 0; k < task.rank; ++k, panel += kTileVectors) {
    const float* from = task.right + k * task.cols + col;
    if (count == kTileCols)  // A constant size is copied without a call.
      memcpy(panel, from, kTileCols * sizeof(float));
    else
      memcpy(panel, from, count * sizeof(float));
  }
}

// Rows beyond the edge repeat the last one.
INLINE void multiply_tile(const LowRank& task, int64_t top, const Vector* panel, Vector* products,
                          int pitch) {
  const float* left[kTileRows];
  UNROLL for (int i = 0; i < kTileRows; ++i) {
    left[i] = task.left + lesser(top + i, task.rows - 1) * task.rank;
  }
  Vector sums[kTileRows][kTileVectors] = {};
  for (int64_t k = 0; k < task.rank; ++k, panel += kTileVectors) {
    UNROLL for (int i = 0; i < kTileRows; ++i) {
      UNROLL for (int j = 0; j < kTileVectors; ++j) {
        sums[i][j] = multiply_add(left[i][k], panel[j], sums[i][j]);
      }
    }
  }
  UNROLL for (int i = 0; i < kTileRows; ++i) {
    UNROLL for (int j = 0; j < kTileVectors; ++j) products[i * pitch + j] = sums[i][j];
  }
}

template <Dtype D, bool kRoundsUpdate>
INLINE uint32_t store_sums(const LowRank& task, int64_t at, const float* products, int count) {
  using Bits = typename FloatType<D>::Bits;
  const Bits* base = static_cast<const Bits*>(task.base) + at;
  const float scale = task.scale;
  uint32_t flags = 0;
  if (task.wide_sums) {
    float* sums = task.wide_sums + at;
#pragma omp simd
    for (int i = 0; i < count; ++i)
      sums[i] = sum_with_update<D>(base[i], products[i], scale, kRoundsUpdate);
  } else {
    Bits* sums = static_cast<Bits*>(task.sums) + at;
#pragma GCC ivdep
    for (int i = 0; i < count; ++i) {
      const float sum = sum_with_update<D>(base[i], products[i], scale, kRoundsUpdate);
      sums[i] = narrow_checked<D>(sum, flags);
    }
  }
  return flags;
}

// It works on runs of 512 columns, as the processor fetches ahead only along rows of such a length.
template <Dtype D, bool kRoundsUpdate>
void add_low_rank_as(const LowRank task, Vector* panels, Vector* products) {
  constexpr int kPitch = kPanelsInRun * kTileVectors;
  const int64_t panel_size = task.rank * kTileVectors;
  uint32_t flags = 0;
  for (int64_t col = 0; col < task.cols; col += kPanelsInRun * kTileCols) {
    const int count = int(lesser<int64_t>(kPanelsInRun * kTileCols, task.cols - col));
    const int panel_count = int(ceil_div(count, kTileCols));
    for (int i = 0; i < panel_count; ++i)
      pack_panel(task, col + i * kTileCols, panels + i * panel_size);
    for (int64_t top = 0; top < task.rows; top += kStripRows) {
      const int rows = int(lesser<int64_t>(kStripRows, task.rows - top));
      for (int i = 0; i < panel_count; ++i)
        for (int row = 0; row < rows; row += kTileRows)
          multiply_tile(task, top + row, panels + i * panel_size,
                        products + row * kPitch + i * kTileVectors, kPitch);
      for (int row = 0; row < rows; ++row) {
        const float* of_row = reinterpret_cast<const float*>(products + row * kPitch);
        flags |= store_sums<D, kRoundsUpdate>(task, (top + row) * task.cols + col, of_row, count);
      }
    }
  }
  task.report->flags |= flags;
}

void add_low_rank(const LowRank& task) {
  const int64_t panel_vectors = kPanelsInRun * task.rank * kTileVectors;
  const int64_t vectors = panel_vectors + kStripRows * kPanelsInRun * kTileVectors;
  Vector* memory = static_cast<Vector*>(aligned_alloc(sizeof(Vector), vectors * sizeof(Vector)));
  if (!memory) throw std::bad_alloc();
  with_dtype(task.dtype, [&](auto d) {
    constexpr Dtype D = d();
    with_bool(task.rounds_update, [&](auto rounds) {
      add_low_rank_as<D, rounds()>(task, memory, memory + panel_vectors);
    });
  });
  free(memory);
}

INLINE float row_factor(const float* sums, int64_t cols, float length) {
  double partial_sums[kNormLanes] = {};
  for (int64_t col = 0; col < cols; col += kNormLanes) {
    const int count = int(lesser<int64_t>(kNormLanes, cols - col));
    for (int lane = 0; lane < count; ++lane)
      partial_sums[lane] += double(sums[col + lane]) * sums[col + lane];
  }
  return length_factor(length, partial_sums);
}

template <Dtype D>
void rescale_as(const Rescale task) {
  uint32_t flags = 0;
  for (int64_t row = 0; row < task.rows; ++row) {
    const float* sums = task.sums + row * task.cols;
    auto* __restrict values =
        static_cast<typename FloatType<D>::Bits*>(task.values) + row * task.cols;
    if (task.by_columns) {
      for (int64_t col = 0; col < task.cols; ++col)
        values[col] = narrow_checked<D>(task.vector[col] * sums[col], flags);
    } else {
      const float factor = row_factor(sums, task.cols, task.vector[row]);
      for (int64_t col = 0; col < task.cols; ++col)
        values[col] = narrow_checked<D>(factor * sums[col], flags);
    }
  }
  task.report->flags |= flags;
}

void rescale(const Rescale& task) {
  with_dtype(task.dtype, [&](auto d) { rescale_as<d()>(task); });
}

}  // namespace
}  // namespace fp8conv
