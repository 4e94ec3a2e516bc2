// NVFP4 and MXFP4 in the usual case, where a matrix is one aligned run of whole groups. A 4-bit
// code takes more arithmetic for each byte moved than an 8-bit one, which leaves no time for the
// general kernels' indexing. These kernels neither measure nor search.
#include "../nvfp4.h"
#include "launch.cuh"

namespace fp8conv::cuda {
namespace {

constexpr Element E = Element::e2m1;
constexpr int kMxGroup = 32;

// With these fields as constants, the compiler drops the code for other scales.
template <bool kNvfp4>
DEVICE Task specialized(Task task, float* global) {
  task.format.scale = kNvfp4 ? ScaleType::e4m3 : ScaleType::e8m0;
  task.format.scale_bytes = 1;
  task.format.high_nibble_first = false;
  if (!kNvfp4) task.format.power_of_two = true;
  if (kNvfp4) *global = *task.global_scale;
  task.global_scale = global;
  return task;
}

template <Dtype D, bool kNvfp4>
__global__ void __launch_bounds__(kThreads, 5)
    encode_kernel(const Task given, const uint32_t count) {
  constexpr int kChunks = 2;  // Of 16 values, per thread.
  const uint32_t first = blockIdx.x * kThreads * kChunks + threadIdx.x;
  Values<D, 16> values[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i)
    values[i].load_chunk(given.values, min(first + i * kThreads, count - 1));
  float global = 1;
  const Task task = specialized<kNvfp4>(given, &global);
  Tally tally;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const uint32_t chunk = first + i * kThreads, own = values[i].amax();
    const uint32_t amax = kNvfp4 ? own : max(own, __shfl_xor_sync(kWarp, own, 1));
    if (chunk >= count) continue;
    float scale;
    if constexpr (kNvfp4) {
      const uint32_t byte = nvfp4::nearest_scale(amax, global, task.format);
      tally.flags |= nvfp4::flags_for(amax, global);
      scale_at<uint8_t>(task, chunk) = byte;
      scale = nvfp4::value_of(byte) * global;
    } else {
      scale = choose_scale(amax, CodeType<E>::kMax, task.format, tally.flags);
      if (chunk % 2 == 0) scale_at<uint8_t>(task, chunk / 2) = to_bits(scale) >> 23;
    }
    const Encoder encoder(own, scale, task.format);
    encoder.encode<E, false>(values[i], task.format, tally).store_chunk(task.codes, chunk);
  }
  tally.publish(task.report, false);
}

template <Dtype D, bool kNvfp4>
__global__ void __launch_bounds__(kThreads, 6)
    decode_kernel(const Task given, const uint32_t count) {
  constexpr int kChunks = 4;  // Of 8 codes, per thread.
  constexpr int kChunksInGroup = (kNvfp4 ? kNvfp4Group : kMxGroup) / 8;
  const uint32_t first = blockIdx.x * kThreads * kChunks + threadIdx.x;
  Codes<E, 8> codes[kChunks];
  uint32_t stored[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const uint32_t chunk = min(first + i * kThreads, count - 1);
    codes[i].load_chunk(given.codes, chunk);
    stored[i] = scale_at<uint8_t>(given, chunk / kChunksInGroup);
  }
  float global = 1;
  const Task task = specialized<kNvfp4>(given, &global);
  Tally tally;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const float scale = widen_scale<E>(stored[i], task, tally.flags);
    Values<D, 8> values;
    values.assign_products(codes[i], task.format, [&](int) { return scale; });
    if (first + i * kThreads < count) values.store_chunk(task.values, first + i * kThreads);
    if (values.amax() >= kInfinity) tally.flags |= explain_non_finite(0, scale);
  }
  tally.publish(task.report, false);
}

bool is_aligned(const void* memory) {
  return memory && reinterpret_cast<uintptr_t>(memory) % 16 == 0;
}

// Calls launch(dtype, is NVFP4, blocks, chunks), for a kernel whose threads take 32 values each.
template <class F>
void with_flat_types(const Task& task, int chunk_size, F&& launch) {
  const int64_t values = task.rows * task.cols;
  const unsigned blocks = blocks_for(ceil_div(values, 32 * kThreads));
  with_dtype(task.dtype, [&](auto d) {
    with_bool(task.format.scale == ScaleType::e4m3, [&](auto is_nvfp4) {
      launch(d, is_nvfp4, blocks, checked_count(values / chunk_size));
    });
  });
}

}  // namespace

bool is_flat_fp4(const Task& task) {
  const Format& format = task.format;
  const int group = format.scale == ScaleType::e4m3 ? kNvfp4Group : kMxGroup;
  return format.element == E && format.scale_bytes == 1 && format.layout == Layout::linear &&
         !format.high_nibble_first && task.group_rows == 1 && task.group_cols == group &&
         task.cols % group == 0 && task.cols == task.pitch && is_aligned(task.values) &&
         is_aligned(task.codes);
}

void encode_flat_fp4(const Task& task, cudaStream_t stream) {
  with_flat_types(task, 16, [&](auto d, auto is_nvfp4, unsigned blocks, uint32_t chunks) {
    encode_kernel<d(), is_nvfp4()><<<blocks, kThreads, 0, stream>>>(task, chunks);
  });
}

void decode_flat_fp4(const Task& task, cudaStream_t stream) {
  with_flat_types(task, 8, [&](auto d, auto is_nvfp4, unsigned blocks, uint32_t chunks) {
    decode_kernel<d(), is_nvfp4()><<<blocks, kThreads, 0, stream>>>(task, chunks);
  });
}

}  // namespace fp8conv::cuda
