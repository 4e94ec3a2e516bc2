// The Python module. Addresses cross as integers; fp8conv/kernels.py is the only caller that builds
// tasks, and it answers for their sizes.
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

void bind_task(nb::module_& m) {
  nb::enum_<Dtype>(m, "Dtype")
      .value("bf16", Dtype::bf16)
      .value("f16", Dtype::f16)
      .value("f32", Dtype::f32);
  nb::enum_<Element>(m, "Element")
      .value("e4m3", Element::e4m3)
      .value("e5m2", Element::e5m2)
      .value("e4m3fnuz", Element::e4m3fnuz)
      .value("int8", Element::int8);
  nb::enum_<ScaleType>(m, "ScaleType")
      .value("f32", ScaleType::f32)
      .value("bf16", ScaleType::bf16)
      .value("f16", ScaleType::f16)
      .value("pow2", ScaleType::pow2)
      .value("e8m0", ScaleType::e8m0);
  nb::enum_<Layout>(m, "Layout")
      .value("linear", Layout::linear)
      .value("128x4", Layout::tiles128x4)
      .value("8x4", Layout::tiles8x4);

  nb::class_<Format>(m, "Format")
      .def("__init__", [](Format* self, Element element, ScaleType scale, Layout layout, bool floor,
                          bool ties_away, bool biased, float lower, float upper) {
        *self = {element, scale, layout, floor, ties_away, biased ? 0x80u : 0, lower, upper};
      });

  nb::class_<Task>(m, "Task")
      .def("__init__",
           [](Task* self, const Format& format, Dtype dtype, int64_t rows, int64_t cols,
              int64_t pitch, int64_t group_rows, int64_t group_cols, uintptr_t values,
              uintptr_t codes, uintptr_t scales, uintptr_t report, bool measure) {
             if (rows < 1 || cols < 1 || pitch < cols) throw std::invalid_argument("empty task");
             if (std::max(rows, pitch) > kLongestSide)
               throw std::invalid_argument(
                   "a matrix must have fewer than 2,146,435,072 rows and columns");
             group_rows = group_rows ? std::min(group_rows, rows) : rows;  // 0 means all.
             group_cols = group_cols ? std::min(group_cols, pitch) : pitch;
             *self = {format,
                      dtype,
                      rows,
                      cols,
                      pitch,
                      group_rows,
                      group_cols,
                      ceil_div(rows, group_rows),
                      ceil_div(pitch, group_cols),
                      at(values),
                      at<uint8_t>(codes),
                      at(scales),
                      at<Report>(report),
                      false,
                      false,
                      measure};
           })
      .def_rw("given", &Task::given)
      .def_rw("fitted", &Task::fitted)
      .def_prop_ro("groups", [](const Task& task) { return task.grid_rows * task.grid_cols; });
}

void bind_backend(nb::module_& m) {
  nb::class_<Backend>(m, "Backend")
      .def("one_pass", &Backend::one_pass)
      .def("zero", [](Backend& b, uintptr_t memory, int64_t bytes) { b.zero(at(memory), bytes); })
      .def("find_max",
           [](Backend& b, const Task& task, uintptr_t grid) {
             const Unlocked unlocked(b);
             b.find_max(task, at<uint32_t>(grid));
           })
      .def("make_scales", [](Backend& b, const Task& task, uintptr_t grid,
                             float qmax) { b.make_scales(task, at<uint32_t>(grid), qmax); })
      .def("encode",
           [](Backend& b, const Task& task) {
             const Unlocked unlocked(b);
             b.encode(task);
           })
      .def(
          "encode_transposed",
          [](Backend& b, const Task& columns, const Task* rows) {
            const Unlocked unlocked(b);
            b.encode_transposed(columns, rows);
          },
          nb::arg("columns"), nb::arg("rows").none())
      .def("decode",
           [](Backend& b, const Task& task) {
             const Unlocked unlocked(b);
             b.decode(task);
           })
      .def("compare",
           [](Backend& b, const Task& task, float clip, float slack) {
             const Unlocked unlocked(b);
             b.compare(task, {clip, slack});
           })
      .def("smooth", [](Backend& b, const Task& task, uintptr_t smoothed, uintptr_t shift,
                        uintptr_t factor, bool undo) {
        const Unlocked unlocked(b);
        b.smooth(task, at<float>(smoothed), at<float>(shift), at<float>(factor), undo);
      });
}

void bind_queue(nb::module_& m) {
  nb::class_<Queue, Backend>(m, "Queue")
      .def(nb::init<Backend&>(), nb::keep_alive<1, 2>())
      .def("copy", [](Queue& q, uintptr_t to, uintptr_t from,
                      int64_t bytes) { q.copy(at(to), at(from), bytes); })
      .def("transpose",
           [](Queue& q, uintptr_t in, uintptr_t out, int64_t rows, int64_t cols, int64_t pitch,
              Dtype dtype) { q.transpose(at(in), at(out), rows, cols, pitch, dtype); })
      .def("compare_values",
           [](Queue& q, uintptr_t expected, Dtype expected_dtype, uintptr_t actual,
              Dtype actual_dtype, int64_t count, uintptr_t report) {
             q.compare_values(at(expected), expected_dtype, at(actual), actual_dtype, count,
                              at<Report>(report));
           })
      .def("wait", &Queue::wait, nb::call_guard<nb::gil_scoped_release>())
      .def("clear", &Queue::clear);
}

}  // namespace

NB_MODULE(_native, m) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  nb::set_leak_warnings(false);  // Workers that were interrupted may still hold objects at exit.
  bind_task(m);
  bind_backend(m);
  bind_queue(m);

  m.def("view", [](uintptr_t address, int64_t bytes) {
    return nb::steal(PyMemoryView_FromMemory(at<char>(address), bytes, PyBUF_WRITE));
  });
  m.def("largest_magnitude", [](uintptr_t floats, int64_t count, int item_bytes) {
    constexpr int64_t kWorthReleasing = 1 << 18;  // Fewer items take less time than the handover.
    std::optional<nb::gil_scoped_release> released;
    if (count >= kWorthReleasing) released.emplace();
    return largest_magnitude(at(floats), count, item_bytes);
  });
  m.def("cpu_backend", cpu_backend);
  m.def("cpu_instruction_sets", cpu_instruction_sets);
  m.def("use_instruction_set", use_instruction_set);

  nb::exception<CudaError>(m, "CudaError", PyExc_RuntimeError);
  m.def("cuda_backend", cuda::backend);
  m.def("cuda_device_count", cuda::device_count, unlocked);
  m.def("cuda_device_name", cuda::device_name, unlocked);
  m.def("cuda_start", cuda::start, unlocked);
  m.def("cuda_create_stream", cuda::create_stream, unlocked);
  m.def("cuda_destroy_stream", cuda::destroy_stream, unlocked);
  m.def("cuda_allocate", cuda::allocate, unlocked);
  m.def("cuda_release", cuda::release, unlocked);
  m.def("cuda_pin", cuda::pin, unlocked);
  m.def("cuda_unpin", cuda::unpin, unlocked);
}
