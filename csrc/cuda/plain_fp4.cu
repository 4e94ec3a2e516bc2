// NVFP4 and MXFP4 with linear scales. A 4-bit code takes more arithmetic for each byte moved than
// an 8-bit one, which leaves no time for the general kernels' choices. In the usual case a matrix
// is `kFlat`, one aligned run of whole groups, and needs no rows either. These kernels neither
// measure nor search.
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

template <Dtype D, bool kNvfp4, bool kFlat>
__global__ void __launch_bounds__(kThreads, 5)
    encode_kernel(const Task given, const Chunks<16> chunks) {
  constexpr int kChunks = 2;  // Of 16 values, per thread.
  const uint32_t first = blockIdx.x * kThreads * kChunks + threadIdx.x, count = chunks.count;
  Values<D, 16> values[kChunks];
  int row[kChunks], col[kChunks];
#pragma unroll
  for (int i = 0; !kFlat && i < kChunks; ++i) {
    chunks.locate(first + i * kThreads, row[i], col[i]);
    if (i) values->ask_for(given, row[i], col[i]);
  }
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if constexpr (kFlat)
      values[i].load_chunk(given.values, min(first + i * kThreads, count - 1));
    else
      values[i].read(given, row[i], col[i]);
  }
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
    Codes<E, 16> codes = encoder.encode<E, false>(values[i], task.format, tally);
    if constexpr (kFlat)
      codes.store_chunk(task.codes, chunk);
    else
      codes.write(task, row[i], col[i], int(task.pitch) - col[i]);
  }
  tally.publish(task.report, false);
}

template <Dtype D, bool kNvfp4, bool kFlat>
__global__ void __launch_bounds__(kThreads, kFlat ? 6 : 5)
    decode_kernel(const Task given, const Chunks<8> chunks) {
  constexpr int kChunks = 4;  // Of 8 codes, per thread.
  constexpr int kChunksInGroup = (kNvfp4 ? kNvfp4Group : kMxGroup) / 8;
  const uint32_t first = blockIdx.x * kThreads * kChunks + threadIdx.x, count = chunks.count;
  float global = 1;
  const Task task = specialized<kNvfp4>(given, &global);
  Codes<E, 8> codes[kChunks];
  uint32_t stored[kChunks];
  int row[kChunks], col[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const uint32_t chunk = min(first + i * kThreads, count - 1);
    if constexpr (kFlat) {
      codes[i].load_chunk(task.codes, chunk);
    } else {
      chunks.locate(chunk, row[i], col[i]);
      codes[i].read(task, row[i], col[i], min(8, int(task.cols) - col[i]));
    }
    stored[i] = scale_at<uint8_t>(task, chunk / kChunksInGroup);
  }
  Tally tally;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const float scale = widen_scale<E>(stored[i], task, tally.flags);
    Values<D, 8> values;
    values.assign_products(codes[i], task.format, [&](int) { return scale; });
    if (values.amax() >= kInfinity) tally.flags |= explain_non_finite(0, scale);
    if (first + i * kThreads >= count) continue;
    if constexpr (kFlat)
      values.store_chunk(task.values, first + i * kThreads);
    else
      values.store(values.address(task, row[i], col[i]), int(task.cols) - col[i]);
  }
  tally.publish(task.report, false);
}

bool is_aligned(const void* memory) { return reinterpret_cast<uintptr_t>(memory) % 16 == 0; }

// Calls launch(dtype, is NVFP4, is flat, blocks, chunks), for a kernel whose threads take 32 values
// each. The chunks cover whole groups, so a chunk's number also gives that of its scale.
template <int N, class F>
void with_chunks(const Task& task, F&& launch) {
  const Chunks<N> chunks(task, task.grid_cols * task.group_cols / N);
  const unsigned blocks = blocks_for(ceil_div(int64_t(chunks.count) * N, 32 * kThreads));
  const bool is_flat = task.cols % task.group_cols == 0 && task.cols == task.pitch &&
                       is_aligned(task.values) && is_aligned(task.codes);
  with_dtype(task.dtype, [&](auto d) {
    with_bool(task.format.scale == ScaleType::e4m3, [&](auto is_nvfp4) {
      with_bool(is_flat, [&](auto flat) { launch(d, is_nvfp4, flat, blocks, chunks); });
    });
  });
}

}  // namespace

bool is_plain_fp4(const Task& task) {
  const Format& format = task.format;
  const int group = format.scale == ScaleType::e4m3 ? kNvfp4Group : kMxGroup;
  return format.element == E && format.scale_bytes == 1 && format.layout == Layout::linear &&
         !format.high_nibble_first && task.group_rows == 1 && task.group_cols == group &&
         task.pitch - task.cols < 2 && task.values && task.codes;
}

void encode_plain_fp4(const Task& task, cudaStream_t stream) {
  with_chunks<16>(task, [&](auto d, auto is_nvfp4, auto flat, unsigned blocks, auto chunks) {
    encode_kernel<d(), is_nvfp4(), flat()><<<blocks, kThreads, 0, stream>>>(task, chunks);
  });
}

void decode_plain_fp4(const Task& task, cudaStream_t stream) {
  with_chunks<8>(task, [&](auto d, auto is_nvfp4, auto flat, unsigned blocks, auto chunks) {
    decode_kernel<d(), is_nvfp4(), flat()><<<blocks, kThreads, 0, stream>>>(task, chunks);
  });
}

}  // namespace fp8conv::cuda
