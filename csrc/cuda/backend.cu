// Picks the kernel for a task, and wraps the few runtime calls that Python needs.
#include "launch.cuh"

namespace fp8conv::cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clear it, or the next launch would report it again.
  throw CudaError(cudaGetErrorString(status));
}

// Makes a device current for a scope. The caller's (torch's, perhaps) comes back afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceScope() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

// With one scale and no padding, the rows can be joined. That aligns every access at any width.
Task flattened(Task task) {
  if (task.grid_rows * task.grid_cols == 1 && task.cols == task.pitch &&
      task.rows * task.cols <= kMaxSide) {
    task.cols = task.pitch = task.group_cols = task.rows * task.cols;
    task.rows = task.group_rows = 1;
  }
  return task;
}

class Gpu final : public Backend {
 public:
  Gpu(int device, cudaStream_t stream) : device_(device), stream_(stream) {}

  bool queues() const override { return true; }

  bool one_pass(const Task& task) const override { return fits_warp(task) || fits_block(task); }

  void wait() override { check(cudaStreamSynchronize(stream_)); }

  void copy(void* to, const void* from, int64_t bytes) override {
    launch([&] { check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_)); });
  }

  void zero(void* memory, int64_t bytes) override {
    launch([&] { check(cudaMemsetAsync(memory, 0, bytes, stream_)); });
  }

  void find_amax(const Task& task, uint32_t* grid) override {
    launch([&] { cuda::find_amax(flattened(task), grid, stream_); });
  }

  void make_scales(const Task& task, const uint32_t* grid, float largest_code) override {
    launch([&] { cuda::make_scales(task, grid, largest_code, stream_); });
  }

  void make_global_scale(const Task& task, const uint32_t* amax, float largest_value,
                         float* reciprocal) override {
    launch([&] { cuda::make_global_scale(task, amax, largest_value, reciprocal, stream_); });
  }

  void encode(const Task& task) override {
    launch([&] {
      if (task.finds_scales() && !task.measure && !task.format.search && is_plain_fp4(task))
        return encode_plain_fp4(task, stream_);
      if (task.finds_scales())
        return fits_warp(task) ? encode_warp(task, stream_) : encode_block(task, stream_);
      if (!task.codes) return;
      if (has_uniform_runs(task, 16))
        encode_warp(flattened(task), stream_);
      else
        encode_columns(task, stream_);
    });
  }

  void encode_transposed(const Task& columns, const Task* rows) override {
    launch([&] { cuda::encode_transposed(columns, rows, stream_); });
  }

  void decode(const Task& task) override {
    launch([&] {
      if (is_plain_fp4(task)) return decode_plain_fp4(task, stream_);
      cuda::decode(flattened(task), stream_);
    });
  }

  void compare(const Task& task, Tolerance tolerance) override {
    launch([&] { cuda::compare(task, tolerance, stream_); });
  }

  void smooth(const Task& task, float* smoothed, const float* shift, const float* factor,
              bool undo) override {
    launch([&] { cuda::smooth(task, smoothed, shift, factor, undo, stream_); });
  }

  void round_with_feedback(const Feedback& task, int64_t start, int64_t end) override {
    launch([&] { cuda::round_with_feedback(task, start, end, stream_); });
  }

  void try_scales(const Search& task) override {
    launch([&] { cuda::try_scales(task, stream_); });
  }

  void add_low_rank(const LowRank& task) override {
    launch([&] { cuda::add_low_rank(task, stream_); });
  }

  void rescale(const Rescale& task) override {
    launch([&] { cuda::rescale(task, stream_); });
  }

  void transpose(const void* in, void* out, int64_t rows, int64_t cols, int64_t pitch,
                 Dtype dtype) override {
    launch([&] { cuda::transpose(in, out, rows, cols, pitch, dtype, stream_); });
  }

 private:
  template <class F>
  void launch(F&& f) {
    const DeviceScope scope(device_);
    f();
    check(cudaGetLastError());
  }

  int device_;
  cudaStream_t stream_;
};

__global__ void probe_kernel() {}

cudaStream_t as_stream(uintptr_t handle) { return reinterpret_cast<cudaStream_t>(handle); }

}  // namespace

std::unique_ptr<Backend> backend(int device, uintptr_t stream) {
  return std::make_unique<Gpu>(device, as_stream(stream));
}

int device_count() {
  int driver = 0, count = 0;
  check(cudaDriverGetVersion(&driver));
  if (driver == 0) throw CudaError("no NVIDIA driver is installed");
  if (driver / 1000 < CUDART_VERSION / 1000)
    throw CudaError("the NVIDIA driver supports CUDA " + std::to_string(driver / 1000) +
                    " but the kernels were built with CUDA " +
                    std::to_string(CUDART_VERSION / 1000) +
                    "; update the driver, or reinstall with that version's nvcc on PATH");
  check(cudaGetDeviceCount(&count));
  return count;
}

std::string device_name(int device) {
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, device));
  return properties.name;
}

void start(int device) {
  const DeviceScope scope(device);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe_kernel));
}

uintptr_t create_stream(int device) {
  check(cudaSetDevice(device));  // The calling thread works for this device from here on.
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return reinterpret_cast<uintptr_t>(stream);
}

void destroy_stream(uintptr_t stream) { check(cudaStreamDestroy(as_stream(stream))); }

uintptr_t allocate(int64_t bytes) {
  void* memory;
  check(cudaMalloc(&memory, bytes));
  return reinterpret_cast<uintptr_t>(memory);
}

void release(uintptr_t memory) { check(cudaFree(reinterpret_cast<void*>(memory))); }

void pin(uintptr_t host, int64_t bytes) {
  check(cudaHostRegister(reinterpret_cast<void*>(host), bytes, cudaHostRegisterPortable));
}

void unpin(uintptr_t host) { check(cudaHostUnregister(reinterpret_cast<void*>(host))); }

}  // namespace fp8conv::cuda
