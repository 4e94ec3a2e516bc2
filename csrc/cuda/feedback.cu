// Rounding with error feedback. Rows do not depend on each other, so each has a thread.
#include "../feedback.h"
#include "launch.cuh"

namespace fp8conv::cuda {
namespace {

// Few, so that the rows of one matrix spread over all of a GPU.
constexpr int kRows = 32;

template <Element E>
__global__ void __launch_bounds__(kRows)
    feedback_kernel(const Feedback task, const int start, const int width) {
  __shared__ float errors[kFeedbackColumns][kRows];
  __shared__ float coefficients[kFeedbackColumns];
  const int64_t matrix = blockIdx.y, own_row = int64_t(blockIdx.x) * kRows + threadIdx.x;
  const int64_t row = min(own_row, task.rows - 1);  // Spare threads help to load the coefficients.
  for (int j = width - 1; j >= 0; --j) {
    const int64_t at = column_start(task, matrix, task.cols, start + j) + row;
    const float* given = coefficients_of(task, matrix, start + j) + start;
    const float scale = scales_of(task, matrix, start + j)[row], weight = task.errors[at];
    float target = task.targets[at];
    __syncthreads();
    for (int i = j + 1 + threadIdx.x; i < width; i += kRows) coefficients[i] = given[i];
    __syncthreads();
#pragma unroll 8
    for (int i = j + 1; i < width; ++i) target += coefficients[i] * errors[i][threadIdx.x];
    const float value = nearest_value<E>(target, scale, task.format);
    errors[j][threadIdx.x] = weight - value;
    if (own_row == row) task.targets[at] = value, task.errors[at] = weight - value;
  }
}

}  // namespace

void round_with_feedback(const Feedback& task, int64_t start, int64_t end, cudaStream_t stream) {
  const dim3 blocks(unsigned(ceil_div(task.rows, kRows)), unsigned(task.count));
  with_element(task.format.element, [&](auto e) {
    feedback_kernel<e()><<<blocks, kRows, 0, stream>>>(task, int(start), int(end - start));
  });
}

}  // namespace fp8conv::cuda
