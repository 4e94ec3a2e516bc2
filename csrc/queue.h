// A backend that only notes its calls, and makes them all in `run`. A worker thread then
// gives up Python's lock once for a whole batch: handing it over costs more than a small kernel.
#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "backend.h"

namespace fp8conv {

class Queue final : public Backend {
 public:
  using Crc32 = uint32_t (*)(uint32_t start, const void* data, size_t bytes);

  Queue(Backend& inner, Crc32 crc32) : inner_(inner), crc32_(crc32) {}

  bool queues() const override { return true; }
  bool one_pass(const Task& task) const override { return inner_.one_pass(task); }

  void zero(void* memory, int64_t bytes) override { later(&Backend::zero, memory, bytes); }
  void copy(void* to, const void* from, int64_t bytes) override {
    later(&Backend::copy, to, from, bytes);
  }
  void find_amax(const Task& task, uint32_t* grid) override {
    later(&Backend::find_amax, task, grid);
  }
  void make_scales(const Task& task, const uint32_t* grid, float largest_code) override {
    later(&Backend::make_scales, task, grid, largest_code);
  }
  void make_global_scale(const Task& task, const uint32_t* amax, float largest_value,
                         float* reciprocal) override {
    later(&Backend::make_global_scale, task, amax, largest_value, reciprocal);
  }
  void encode(const Task& task) override { later(&Backend::encode, task); }
  void decode(const Task& task) override { later(&Backend::decode, task); }
  void compare(const Task& task, Tolerance tolerance) override {
    later(&Backend::compare, task, tolerance);
  }

  void encode_transposed(const Task& columns, const Task* rows) override {
    calls_.push_back([this, columns, rows = rows ? std::optional(*rows) : std::nullopt] {
      inner_.encode_transposed(columns, rows ? &*rows : nullptr);
    });
  }

  void smooth(const Task& task, float* smoothed, const float* shift, const float* factor,
              bool undo) override {
    later(&Backend::smooth, task, smoothed, shift, factor, undo);
  }

  void round_with_feedback(const Feedback& task, int64_t start, int64_t end) override {
    later(&Backend::round_with_feedback, task, start, end);
  }
  void try_scales(const Search& task) override { later(&Backend::try_scales, task); }
  void add_low_rank(const LowRank& task) override { later(&Backend::add_low_rank, task); }
  void rescale(const Rescale& task) override { later(&Backend::rescale, task); }
  void transpose(const void* in, void* out, int64_t rows, int64_t cols, int64_t pitch,
                 Dtype dtype) override {
    later(&Backend::transpose, in, out, rows, cols, pitch, dtype);
  }

  // The next three run on the CPU and take host addresses, whatever the backend.
  void copy_rows(void* to, const void* from, int64_t rows, int64_t width, int64_t source_pitch) {
    calls_.push_back([=] { fp8conv::copy_rows(to, from, rows, width, source_pitch); });
  }

  void compare_floats(const void* expected, Dtype expected_dtype, const void* actual,
                      Dtype actual_dtype, int64_t count, Report* report) {
    calls_.push_back([=] {
      fp8conv::compare_floats(expected, expected_dtype, actual, actual_dtype, count, *report);
    });
  }

  // A source is summed while a GPU works, and a result after that. On the CPU both are summed in
  // their turn, when a kernel is about to read the same bytes or has just written them.
  void checksum(const void* data, size_t bytes, bool is_result) {
    Calls& calls = !inner_.queues() ? calls_ : is_result ? afterwards_ : meanwhile_;
    calls.push_back([=, place = checksums_.size()] { checksums_[place] = crc32_(0, data, bytes); });
    checksums_.push_back(0);
  }

  void wait() override {
    make(calls_);
    make(meanwhile_);
    inner_.wait();
    make(afterwards_);
  }

  // Makes the calls, and gives the checksums in the order in which they were asked for.
  std::vector<uint32_t> run() {
    wait();
    return std::exchange(checksums_, {});
  }

  void clear() {
    for (Calls* calls : {&calls_, &meanwhile_, &afterwards_}) calls->clear();
    checksums_.clear();
  }

 private:
  using Calls = std::vector<std::function<void()>>;

  static void make(Calls& calls) {
    for (const auto& call : std::exchange(calls, {})) call();
  }

  template <class Method, class... Arguments>
  void later(Method method, Arguments... arguments) {
    calls_.push_back([=] { (inner_.*method)(arguments...); });
  }

  Backend& inner_;
  Crc32 crc32_;
  Calls calls_, meanwhile_, afterwards_;
  std::vector<uint32_t> checksums_;
};

}  // namespace fp8conv
