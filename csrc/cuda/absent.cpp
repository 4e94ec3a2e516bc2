// Stands where the CUDA backend would, in a build without it.
#include "../backend.h"

namespace fp8conv::cuda {

[[noreturn]] static void absent() {
  throw CudaError("this copy of fp8conv was built without CUDA");
}

std::unique_ptr<Backend> backend(int, uintptr_t) { absent(); }
int device_count() { absent(); }
std::string device_name(int) { absent(); }
void start(int) { absent(); }
uintptr_t create_stream(int) { absent(); }
void destroy_stream(uintptr_t) { absent(); }
uintptr_t allocate(int64_t) { absent(); }
void release(uintptr_t) { absent(); }
void pin(uintptr_t, int64_t) { absent(); }
void unpin(uintptr_t) { absent(); }

}  // namespace fp8conv::cuda
