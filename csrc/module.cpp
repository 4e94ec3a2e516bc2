// The Python module. Addresses cross as integers. Only fp8conv/kernels/ builds tasks, and it
// answers for their sizes. scripts/stub writes fp8conv/_native.pyi from this.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>

#include "backend.h"
#include "queue.h"

namespace nb = nanobind;
using namespace fp8conv;
using namespace nb::literals;

namespace {

template <class T = void>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// Lets other Python threads run during a call, unless it only queues work: handing the interpreter
// over and back costs more than a launch.
struct Unlocked {
  explicit Unlocked(const Backend& backend) {
    if (!backend.queues()) released.emplace();
  }
  std::optional<nb::gil_scoped_release> released;
};

// A format, with what a task needs to work out its geometry. A side of 0 means the whole matrix.
struct GroupedFormat {
  Format format;
  int64_t group_rows, group_cols, pad_to;
};

void init_format(GroupedFormat* self, Element element, ScaleType scale, Layout layout,
                 int64_t group_rows, int64_t group_cols, int64_t pad_to, bool unsigned_codes,
                 bool high_nibble_first, bool power_of_two, bool search,
                 ScaleRounding scale_rounding, float least_scale, bool ties_away, float lowest,
                 float highest) {
  if (bits_of(element) == 4 && (pad_to % 2 || group_cols % 16))
    throw std::invalid_argument("4-bit codes need whole bytes, and groups of 16 columns or more");
  const bool is_nvfp4 = element == Element::e2m1 && group_rows == 1 && group_cols == kNvfp4Group;
  if (scale == ScaleType::e4m3 && !is_nvfp4)
    throw std::invalid_argument("E4M3 scales are for 1x16 groups of E2M1 codes");
  Format format;
  format.element = element;
  format.scale = scale;
  format.scale_bytes = size_of(scale);
  format.layout = layout;
  format.high_nibble_first = high_nibble_first;
  format.power_of_two = power_of_two;
  format.search = search;
  format.scale_rounding = scale_rounding;
  format.least_scale = least_scale;
  format.ties_away = ties_away ? 1 : 0;
  format.code_offset = unsigned_codes ? 1 << (bits_of(element) - 1) : 0;
  format.lowest = lowest;
  format.highest = highest;
  *self = {format, group_rows, group_cols, pad_to};
}

void init_task(Task* task, const GroupedFormat& grouped, Dtype dtype, int64_t rows, int64_t cols,
               uintptr_t values, uintptr_t codes, uintptr_t scales, uintptr_t report) {
  if (rows < 1 || cols < 1) throw std::invalid_argument("a task must not be empty");
  const int64_t pitch = ceil_div(cols, grouped.pad_to) * grouped.pad_to;
  if (std::max(rows, pitch) > kMaxSide)
    throw std::invalid_argument("a matrix must have fewer than 2,146,435,072 rows and columns");
  task->format = grouped.format;
  task->dtype = dtype;
  task->rows = rows;
  task->cols = cols;
  task->pitch = pitch;
  task->group_rows = grouped.group_rows ? std::min(grouped.group_rows, rows) : rows;
  task->group_cols = grouped.group_cols ? std::min(grouped.group_cols, pitch) : pitch;
  task->grid_rows = ceil_div(rows, task->group_rows);
  task->grid_cols = ceil_div(pitch, task->group_cols);
  task->values = at(values);
  task->codes = at<uint8_t>(codes);
  task->scales = at(scales);
  task->global_scale = nullptr;
  task->global_divides = false;
  task->report = at<Report>(report);
  task->scale_source = ScaleSource::find;
  task->measure = false;
}

void init_feedback(Feedback* task, const GroupedFormat& grouped, int64_t count, int64_t rows,
                   int64_t cols, int64_t groups, uintptr_t targets, uintptr_t errors,
                   uintptr_t coefficients, uintptr_t scales, uintptr_t group_of) {
  if (count < 1 || count > 65535 || rows < 1)
    throw std::invalid_argument("error feedback takes 1 to 65,535 matrices, none of them empty");
  *task = {grouped.format,
           count,
           rows,
           cols,
           groups,
           at<float>(targets),
           at<float>(errors),
           at<float>(coefficients),
           at<float>(scales),
           at<int64_t>(group_of)};
}

void init_search(Search* task, const GroupedFormat& grouped, int64_t count, int64_t rows,
                 int64_t cols, int64_t group_cols, int64_t candidates, uintptr_t values,
                 uintptr_t importance, uintptr_t scales, uintptr_t errors) {
  if (std::min({count, rows, cols, group_cols, candidates}) < 1)
    throw std::invalid_argument("a search needs some values and some scales to try");
  *task = {grouped.format,
           count,
           rows,
           cols,
           group_cols,
           ceil_div(cols, group_cols),
           candidates,
           at<float>(values),
           at<float>(importance),
           at<float>(scales),
           at<float>(errors)};
}

void bind_task(nb::module_& m) {
  nb::enum_<Dtype>(m, "Dtype")
      .value("bf16", Dtype::bf16)
      .value("f16", Dtype::f16)
      .value("f32", Dtype::f32);
  nb::enum_<Element>(m, "Element")
      .value("e4m3", Element::e4m3)
      .value("e5m2", Element::e5m2)
      .value("e4m3fnuz", Element::e4m3fnuz)
      .value("int8", Element::int8)
      .value("e2m1", Element::e2m1)
      .value("int4", Element::int4);
  nb::enum_<ScaleType>(m, "ScaleType")
      .value("f32", ScaleType::f32)
      .value("bf16", ScaleType::bf16)
      .value("f16", ScaleType::f16)
      .value("pow2", ScaleType::pow2)
      .value("e8m0", ScaleType::e8m0)
      .value("e4m3", ScaleType::e4m3);
  nb::enum_<ScaleRounding>(m, "ScaleRounding")
      .value("rceil", ScaleRounding::rceil)
      .value("floor", ScaleRounding::floor)
      .value("even", ScaleRounding::even);
  nb::enum_<Layout>(m, "Layout")
      .value("linear", Layout::linear)
      .value("tiles128x4", Layout::tiles128x4)
      .value("tiles8x4", Layout::tiles8x4);
  nb::enum_<ScaleSource>(m, "ScaleSource")
      .value("find", ScaleSource::find)
      .value("from_amax", ScaleSource::from_amax)
      .value("given", ScaleSource::given);

  nb::class_<GroupedFormat>(m, "Format")
      .def("__init__", init_format, nb::kw_only(), "element"_a, "scale"_a, "layout"_a,
           "group_rows"_a, "group_cols"_a, "pad_to"_a, "unsigned_codes"_a, "high_nibble_first"_a,
           "power_of_two"_a, "search"_a, "scale_rounding"_a, "least_scale"_a, "ties_away"_a,
           "lowest"_a, "highest"_a);

  nb::class_<Task>(m, "Task")
      .def("__init__", init_task, "format"_a, "dtype"_a, "rows"_a, "cols"_a, "values"_a, "codes"_a,
           "scales"_a, "report"_a)
      .def(
          "set_global_scale",
          [](Task& task, uintptr_t address, bool divides) {
            task.global_scale = at<float>(address);
            task.global_divides = divides;
          },
          "address"_a, "divides"_a)
      .def_rw("scale_source", &Task::scale_source)
      .def_rw("measure", &Task::measure)
      .def_prop_ro("groups", [](const Task& task) { return task.grid_rows * task.grid_cols; });

  m.attr("FEEDBACK_COLUMNS") = kFeedbackColumns;
  nb::class_<Feedback>(m, "Feedback")
      .def("__init__", init_feedback, "format"_a, nb::kw_only(), "count"_a, "rows"_a, "cols"_a,
           "groups"_a, "targets"_a, "errors"_a, "coefficients"_a, "scales"_a, "group_of"_a);
  nb::class_<Search>(m, "Search")
      .def("__init__", init_search, "format"_a, nb::kw_only(), "count"_a, "rows"_a, "cols"_a,
           "group_cols"_a, "candidates"_a, "values"_a, "importance"_a, "scales"_a, "errors"_a);
}

void bind_backend(nb::module_& m) {
  nb::class_<Backend>(m, "Backend")
      .def(
          "needs_two_passes",
          [](const Backend& b, const Task& task) {
            return task.finds_scales() && !b.one_pass(task);
          },
          "task"_a)
      .def(
          "zero", [](Backend& b, uintptr_t memory, int64_t bytes) { b.zero(at(memory), bytes); },
          "memory"_a, "size"_a)
      .def(
          "find_amax",
          [](Backend& b, const Task& task, uintptr_t grid) {
            const Unlocked unlocked(b);
            b.find_amax(task, at<uint32_t>(grid));
          },
          "task"_a, "grid"_a)
      .def(
          "make_scales",
          [](Backend& b, const Task& task, uintptr_t grid, float largest_code) {
            b.make_scales(task, at<uint32_t>(grid), largest_code);
          },
          "task"_a, "grid"_a, "largest_code"_a)
      .def(
          "make_global_scale",
          [](Backend& b, const Task& task, uintptr_t amax, float largest, uintptr_t reciprocal) {
            b.make_global_scale(task, at<uint32_t>(amax), largest, at<float>(reciprocal));
          },
          "task"_a, "amax"_a, "largest_value"_a, "reciprocal"_a)
      .def(
          "encode",
          [](Backend& b, const Task& task) {
            const Unlocked unlocked(b);
            b.encode(task);
          },
          "task"_a)
      .def(
          "encode_transposed",
          [](Backend& b, const Task& columns, const Task* rows) {
            const Unlocked unlocked(b);
            b.encode_transposed(columns, rows);
          },
          "columns"_a, "rows"_a.none())
      .def(
          "decode",
          [](Backend& b, const Task& task) {
            const Unlocked unlocked(b);
            b.decode(task);
          },
          "task"_a)
      .def(
          "compare",
          [](Backend& b, const Task& task, float clip, float slack) {
            const Unlocked unlocked(b);
            b.compare(task, {clip, slack});
          },
          "task"_a, "clip"_a, "slack"_a)
      .def(
          "round_with_feedback",
          [](Backend& b, const Feedback& task, int64_t start, int64_t end) {
            if (start < 0 || end > task.cols || end <= start || end - start > kFeedbackColumns)
              throw std::invalid_argument("these columns are too many, or are not there");
            const Unlocked unlocked(b);
            b.round_with_feedback(task, start, end);
          },
          "task"_a, "start"_a, "end"_a)
      .def(
          "try_scales",
          [](Backend& b, const Search& task) {
            const Unlocked unlocked(b);
            b.try_scales(task);
          },
          "task"_a)
      .def(
          "smooth",
          [](Backend& b, const Task& task, uintptr_t smoothed, uintptr_t shift, uintptr_t factor,
             bool undo) {
            const Unlocked unlocked(b);
            b.smooth(task, at<float>(smoothed), at<float>(shift), at<float>(factor), undo);
          },
          "task"_a, "smoothed"_a, "shift"_a, "factor"_a, "undo"_a)
      .def(
          "add_low_rank",
          [](Backend& b, Dtype dtype, int64_t rows, int64_t cols, int64_t rank, uintptr_t base,
             uintptr_t left, uintptr_t right, float scale, bool rounds_update, uintptr_t sums,
             uintptr_t wide_sums, uintptr_t report) {
            b.add_low_rank({dtype, rows, cols, rank, at(base), at<float>(left), at<float>(right),
                            scale, rounds_update, at(sums), at<float>(wide_sums),
                            at<Report>(report)});
          },
          nb::kw_only(), "dtype"_a, "rows"_a, "cols"_a, "rank"_a, "base"_a, "left"_a, "right"_a,
          "scale"_a, "rounds_update"_a, "sums"_a, "wide_sums"_a, "report"_a)
      .def(
          "rescale",
          [](Backend& b, Dtype dtype, int64_t rows, int64_t cols, uintptr_t sums, uintptr_t vector,
             bool by_columns, uintptr_t values, uintptr_t report) {
            b.rescale({dtype, rows, cols, at<float>(sums), at<float>(vector), by_columns,
                       at(values), at<Report>(report)});
          },
          nb::kw_only(), "dtype"_a, "rows"_a, "cols"_a, "sums"_a, "vector"_a, "by_columns"_a,
          "values"_a, "report"_a);
}

void bind_queue(nb::module_& m) {
  nb::class_<Queue, Backend>(m, "Queue")
      .def(
          "__init__",
          [](Queue* q, Backend& inner, uintptr_t crc32) {
            new (q) Queue(inner, reinterpret_cast<Queue::Crc32>(crc32));
          },
          nb::keep_alive<1, 2>(), "inner"_a, "crc32"_a)
      .def(
          "copy",
          [](Queue& q, uintptr_t to, uintptr_t from, int64_t bytes) {
            q.copy(at(to), at(from), bytes);
          },
          "to"_a, "source"_a, "size"_a)
      .def(
          "copy_rows",
          [](Queue& q, uintptr_t to, uintptr_t from, int64_t rows, int64_t width, int64_t pitch) {
            q.copy_rows(at(to), at(from), rows, width, pitch);
          },
          "to"_a, "source"_a, "rows"_a, "width"_a, "source_pitch"_a)
      .def(
          "transpose",
          [](Queue& q, uintptr_t to, uintptr_t from, int64_t rows, int64_t cols, int64_t pitch,
             Dtype dtype) { q.transpose(at(from), at(to), rows, cols, pitch, dtype); },
          "to"_a, "source"_a, "rows"_a, "cols"_a, "source_pitch"_a, "dtype"_a)
      .def(
          "compare_floats",
          [](Queue& q, uintptr_t expected, Dtype expected_dtype, uintptr_t actual,
             Dtype actual_dtype, int64_t count, uintptr_t report) {
            q.compare_floats(at(expected), expected_dtype, at(actual), actual_dtype, count,
                             at<Report>(report));
          },
          "expected"_a, "expected_dtype"_a, "actual"_a, "actual_dtype"_a, "count"_a, "report"_a)
      .def(
          "checksum",
          [](Queue& q, nb::handle data, bool is_result) {
            if (!PyMemoryView_Check(data.ptr())) throw nb::type_error("data must be a memoryview");
            const Py_buffer* buffer = PyMemoryView_GET_BUFFER(data.ptr());
            q.checksum(buffer->buf, buffer->len, is_result);
          },
          nb::sig("def checksum(self, data: memoryview, is_result: bool, /) -> None"))
      .def("run", &Queue::run, nb::call_guard<nb::gil_scoped_release>())
      .def("clear", &Queue::clear);
}

}  // namespace

NB_MODULE(_native, m) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  nb::set_leak_warnings(false);  // Workers that were interrupted may still hold objects at exit.
  bind_task(m);
  bind_backend(m);
  bind_queue(m);

  m.def(
      "view",
      [](uintptr_t address, int64_t bytes) {
        return nb::steal(PyMemoryView_FromMemory(at<char>(address), bytes, PyBUF_WRITE));
      },
      nb::sig("def view(address: int, size: int, /) -> memoryview"));
  m.def(
      "largest_magnitude",
      [](uintptr_t floats, int64_t count, int item_bytes) {
        constexpr int64_t kWorthReleasing = 1
                                            << 18;  // Fewer items take less time than the handover.
        std::optional<nb::gil_scoped_release> released;
        if (count >= kWorthReleasing) released.emplace();
        return largest_magnitude(at(floats), count, item_bytes);
      },
      "floats"_a, "count"_a, "item_bytes"_a);
  m.def(
      "cast_floats",
      [](uintptr_t to, Dtype to_dtype, uintptr_t from, Dtype from_dtype, int64_t count) {
        cast_floats(at(to), to_dtype, at(from), from_dtype, count);
      },
      unlocked, "to"_a, "to_dtype"_a, "source"_a, "source_dtype"_a, "count"_a);
  m.def("cpu_backend", cpu_backend, "threads"_a);
  m.def("cpu_instruction_sets", cpu_instruction_sets);
  m.def("use_instruction_set", use_instruction_set, "name"_a);

  nb::exception<CudaError>(m, "CudaError", PyExc_RuntimeError);
  m.def("cuda_backend", cuda::backend, "device"_a, "stream"_a);
  m.def("cuda_device_count", cuda::device_count, unlocked);
  m.def("cuda_device_name", cuda::device_name, unlocked, "device"_a);
  m.def("cuda_start", cuda::start, unlocked, "device"_a);
  m.def("cuda_create_stream", cuda::create_stream, unlocked, "device"_a);
  m.def("cuda_destroy_stream", cuda::destroy_stream, unlocked, "stream"_a);
  m.def("cuda_allocate", cuda::allocate, unlocked, "size"_a);
  m.def("cuda_release", cuda::release, unlocked, "memory"_a);
  m.def("cuda_pin", cuda::pin, unlocked, "host"_a, "size"_a);
  m.def("cuda_unpin", cuda::unpin, unlocked, "host"_a);
}
