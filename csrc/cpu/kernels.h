// The CPU kernels of one instruction set. Each covers rows [first, last) on the calling thread.
#pragma once

#include "../task.h"

namespace fp8conv {

struct CpuKernels {
  void (*find_amax)(const Task&, int64_t first, int64_t last, uint32_t* grid);
  void (*encode)(const Task&, int64_t first, int64_t last);
  void (*decode)(const Task&, int64_t first, int64_t last);
  void (*compare)(const Task&, int64_t first, int64_t last, Tolerance);
  void (*smooth)(const Task&, int64_t first, int64_t last, float* smoothed, const float* shift,
                 const float* factor, bool undo);
  // Here `first` and `last` count the rows of all the matrices together.
  void (*round_with_feedback)(const Feedback&, int64_t start, int64_t end, int64_t first,
                              int64_t last);
  void (*try_scales)(const Search&, int64_t first_trial, int64_t last_trial);
  void (*add_low_rank)(const LowRank&);
  void (*rescale)(const Rescale&);
  void (*cast_floats)(void* to, Dtype, const void* from, Dtype, int64_t count);
  void (*transpose)(const void* in, void* out, int64_t rows, int64_t cols, int64_t pitch, Dtype);
  uint64_t (*largest_magnitude)(const void* floats, int64_t count, int item_bytes);
  void (*compare_floats)(const void* expected, Dtype, const void* actual, Dtype, int64_t count,
                         Report&);
};

extern const CpuKernels kernels_baseline, kernels_avx2, kernels_avx512;

}  // namespace fp8conv
