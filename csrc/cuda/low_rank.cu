// Merges an adapter. Tensor cores choose their own order of summation, so they are not used.
#include "../low_rank.h"
#include "launch.cuh"

namespace fp8conv::cuda {
namespace {

// A block makes a square tile of sums, and each of its threads a smaller square.
constexpr int kTile = 64, kOwn = 4, kAcross = kTile / kOwn;
constexpr int kRankAtOnce = 32;
static_assert(kAcross * kAcross == kThreads);

template <Dtype D>
__global__ void __launch_bounds__(kThreads)
    low_rank_kernel(const LowRank task, const uint32_t tiles_across) {
  using Bits = typename FloatType<D>::Bits;
  __shared__ float left[kTile][kRankAtOnce + 1];  // The padding spreads its rows over the banks.
  __shared__ float right[kRankAtOnce][kTile];
  const int64_t top = int64_t(blockIdx.x / tiles_across) * kTile;
  const int64_t first_col = int64_t(blockIdx.x % tiles_across) * kTile;
  const int down = threadIdx.x / kAcross, across = threadIdx.x % kAcross;

  float products[kOwn][kOwn] = {};
  for (int64_t start = 0; start < task.rank; start += kRankAtOnce) {
    const int count = int(lesser<int64_t>(kRankAtOnce, task.rank - start));
    __syncthreads();
    // Places beyond the edge repeat the last value. Their sums are never stored.
    for (int at = threadIdx.x; at < kTile * kRankAtOnce; at += kThreads) {
      const int64_t row = lesser(top + at / kRankAtOnce, task.rows - 1);
      const int64_t col = lesser(first_col + at % kTile, task.cols - 1);
      left[at / kRankAtOnce][at % kRankAtOnce] =
          task.left[row * task.rank + start + min(at % kRankAtOnce, count - 1)];
      right[at / kTile][at % kTile] =
          task.right[(start + min(at / kTile, count - 1)) * task.cols + col];
    }
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < count; ++k) {
      UNROLL for (int i = 0; i < kOwn; ++i) {
        UNROLL for (int j = 0; j < kOwn; ++j) {
          products[i][j] =
              fmaf(left[down * kOwn + i][k], right[k][across + j * kAcross], products[i][j]);
        }
      }
    }
  }

  uint32_t flags = 0;
  UNROLL for (int i = 0; i < kOwn; ++i) {
    UNROLL for (int j = 0; j < kOwn; ++j) {
      const int64_t row = top + down * kOwn + i, col = first_col + across + j * kAcross;
      if (row >= task.rows || col >= task.cols) continue;
      const int64_t at = row * task.cols + col;
      const float sum = sum_with_update<D>(static_cast<const Bits*>(task.base)[at], products[i][j],
                                           task.scale, task.rounds_update);
      if (task.wide_sums)
        task.wide_sums[at] = sum;
      else
        static_cast<Bits*>(task.sums)[at] = narrow_checked<D>(sum, flags);
    }
  }
  if (flags) atomicOr(&task.report->flags, flags);
}

// Each block takes one row.
template <Dtype D>
__global__ void __launch_bounds__(kThreads) rescale_kernel(const Rescale task) {
  __shared__ double partial_sums[kNormLanes];
  const int64_t row = blockIdx.x;
  const float* sums = task.sums + row * task.cols;
  float row_factor = 0;
  if (!task.by_columns) {
    if (threadIdx.x < kNormLanes) {
      double squares = 0;
#pragma unroll 8
      for (int64_t col = threadIdx.x; col < task.cols; col += kNormLanes)
        squares += double(sums[col]) * sums[col];
      partial_sums[threadIdx.x] = squares;
    }
    __syncthreads();
    row_factor = length_factor(task.vector[row], partial_sums);
  }
  auto* values = static_cast<typename FloatType<D>::Bits*>(task.values) + row * task.cols;
  uint32_t flags = 0;
  for (int64_t col = threadIdx.x; col < task.cols; col += kThreads) {
    const float factor = task.by_columns ? task.vector[col] : row_factor;
    values[col] = narrow_checked<D>(factor * sums[col], flags);
  }
  if (flags) atomicOr(&task.report->flags, flags);
}

}  // namespace

void add_low_rank(const LowRank& task, cudaStream_t stream) {
  const uint32_t tiles_across = checked_count(ceil_div(task.cols, kTile));
  const uint32_t tiles = checked_count(tiles_across * ceil_div(task.rows, kTile));
  with_dtype(task.dtype, [&](auto d) {
    low_rank_kernel<d()><<<tiles, kThreads, 0, stream>>>(task, tiles_across);
  });
}

void rescale(const Rescale& task, cudaStream_t stream) {
  with_dtype(task.dtype, [&](auto d) {
    rescale_kernel<d()><<<checked_count(task.rows), kThreads, 0, stream>>>(task);
  });
}

}  // namespace fp8conv::cuda
