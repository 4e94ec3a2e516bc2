// Groups that no block can hold, such as a tensor or a column, take two passes: the maxima, then
// the codes. The kernel for codes here takes neighbouring values that have different scales.
#include "launch.cuh"

namespace fp8conv::cuda {
namespace {

constexpr int kLoads = 4;  // In flight per thread.

// Both maximum kernels start at the end of the matrix. The second pass then begins with what is
// still in the L2 cache.
template <Dtype D>
__global__ void __launch_bounds__(kThreads, 5)
    run_amax_kernel(const Task task, const Chunks<8> chunks, const int spans, uint32_t* grid) {
  __shared__ uint32_t maxima[kThreads / 32];
  uint32_t largest = 0;
  for (int span = spans - 1 - blockIdx.x; span >= 0; span -= gridDim.x) {
    Values<D, 8> values[kLoads];
    int row[kLoads], col[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      chunks.locate((span * kLoads + i) * kThreads + threadIdx.x, row[i], col[i]);
      values[i].read(task, row[i], col[i]);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      uint32_t amax = values[i].amax();
      largest = max(largest, amax);
      if (task.grid_rows * task.grid_cols == 1) continue;
      const int64_t group =
          chunks.group_rows.quotient(row[i]) * task.grid_cols + chunks.group_cols.quotient(col[i]);
      const bool shared = __all_sync(kWarp, group == __shfl_sync(kWarp, group, 0));
      if (shared) amax = __reduce_max_sync(kWarp, amax);
      if (amax && (!shared || threadIdx.x % 32 == 0)) atomicMax(grid + group, amax);
    }
  }
  if (task.grid_rows * task.grid_cols > 1) return;
  largest = __reduce_max_sync(kWarp, largest);
  if (threadIdx.x % 32 == 0) maxima[threadIdx.x / 32] = largest;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  largest = __reduce_max_sync(kWarp, maxima[threadIdx.x % (kThreads / 32)]);
  if (threadIdx.x == 0) atomicMax(grid, largest);
}

// Tiles of 256 columns by at most `height` rows, none of which spans two rows of groups. A thread
// keeps to the same eight columns.
struct Tiles {
  static constexpr int kCols = 256, kWarps = kThreads / 32;
  IndexDivider across, per_group, group_cols;
  int height, count;

  Tiles(const Task& task, int rows)
      : across(ceil_div(task.pitch, kCols)),
        per_group(ceil_div(task.group_rows, rows)),
        group_cols(task.group_cols),
        height(rows),
        count(checked_count(task.grid_rows * across.divisor * per_group.divisor)) {}

  struct Tile {
    int grid_row, top, bottom, left;
  };

  DEVICE Tile locate(const Task& task, int index) const {
    const int down = across.quotient(index), grid_row = per_group.quotient(down);
    const int start = grid_row * int(task.group_rows);
    const int top = start + (down - grid_row * per_group.divisor) * height;
    const int bottom = min(top + height, start + min(int(task.group_rows), int(task.rows) - start));
    return {grid_row, top, bottom, int(index - down * across.divisor) * kCols};
  }

  // Calls f(values, row) for this thread's rows of the tile.
  template <Dtype D, class F>
  static DEVICE void walk(const Task& task, const Tile& tile, int col, F&& f) {
    for (int row = tile.top + threadIdx.x / 32; row < tile.bottom; row += kWarps * kLoads) {
      Values<D, 8> values[kLoads];
      if (values->has_unaligned_rows(task)) {
#pragma unroll
        for (int i = 1; i < kLoads; ++i) values->ask_for(task, row + i * kWarps, col);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        values[i].read(task, min(row + i * kWarps, tile.bottom - 1), col);
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        if (row + i * kWarps < tile.bottom) f(values[i], row + i * kWarps);
    }
  }
};

template <Dtype D>
__global__ void __launch_bounds__(kThreads, 4)
    column_amax_kernel(const Task task, const Tiles tiles, uint32_t* grid) {
  __shared__ uint32_t maxima[Tiles::kWarps][Tiles::kCols];
  for (int index = tiles.count - 1 - blockIdx.x; index >= 0; index -= gridDim.x) {
    const Tiles::Tile tile = tiles.locate(task, index);
    const int first = threadIdx.x % 32 * 8;
    Values<D, 8> largest{};
    Tiles::walk<D>(task, tile, tile.left + first,
                   [&](const Values<D, 8>& values, int) { largest.raise(values); });
#pragma unroll
    for (int i = 0; i < 8; ++i) maxima[threadIdx.x / 32][first + i] = magnitude(largest[i]);
    __syncthreads();
    uint32_t amax = 0;
#pragma unroll
    for (int warp = 0; warp < Tiles::kWarps; ++warp) amax = max(amax, maxima[warp][threadIdx.x]);
    if (amax)
      atomicMax(grid + tile.grid_row * task.grid_cols +
                    tiles.group_cols.quotient(tile.left + threadIdx.x),
                amax);
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kThreads)
    scales_kernel(const Task task, const IndexDivider grid_cols, const uint32_t groups,
                  const uint32_t* grid, const float largest_code) {
  Tally tally;
  const uint32_t i = blockIdx.x * kThreads + threadIdx.x, row = grid_cols.quotient(i);
  if (i < groups)
    store_scale(task, row, i - row * grid_cols.divisor,
                choose_scale(grid[i], largest_code, task.format, tally.flags));
  tally.publish(task.report, false);
}

__global__ void global_scale_kernel(const Task task, const uint32_t* amax,
                                    const float largest_value, float* reciprocal) {
  Tally tally;
  store_global_scale(task, *amax, largest_value, reciprocal, tally.flags);
  tally.publish(task.report, false);
}

template <Dtype D, Element E, bool kMeasure>
__global__ void __launch_bounds__(kThreads, 3) columns_kernel(const Task task, const Tiles tiles) {
  __shared__ float scales[8][32];  // Of item i of lane l, at [i][l].
  const int lane = threadIdx.x % 32;
  Tally tally;
  for (int index = blockIdx.x; index < tiles.count; index += gridDim.x) {
    const Tiles::Tile tile = tiles.locate(task, index);
    const int col = tile.left + lane * 8, own = col + threadIdx.x / 32;
    scales[threadIdx.x / 32][lane] =
        own < int(task.cols)
            ? load_scale<E>(task, tile.grid_row, tiles.group_cols.quotient(own), tally.flags)
            : 1;
    __syncthreads();
    Divisor divisors[8];
    bool ordinary = true;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      divisors[i] = Divisor::of(scales[i][lane]);
      ordinary &= Divisor::is_ordinary_scale(divisors[i].scale);
    }
    Tiles::walk<D>(task, tile, col, [&](const Values<D, 8>& x, int row) {
      const Codes<E, 8> codes =
          ordinary && Divisor::is_ordinary_amax(x.amax())
              ? encode_ordinary<E, kMeasure>(
                    x, [&](int i) { return divisors[i]; }, true, task.format, tally)
              : encode_extreme<E, kMeasure>(
                    x, [&](int i) { return scales[i][lane]; }, task.format, tally);
      codes.write(task, row, col, int(task.pitch) - col);
    });
    __syncthreads();
  }
  tally.publish(task.report, kMeasure);
}

}  // namespace

void find_amax(const Task& task, uint32_t* grid, cudaStream_t stream) {
  with_dtype(task.dtype, [&](auto d) {
    if (has_uniform_runs(task, 8)) {
      const Chunks<8> chunks(task, ceil_div(task.cols, 8));
      const int spans = int(ceil_div(chunks.count, kThreads * kLoads));
      run_amax_kernel<d()>
          <<<blocks_for(spans, true), kThreads, 0, stream>>>(task, chunks, spans, grid);
    } else {
      const Tiles tiles(task, 128);
      column_amax_kernel<d()><<<blocks_for(tiles.count), kThreads, 0, stream>>>(task, tiles, grid);
    }
  });
}

void make_scales(const Task& task, const uint32_t* grid, float largest_code, cudaStream_t stream) {
  const uint32_t groups = checked_count(task.grid_rows * task.grid_cols);
  scales_kernel<<<blocks_for(ceil_div(groups, kThreads)), kThreads, 0, stream>>>(
      task, IndexDivider(task.grid_cols), groups, grid, largest_code);
}

void make_global_scale(const Task& task, const uint32_t* amax, float largest_value,
                       float* reciprocal, cudaStream_t stream) {
  global_scale_kernel<<<1, 1, 0, stream>>>(task, amax, largest_value, reciprocal);
}

void encode_columns(const Task& task, cudaStream_t stream) {
  const Tiles tiles(task, 64);
  with_8_bit_types_and_measure(task, [&](auto d, auto e, auto measure) {
    columns_kernel<d(), e(), measure()>
        <<<blocks_for(tiles.count, task.measure), kThreads, 0, stream>>>(task, tiles);
  });
}

}  // namespace fp8conv::cuda
