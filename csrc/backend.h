// The operations that a device provides. Pointers are that device's.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "task.h"

namespace fp8conv {

struct Backend {
  virtual ~Backend() = default;

  // Whether calls return before their work is done.
  virtual bool queues() const = 0;
  // Whether `encode` can find this task's scales itself, in the read that writes the codes.
  virtual bool one_pass(const Task& task) const = 0;
  virtual void wait() = 0;
  virtual void copy(void* to, const void* from, int64_t bytes) = 0;  // Either may be the host's.
  virtual void zero(void* memory, int64_t bytes) = 0;
  // Raises each entry of the row-major `grid` to its group's largest magnitude.
  virtual void find_amax(const Task& task, uint32_t* grid) = 0;
  // Stores the scale that takes each entry of `grid` to `largest_code`.
  virtual void make_scales(const Task& task, const uint32_t* grid, float largest_code) = 0;
  // Stores the global scale that takes `amax` to `largest_value` and, unless that is null, its
  // `reciprocal`.
  virtual void make_global_scale(const Task& task, const uint32_t* amax, float largest_value,
                                 float* reciprocal) = 0;
  virtual void encode(const Task& task) = 0;
  // `columns` has 1x32 groups and describes the transpose of the matrix at its `values`.
  // `rows`, if not null, has 1x32 groups too and describes that matrix as it lies.
  virtual void encode_transposed(const Task& columns, const Task* rows) = 0;
  // With null `values`, only checks the codes and the scales.
  virtual void decode(const Task& task) = 0;
  virtual void compare(const Task& task, Tolerance tolerance) = 0;
  // Fills `smoothed` from the task's values or, with `undo`, the reverse.
  virtual void smooth(const Task& task, float* smoothed, const float* shift, const float* factor,
                      bool undo) = 0;
  // Rounds the columns from `start` to `end`, each after adding in the errors of the later ones.
  virtual void round_with_feedback(const Feedback& task, int64_t start, int64_t end) = 0;
  virtual void try_scales(const Search& task) = 0;
  virtual void add_low_rank(const LowRank& task) = 0;
  virtual void rescale(const Rescale& task) = 0;
  // Writes the transpose of a rows x cols matrix whose rows are `pitch` items apart.
  virtual void transpose(const void* in, void* out, int64_t rows, int64_t cols, int64_t pitch,
                         Dtype dtype) = 0;
};

std::unique_ptr<Backend> cpu_backend(int threads);
// The instruction sets that this processor runs, best first; the first is in use by default.
std::vector<std::string> cpu_instruction_sets();
void use_instruction_set(const std::string& name);
// Copies `rows` rows of `width` bytes that lie `source_pitch` bytes apart, and closes the gaps.
void copy_rows(void* to, const void* from, int64_t rows, int64_t width, int64_t source_pitch);
// The bits of the largest magnitude among floats of any width. NaN counts as above infinity.
uint64_t largest_magnitude(const void* floats, int64_t count, int item_bytes);
// Converts floats to another type, rounding to nearest.
void cast_floats(void* to, Dtype to_dtype, const void* from, Dtype from_dtype, int64_t count);
// Adds the error of `actual` against `expected` to the report.
void compare_floats(const void* expected, Dtype expected_dtype, const void* actual,
                    Dtype actual_dtype, int64_t count, Report& report);

struct CudaError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

namespace cuda {

// Work is queued on `stream` and not waited for.
std::unique_ptr<Backend> backend(int device, uintptr_t stream);
int device_count();
std::string device_name(int device);
// Creates the device's context and checks that the kernels run on it.
void start(int device);
uintptr_t create_stream(int device);
void destroy_stream(uintptr_t stream);
// On the device of the stream that this thread created.
uintptr_t allocate(int64_t bytes);
void release(uintptr_t memory);
void pin(uintptr_t host, int64_t bytes);
void unpin(uintptr_t host);

}  // namespace cuda
}  // namespace fp8conv
