// Transposes floats on the GPU, for experts that are stored as [in, out].
#include "launch.cuh"

namespace fp8conv::cuda {
namespace {

constexpr int kTile = 32, kRowsAtOnce = kThreads / kTile;

template <class T>
__global__ void __launch_bounds__(kThreads)
    transpose_kernel(const T* in, T* out, const int64_t rows, const int64_t cols,
                     const int64_t pitch, const uint32_t tiles_across) {
  __shared__ T tile[kTile][kTile + 4 / sizeof(T)];  // The padding spreads a column over the banks.
  const int64_t top = int64_t(blockIdx.x / tiles_across) * kTile;
  const int64_t left = int64_t(blockIdx.x % tiles_across) * kTile;
  const int lane = threadIdx.x % kTile;
  for (int i = threadIdx.x / kTile; i < kTile; i += kRowsAtOnce)
    if (top + i < rows && left + lane < cols) tile[i][lane] = in[(top + i) * pitch + left + lane];
  __syncthreads();
  for (int i = threadIdx.x / kTile; i < kTile; i += kRowsAtOnce)
    if (left + i < cols && top + lane < rows) out[(left + i) * rows + top + lane] = tile[lane][i];
}

}  // namespace

void transpose(const void* in, void* out, int64_t rows, int64_t cols, int64_t pitch, Dtype dtype,
               cudaStream_t stream) {
  const uint32_t tiles_across = checked_count(ceil_div(cols, kTile));
  const uint32_t tiles = checked_count(tiles_across * ceil_div(rows, kTile));
  with_dtype(dtype, [&](auto d) {
    using T = typename FloatType<d()>::Bits;
    transpose_kernel<<<tiles, kThreads, 0, stream>>>(
        static_cast<const T*>(in), static_cast<T*>(out), rows, cols, pitch, tiles_across);
  });
}

}  // namespace fp8conv::cuda
