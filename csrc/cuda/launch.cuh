// The launchers that the CUDA backend is made of, and what they share.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "../backend.h"
#include "encode.cuh"

namespace fp8conv::cuda {

constexpr int kThreads = 256;

// One block per piece of work is fastest, except where blocks end in atomics, as error sums do.
// Those kernels stride over the pieces, with fewer and longer blocks.
inline unsigned blocks_for(int64_t pieces, bool measure = false) {
  constexpr int64_t kPiecesPerMeasuringBlock = 4, kFillsAnyGpu = 2048;
  if (measure) pieces = std::min(pieces, std::max(kFillsAnyGpu, pieces / kPiecesPerMeasuringBlock));
  return unsigned(pieces);
}

// Kernels number their pieces of work in 32 bits.
inline uint32_t checked_count(int64_t pieces) {
  if (pieces > kMaxSide)
    throw std::invalid_argument("the tensor is too large for one call; split it");
  return uint32_t(pieces);
}

// Whether each aligned run of `n` columns lies in one group.
inline bool has_uniform_runs(const Task& task, int n) {
  return task.group_cols % n == 0 || task.grid_cols == 1;
}

// Numbers a matrix's runs of N columns row by row, and finds the group of an element.
template <int N>
struct Chunks {
  IndexDivider per_row, group_rows, group_cols;
  uint32_t count;

  Chunks(const Task& task, int64_t across)
      : per_row(across),
        group_rows(task.group_rows),
        group_cols(task.group_cols),
        count(checked_count(across * task.rows)) {}

  DEVICE void locate(uint32_t chunk, int& row, int& col) const {
    row = per_row.quotient(chunk);
    col = (chunk - row * per_row.divisor) * N;
  }

  template <Element E>
  DEVICE float scale(const Task& task, int row, int col, uint32_t& flags) const {
    return load_scale<E>(task, group_rows.quotient(row), group_cols.quotient(col), flags);
  }
};

template <class F>
void with_types_and_measure(const Task& task, F&& f) {
  with_types(task, [&](auto d, auto e) {
    with_bool(task.measure, [&](auto measure) { f(d, e, measure); });
  });
}

// Only the kernels for groups within a row are built for 4-bit codes.
template <class F>
void with_8_bit_types_and_measure(const Task& task, F&& f) {
  with_types_and_measure(task, [&](auto d, auto e, auto measure) {
    if constexpr (bits_of(e()) == 8)
      f(d, e, measure);
    else
      throw std::invalid_argument("this kernel does not take 4-bit codes");
  });
}

bool fits_warp(const Task& task);
bool fits_block(const Task& task);
bool is_plain_fp4(const Task& task);
void encode_plain_fp4(const Task& task, cudaStream_t stream);
void decode_plain_fp4(const Task& task, cudaStream_t stream);
void encode_warp(const Task& task, cudaStream_t stream);
void encode_block(const Task& task, cudaStream_t stream);
void encode_columns(const Task& task, cudaStream_t stream);
void encode_transposed(const Task& columns, const Task* rows, cudaStream_t stream);
void find_amax(const Task& task, uint32_t* grid, cudaStream_t stream);
void make_scales(const Task& task, const uint32_t* grid, float qmax, cudaStream_t stream);
void make_global_scale(const Task& task, const uint32_t* amax, float largest_value,
                       float* reciprocal, cudaStream_t stream);
void decode(const Task& task, cudaStream_t stream);
void round_with_feedback(const Feedback& task, int64_t start, int64_t end, cudaStream_t stream);
void try_scales(const Search& task, cudaStream_t stream);
void add_low_rank(const LowRank& task, cudaStream_t stream);
void rescale(const Rescale& task, cudaStream_t stream);
void transpose(const void* in, void* out, int64_t rows, int64_t cols, int64_t pitch, Dtype dtype,
               cudaStream_t stream);
void compare(const Task& task, Tolerance tolerance, cudaStream_t stream);
void smooth(const Task& task, float* smoothed, const float* shift, const float* factor, bool undo,
            cudaStream_t stream);

}  // namespace fp8conv::cuda
