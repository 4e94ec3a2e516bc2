// Picks the instruction set and spreads a task's rows over threads.
#include "../backend.h"

#include <algorithm>
#include <thread>

#include "../arithmetic.h"
#include "kernels.h"

namespace fp8conv {
namespace {

using InstructionSet = std::pair<std::string, const CpuKernels*>;

std::vector<InstructionSet> supported() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq"))
    sets.emplace_back("avx512", &kernels_avx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.emplace_back("avx2", &kernels_avx2);
#endif
  sets.emplace_back("baseline", &kernels_baseline);
  return sets;
}

const CpuKernels* kernels = supported().front().second;

void merge(Report& total, const Report& part) {
  total.signal += part.signal;
  total.noise += part.noise;
  total.clipped += part.clipped;
  total.underflowed += part.underflowed;
  total.excess += part.excess;
  total.max_error = greater(total.max_error, part.max_error);
  total.max_code = greater(total.max_code, part.max_code);
  total.max_value = greater(total.max_value, part.max_value);
  total.flags |= part.flags;
}

class Cpu final : public Backend {
 public:
  explicit Cpu(int threads) : threads_(threads) {}

  bool queues() const override { return false; }

  // Taller groups would leave threads idle.
  bool one_pass(const Task& task) const override { return threads_ == 1 || task.group_rows <= 128; }

  void wait() override {}

  void copy(void* to, const void* from, int64_t bytes) override { memcpy(to, from, bytes); }

  void zero(void* memory, int64_t bytes) override { memset(memory, 0, bytes); }

  void find_amax(const Task& task, uint32_t* grid) override {
    split(task, 1, [&](auto& part, auto a, auto b) { kernels->find_amax(part, a, b, grid); });
  }

  void make_scales(const Task& task, const uint32_t* grid, float largest_code) override {
    uint32_t& flags = task.report->flags;
    for (int64_t row = 0; row < task.grid_rows; ++row)
      for (int64_t col = 0; col < task.grid_cols; ++col)
        store_scale(task, row, col, choose_scale(*grid++, largest_code, task.format, flags));
  }

  void make_global_scale(const Task& task, const uint32_t* amax, float largest_value,
                         float* reciprocal) override {
    store_global_scale(task, *amax, largest_value, reciprocal, task.report->flags);
  }

  void encode(const Task& task) override {
    split(task, task.finds_scales() ? task.group_rows : 1, kernels->encode);
  }

  void encode_transposed(const Task& columns, const Task* rows) override {
    if (rows) encode(*rows);
    constexpr int64_t kStrip = 32;
    const int64_t item = size_of(columns.dtype), row_bytes = columns.cols * item;
    split(columns, kStrip, [&](Task part, int64_t first, int64_t last) {
      std::vector<char> strip(kStrip * row_bytes);
      for (int64_t top = first; top < last; top += kStrip) {
        const int64_t count = std::min(kStrip, last - top);
        kernels->transpose(static_cast<char*>(columns.values) + top * item, strip.data(),
                           columns.cols, count, columns.rows, columns.dtype);
        // Move the base address back, so that row `top` of the matrix is the strip's first row.
        part.values = reinterpret_cast<void*>(uintptr_t(strip.data()) - top * row_bytes);
        kernels->encode(part, top, top + count);
      }
    });
  }

  void decode(const Task& task) override { split(task, 1, kernels->decode); }

  void compare(const Task& task, Tolerance tolerance) override {
    split(task, 1, [&](auto& part, auto a, auto b) { kernels->compare(part, a, b, tolerance); });
  }

  void smooth(const Task& task, float* smoothed, const float* shift, const float* factor,
              bool undo) override {
    split(task, 1, [&](auto& part, auto a, auto b) {
      kernels->smooth(part, a, b, smoothed, shift, factor, undo);
    });
  }

  void round_with_feedback(const Feedback& task, int64_t start, int64_t end) override {
    Report unused{};
    Task work{};
    work.rows = task.count * task.rows;
    work.cols = (end - start) * (end - start) / 16;  // As costly as encoding so many values.
    work.report = &unused;
    split(work, 16,
          [&](auto&, auto a, auto b) { kernels->round_with_feedback(task, start, end, a, b); });
  }

  void try_scales(const Search& task) override {
    Report unused{};
    Task work{};
    work.rows = task.count * task.groups * task.candidates;
    work.cols = task.rows * task.group_cols;
    work.report = &unused;
    split(work, 1, [&](auto&, auto a, auto b) { kernels->try_scales(task, a, b); });
  }

  // Only conversions merge adapters, and each of their threads has a backend of its own.
  void add_low_rank(const LowRank& task) override { kernels->add_low_rank(task); }
  void rescale(const Rescale& task) override { kernels->rescale(task); }

  void transpose(const void* in, void* out, int64_t rows, int64_t cols, int64_t pitch,
                 Dtype dtype) override {
    kernels->transpose(in, out, rows, cols, pitch, dtype);
  }

 private:
  // Calls f(task, first, last) on ranges of rows that start at multiples of `step`.
  template <class F>
  void split(const Task& task, int64_t step, F&& f) {
    constexpr int64_t kWorthAThread = 1 << 18;  // Elements.
    const int64_t steps = ceil_div(task.rows, step);
    const int64_t count =
        std::min({int64_t(threads_), steps, task.rows * task.cols / kWorthAThread});
    if (count <= 1) return f(task, int64_t(0), task.rows);

    std::vector<Report> reports(count);
    const auto work = [&](int64_t i) {
      Report report{};
      Task part = task;
      part.report = &report;
      f(part, steps * i / count * step, std::min(task.rows, steps * (i + 1) / count * step));
      reports[i] = report;
    };
    std::vector<std::thread> others;
    for (int64_t i = 1; i < count; ++i) others.emplace_back(work, i);
    work(0);
    for (std::thread& other : others) other.join();
    for (const Report& report : reports) merge(*task.report, report);
  }

  int threads_;
};

}  // namespace

std::unique_ptr<Backend> cpu_backend(int threads) { return std::make_unique<Cpu>(threads); }

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.push_back(set.first);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const InstructionSet& set : supported())
    if (set.first == name) {
      kernels = set.second;
      return;
    }
  throw std::invalid_argument("this processor does not run " + name);
}

void copy_rows(void* to, const void* from, int64_t rows, int64_t width, int64_t source_pitch) {
  for (int64_t row = 0; row < rows; ++row)
    memcpy(static_cast<char*>(to) + row * width,
           static_cast<const char*>(from) + row * source_pitch, width);
}

uint64_t largest_magnitude(const void* floats, int64_t count, int item_bytes) {
  return kernels->largest_magnitude(floats, count, item_bytes);
}

void cast_floats(void* to, Dtype to_dtype, const void* from, Dtype from_dtype, int64_t count) {
  kernels->cast_floats(to, to_dtype, from, from_dtype, count);
}

void compare_floats(const void* expected, Dtype expected_dtype, const void* actual,
                    Dtype actual_dtype, int64_t count, Report& report) {
  kernels->compare_floats(expected, expected_dtype, actual, actual_dtype, count, report);
}

}  // namespace fp8conv
