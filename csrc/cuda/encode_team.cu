// Quantizes where a team of warps holds a whole group in registers: rows, 128x128 and the like.
#include "launch.cuh"

namespace fp8conv::cuda {
namespace {

constexpr int kChunks = 2, kMostThreads = 1024;  // Chunks of 16 columns per thread.

// Rows of odd length start anywhere. A team then shifts its chunks to the aligned addresses.
uint32_t shift_per_row(const Task& task) {
  return task.grid_cols == 1 && task.cols == task.pitch ? task.cols % 16 : 0;
}

int64_t chunks_per_row(const Task& task) {
  return ceil_div(task.group_cols, 16) + (shift_per_row(task) > 0);
}

template <Dtype D, Element E, bool kMeasure>
__global__ void __launch_bounds__(kMostThreads)
    team_kernel(const Task task, const Divider grid_cols, const Divider per_row,
                const uint32_t groups, const uint32_t shift) {
  __shared__ uint32_t maxima[2][32];  // Alternating, so that one barrier a group is enough.
  Tally tally;
  int turn = 0;
  for (uint32_t group = blockIdx.x * blockDim.y + threadIdx.y; group < groups;
       group += gridDim.x * blockDim.y) {
    const int grid_row = grid_cols.quotient(group), grid_col = group - grid_row * grid_cols.divisor;
    const int top = grid_row * int(task.group_rows), left = grid_col * int(task.group_cols);
    const int bottom = min(top + int(task.group_rows), int(task.rows)),
              right = left + int(task.group_cols);

    Values<D, 16> values[kChunks];
    int row[kChunks], col[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int chunk = i * blockDim.x + threadIdx.x, down = per_row.quotient(chunk);
      row[i] = top + down;
      col[i] = left + (chunk - down * per_row.divisor) * 16 - (unsigned(row[i]) * shift) % 16;
      values[i].load(Values<D, 16>::address(task, row[i], col[i]), -col[i],
                     row[i] < bottom ? min(right, int(task.cols)) - col[i] : 0);
    }

    uint32_t own[kChunks], amax = 0;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) amax = max(amax, own[i] = values[i].amax());
    amax = __reduce_max_sync(kWarp, amax);
    if (blockDim.x > 32) {
      const int lane = threadIdx.x % 32;
      if (lane == 0) maxima[turn][threadIdx.x / 32] = amax;
      __syncthreads();
      amax = __reduce_max_sync(kWarp, lane < blockDim.x / 32 ? maxima[turn][lane] : 0);
      turn ^= 1;
    }

    const float scale = choose_scale(amax, largest_code(E), task.format, tally.flags);
    if (threadIdx.x == 0) store_scale(task, grid_row, grid_col, scale);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int end = min(right, int(task.pitch)) - col[i];
      if (task.codes && row[i] < bottom && end > 0)
        encode_chunk<E, kMeasure>(values[i], own[i], scale, task.format, tally)
            .store(offset(task.codes, row[i], task.pitch, col[i]), -col[i], end);
    }
  }
  tally.publish(task.report, kMeasure);
}

}  // namespace

bool fits_team(const Task& task) {
  return task.group_rows * chunks_per_row(task) <= kChunks * kMostThreads;
}

void encode_team(const Task& task, cudaStream_t stream) {
  const Divider per_row(chunks_per_row(task)), grid_cols(task.grid_cols);
  const unsigned team = unsigned(ceil_div(task.group_rows * per_row.divisor, kChunks * 32)) * 32;
  const dim3 threads(team, team == 32 ? kThreads / 32 : 1);
  const uint32_t groups = countable(task.grid_rows * task.grid_cols);
  const unsigned blocks = blocks_for(ceil_div(groups, threads.y), task.measure);
  with_types_and_measure(task, [&](auto d, auto e, auto measure) {
    team_kernel<d(), e(), measure()>
        <<<blocks, threads, 0, stream>>>(task, grid_cols, per_row, groups, shift_per_row(task));
  });
}

}  // namespace fp8conv::cuda
