// Rounding with error feedback. Rows do not depend on each other, so each has a thread.
#include "../feedback.h"
#include "launch.cuh"

namespace fp8conv::cuda {
namespace {

// Few, so that the rows of one matrix spread over all of a GPU.
constexpr int kRows = 32;

// What a thread needs for one column. It is asked for a column ahead, to hide the wait for memory.
struct Column {
  float target, weight, scale;
  float coefficients[kFeedbackColumns / kRows];  // This thread's share of them.

  DEVICE Column(const Feedback& task, int64_t row, int start, int width, int j) {
    const int64_t matrix = blockIdx.y, at = column_start(task, matrix, task.cols, start + j) + row;
    target = task.targets[at];
    weight = task.errors[at];
    scale = scales_of(task, matrix, start + j)[row];
    const float* all = coefficients_of(task, matrix, start + j) + start;
#pragma unroll
    for (int i = 0; i < kFeedbackColumns / kRows; ++i)
      coefficients[i] = all[min(i * kRows + int(threadIdx.x), width - 1)];
  }
};

template <Element E>
__global__ void __launch_bounds__(kRows)
    feedback_kernel(const Feedback task, const int start, const int width) {
  __shared__ float errors[kFeedbackColumns][kRows];
  __shared__ float coefficients[kFeedbackColumns];
  const int64_t own_row = int64_t(blockIdx.x) * kRows + threadIdx.x;
  const int64_t row = min(own_row, task.rows - 1);  // Spare threads help to load the coefficients.
  Column next(task, row, start, width, width - 1);
  for (int j = width - 1; j >= 0; --j) {
    Column column = next;
    if (j > 0) next = Column(task, row, start, width, j - 1);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kFeedbackColumns / kRows; ++i)
      coefficients[i * kRows + threadIdx.x] = column.coefficients[i];
    __syncthreads();
#pragma unroll 8
    for (int i = j + 1; i < width; ++i) column.target += coefficients[i] * errors[i][threadIdx.x];
    const float value = nearest_value<E>(column.target, column.scale, task.format);
    const float error = errors[j][threadIdx.x] = column.weight - value;
    const int64_t at = column_start(task, blockIdx.y, task.cols, start + j) + row;
    if (own_row == row) task.targets[at] = value, task.errors[at] = error;
  }
}

constexpr int kSearchThreads = 128;

template <Element E>
__global__ void __launch_bounds__(kSearchThreads)
    search_kernel(const Search task, const int64_t count) {
  const int64_t at = int64_t(blockIdx.x) * kSearchThreads + threadIdx.x;
  if (at >= count) return;
  const Trial trial = trial_of(task, at / task.rows);
  const float* values = trial.values + at % task.rows;
  const float scale = task.scales[at];
  float sum = 0;
#pragma unroll 8
  for (int64_t col = 0; col < trial.cols; ++col)
    sum += trial.importance[col] * squared_error<E>(values[col * task.rows], scale, task.format);
  task.errors[at] = sum;
}

}  // namespace

void try_scales(const Search& task, cudaStream_t stream) {
  const int64_t count = task.count * task.groups * task.candidates * task.rows;
  const unsigned blocks = unsigned(ceil_div(count, kSearchThreads));
  with_element(task.format.element, [&](auto e) {
    search_kernel<e()><<<blocks, kSearchThreads, 0, stream>>>(task, count);
  });
}

void round_with_feedback(const Feedback& task, int64_t start, int64_t end, cudaStream_t stream) {
  const dim3 blocks(unsigned(ceil_div(task.rows, kRows)), unsigned(task.count));
  with_element(task.format.element, [&](auto e) {
    feedback_kernel<e()><<<blocks, kRows, 0, stream>>>(task, int(start), int(end - start));
  });
}

}  // namespace fp8conv::cuda
