// Kernels that read codes back, and the smoothing around them.
#include "launch.cuh"

namespace fp8conv::cuda {
namespace {

constexpr int kChunks = 4;  // Of 8 codes, per thread: each becomes one 16-byte store.

// Where scales differ within a chunk, a thread's chunks lie one under another and share them.
template <Dtype D, Element E, bool kUniform>
__global__ void __launch_bounds__(kThreads, 4)
    decode_kernel(const Task task, const Chunks<8> chunks) {
  Tally tally;
  Codes<E, 8> codes[kChunks];
  int row[kChunks], col[kChunks], count[kChunks];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    if constexpr (kUniform) {
      chunks.locate((blockIdx.x * kChunks + c) * kThreads + threadIdx.x, row[c], col[c]);
    } else {
      chunks.locate(blockIdx.x * kThreads + threadIdx.x, row[c], col[c]);
      row[c] = row[c] * kChunks + c;
    }
    count[c] = row[c] < int(task.rows) ? min(8, int(task.cols) - col[c]) : 0;
  }
  constexpr int kCodesInByte = 8 / bits_of(E);
  if (unsigned(task.pitch) % 8) {
#pragma unroll
    for (int c = 1; c < kChunks; ++c)
      if (count[c])
        prefetch(offset(task.codes, row[c], task.pitch / kCodesInByte, col[c] / kCodesInByte));
  }
#pragma unroll
  for (int c = 0; c < kChunks; ++c) codes[c].read(task, row[c], col[c], count[c]);
  uint32_t stored[kChunks];  // All are asked for before any is used, so that the waits overlap.
#pragma unroll
  for (int c = 0; kUniform && c < kChunks; ++c)
    if (count[c])
      stored[c] =
          fetch_scale(task, chunks.group_rows.quotient(row[c]), chunks.group_cols.quotient(col[c]));
  float scale[8];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    if (!count[c]) break;
    if (!kUniform &&
        (c == 0 || chunks.group_rows.quotient(row[c]) * chunks.group_rows.divisor == row[c])) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        scale[i] = chunks.scale<E>(task, row[c], col[c] + min(i, count[c] - 1), tally.flags);
    }
    if (kUniform) scale[0] = widen_scale<E>(stored[c], task, tally.flags);
    Values<D, 8> values;
    values.assign_products(codes[c], task.format, [&](int i) { return scale[kUniform ? 0 : i]; });
    if (task.values) values.store(values.address(task, row[c], col[c]), count[c]);
    if (values.amax() < kInfinity) continue;
#pragma unroll 1
    for (int i = 0; i < count[c]; ++i, values.shift_in(0), codes[c].shift_in(0))
      if (magnitude(values[0]) >= kInfinity)
        tally.flags |= explain_non_finite(CodeType<E>::decode(codes[c].get(0), task.format),
                                          chunks.scale<E>(task, row[c], col[c] + i, tally.flags));
  }
  tally.publish(task.report, false);
}

// Calls f(row, col) for this thread's elements. For kernels that the PCIe bus feeds.
template <class F>
DEVICE void for_each_element(const Task& task, F&& f) {
  for (int64_t row = blockIdx.y; row < task.rows; row += gridDim.y)
    for (int64_t col = blockIdx.x * kThreads + threadIdx.x; col < task.cols;
         col += gridDim.x * kThreads)
      f(int(row), int(col));
}

dim3 blocks_for_elements(const Task& task) {
  return {unsigned(std::min<int64_t>(ceil_div(task.cols, kThreads), 16)),
          unsigned(std::min<int64_t>(task.rows, 256))};
}

template <Dtype D, Element E>
__global__ void __launch_bounds__(kThreads)
    compare_kernel(const Task task, const Chunks<1> groups, const Tolerance tolerance) {
  Tally tally;
  for_each_element(task, [&](int row, int col) {
    const float value = FloatType<D>::widen(*Values<D, 8>::address(task, row, col));
    const float code = CodeType<E>::decode(code_at<E>(task, row, col), task.format);
    const float scale = groups.scale<E>(task, row, col, tally.flags);
    tally.add(value, code * scale);
    const float divisor = scale == 0 ? stand_in_for_zero_scale(task) : scale;
    tally.excess += is_excess<E>(value / divisor, code, task.format, tolerance);
    tally.max_code = max(tally.max_code, magnitude(code));
  });
  if (tally.max_code >= kInfinity) tally.flags |= kBadCode;
  tally.publish(task.report, true);
}

template <Dtype D>
__global__ void __launch_bounds__(kThreads)
    smooth_kernel(const Task task, float* smoothed, const float* shift, const float* factor,
                  const bool undo) {
  Tally tally;
  for_each_element(task, [&](int row, int col) {
    auto& x = *Values<D, 8>::address(task, row, col);
    float& y = smoothed[row * task.cols + col];
    if (undo) {
      x = FloatType<D>::narrow(apply_smoothing(y, shift[col], factor[col], true));
      if ((x & FloatType<D>::kMask) >= FloatType<D>::kInf) tally.flags |= kOverflow;
    } else {
      y = apply_smoothing(FloatType<D>::widen(x), shift[col], factor[col], false);
    }
  });
  tally.publish(task.report, false);
}

}  // namespace

void decode(const Task& task, cudaStream_t stream) {
  const Chunks<8> chunks(task, ceil_div(task.cols, 8));
  const unsigned blocks =
      blocks_for(ceil_div(ceil_div(task.rows, kChunks) * chunks.per_row.divisor, kThreads));
  with_types(task, [&](auto d, auto e) {
    if (has_uniform_runs(task, 8))
      decode_kernel<d(), e(), true>
          <<<blocks_for(ceil_div(chunks.count, kThreads * kChunks)), kThreads, 0, stream>>>(task,
                                                                                            chunks);
    else if constexpr (bits_of(e()) == 8)  // 4-bit codes always have such runs.
      decode_kernel<d(), e(), false><<<blocks, kThreads, 0, stream>>>(task, chunks);
  });
}

void compare(const Task& task, Tolerance tolerance, cudaStream_t stream) {
  with_types(task, [&](auto d, auto e) {
    compare_kernel<d(), e()>
        <<<blocks_for_elements(task), kThreads, 0, stream>>>(task, Chunks<1>(task, 1), tolerance);
  });
}

void smooth(const Task& task, float* smoothed, const float* shift, const float* factor, bool undo,
            cudaStream_t stream) {
  with_dtype(task.dtype, [&](auto d) {
    smooth_kernel<d()>
        <<<blocks_for_elements(task), kThreads, 0, stream>>>(task, smoothed, shift, factor, undo);
  });
}

}  // namespace fp8conv::cuda
