// Quantizes groups that a few lanes of one warp can hold: MX, NVFP4, 1x128 and short rows. It also
// takes the transpose of a matrix, and any matrix whose scales are stored already.
#include "../nvfp4.h"
#include "launch.cuh"

namespace fp8conv::cuda {
namespace {

// The lanes, 16 columns each, that hold one group.
int lanes_for(const Task& task) {
  int lanes = 1;
  while (lanes < 64 && lanes * 16 < task.group_cols) lanes *= 2;
  return lanes;
}

// Whole warps call this, with zeros for chunks that lie outside the matrix.
template <Element E, bool kMeasure, Dtype D>
DEVICE void encode_among(int lanes, const Values<D, 16>& values, const Task& task,
                         const Chunks<16>& chunks, int row, int col, Tally& tally) {
  const uint32_t own = values.amax();
  uint32_t amax = max(own, __shfl_xor_sync(kWarp, own, lanes > 1 ? 1 : 0));
#pragma unroll 1
  for (int step = 2; step < lanes; step *= 2) amax = max(amax, __shfl_xor_sync(kWarp, amax, step));
  if (row >= int(task.rows) || col >= int(task.pitch)) return;

  float scale = 1;
  if (task.finds_scales()) {
    scale = choose_scale(amax, CodeType<E>::kMax, task.format, tally.flags);
    if ((threadIdx.x & (lanes - 1)) == 0)
      store_scale(task, row, chunks.group_cols.quotient(col), scale);
  } else if (col < int(task.cols)) {
    scale = chunks.scale<E>(task, row, col, tally.flags);
  }
  if (task.codes)
    Encoder(own, scale, task.format)
        .encode<E, kMeasure>(values, task.format, tally)
        .write(task, row, col, int(task.pitch) - col);
}

// A thread holds a whole group, so it needs no other.
template <bool kMeasure, Dtype D>
DEVICE void encode_nvfp4(const Values<D, 16>& values, const Task& task, float global, int row,
                         int col, Tally& tally) {
  if (row >= int(task.rows)) return;
  const uint32_t amax = values.amax(), nearest = nvfp4::nearest_scale(amax, global, task.format);
  tally.flags |= nvfp4::flags_for(amax, global);
  uint32_t best = nearest;
  if (task.format.search) {
    const float reciprocal = 1 / global;
    float sizes[16], least_error = from_bits(kInfinity);
#pragma unroll
    for (int i = 0; i < 16; ++i) sizes[i] = fabsf(values[i]) * reciprocal;
#pragma unroll 1
    for (int distance = nvfp4::kSearchFirst; distance <= nvfp4::kSearchLast; ++distance)
      nvfp4::try_scale([&](int i) { return sizes[i]; }, nearest, distance, task.format, best,
                       least_error);
  }
  const float scale = nvfp4::store_scale(task, row, unsigned(col) / 16, best, global);
  if (task.codes)
    Encoder(amax, scale, task.format)
        .encode<Element::e2m1, kMeasure>(values, task.format, tally)
        .write(task, row, col, int(task.pitch) - col);
}

constexpr int kChunks = 2;  // Per thread, loaded together to keep memory busy.

// Calls f(values, row, col) for each of this thread's chunks.
template <Dtype D, class F>
DEVICE void for_each_chunk(const Task& task, const Chunks<16>& chunks, F&& f) {
  for (uint32_t first = blockIdx.x * kThreads * kChunks; first < chunks.count;
       first += gridDim.x * kThreads * kChunks) {
    Values<D, 16> values[kChunks];
    int row[kChunks], col[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      chunks.locate(first + i * kThreads + threadIdx.x, row[i], col[i]);
    if (values->has_unaligned_rows(task)) {
#pragma unroll
      for (int i = 1; i < kChunks; ++i) values->ask_for(task, row[i], col[i]);
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i) values[i].read(task, row[i], col[i]);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) f(values[i], row[i], col[i]);
  }
}

template <Dtype D, Element E, bool kMeasure>
__global__ void __launch_bounds__(kThreads, 4)
    warp_kernel(const Task task, const Chunks<16> chunks, const int lanes) {
  Tally tally;
  for_each_chunk<D>(task, chunks, [&](const Values<D, 16>& values, int row, int col) {
    encode_among<E, kMeasure>(lanes, values, task, chunks, row, col, tally);
  });
  tally.publish(task.report, kMeasure);
}

template <Dtype D, bool kMeasure>
__global__ void __launch_bounds__(kThreads, 4)
    nvfp4_kernel(const Task task, const Chunks<16> chunks) {
  Tally tally;
  const float global = *task.global_scale;
  for_each_chunk<D>(task, chunks, [&](const Values<D, 16>& values, int row, int col) {
    encode_nvfp4<kMeasure>(values, task, global, row, col, tally);
  });
  tally.publish(task.report, kMeasure);
}

// A block moves 128 rows of 256 bytes through shared memory, so that both its reads and its writes
// are whole cache lines. The 16-byte pieces of a row are permuted to spread a column over the
// banks.
constexpr int kTileRows = 128, kTileBytes = 256;

struct Direction {
  Task task;
  Chunks<16> chunks;
};

template <Dtype D, Element E, bool kMeasure>
__global__ void __launch_bounds__(kThreads, kMeasure ? 2 : 4)
    transposed_kernel(const Direction down, const Direction along, const bool both,
                      const IndexDivider tiles_across, const uint32_t tiles) {
  using Bits = typename FloatType<D>::Bits;
  constexpr int kTileCols = kTileBytes / sizeof(Bits), kAcross = kTileCols / 16;
  constexpr int kRounds = kTileRows * kAcross / kThreads, kPieces = sizeof(Bits);
  __shared__ uint4 tile[kTileRows][kTileBytes / 16];

  Tally tally, tally_along;
  for (uint32_t index = blockIdx.x; index < tiles; index += gridDim.x) {
    const int tile_row = tiles_across.quotient(index), top = tile_row * kTileRows;
    const int left = (index - tile_row * tiles_across.divisor) * kTileCols;

    Values<D, 16> values[kRounds];
    if (values->has_unaligned_rows(along.task)) {
#pragma unroll
      for (int i = 1; i < kRounds; ++i) {
        const int chunk = i * kThreads + threadIdx.x;
        values->ask_for(along.task, top + chunk / kAcross, left + chunk % kAcross * 16);
      }
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int chunk = i * kThreads + threadIdx.x;
      values[i].read(along.task, top + chunk / kAcross, left + chunk % kAcross * 16);
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int chunk = i * kThreads + threadIdx.x, row = chunk / kAcross;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece)
        tile[row][(chunk % kAcross * kPieces + piece) ^ row / 16] = values[i].piece(piece);
    }
    __syncthreads();

#pragma unroll 1
    for (int chunk = threadIdx.x; chunk < kTileRows * kAcross; chunk += kThreads) {
      constexpr int kPerPiece = 16 / sizeof(Bits);
      const int part = chunk % 8, col = chunk / 8;
      const Bits* at = reinterpret_cast<const Bits*>(&tile[part * 16][col / kPerPiece ^ part]);
      Values<D, 16> x;
#pragma unroll
      for (int i = 0; i < 16; ++i) x.put(i, at[i * kTileCols + col % kPerPiece]);
      encode_among<E, kMeasure>(2, x, down.task, down.chunks, left + col, top + part * 16, tally);
      if (!both) continue;

      const int row = chunk / kAcross, start = chunk % kAcross;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const uint4 v = tile[row][(start * kPieces + piece) ^ row / 16];
        uint32_t* w = x.words + 4 * piece;
        w[0] = v.x, w[1] = v.y, w[2] = v.z, w[3] = v.w;
      }
      encode_among<E, kMeasure>(2, x, along.task, along.chunks, top + row, left + start * 16,
                                tally_along);
    }
    __syncthreads();
  }
  tally.publish(down.task.report, kMeasure);
  if (both) {
    __syncthreads();
    tally_along.publish(along.task.report, kMeasure);
  }
}

}  // namespace

bool fits_warp(const Task& task) {
  const int lanes = lanes_for(task);
  return task.group_rows == 1 && lanes <= 32 &&
         (task.grid_cols == 1 || lanes * 16 == task.group_cols);
}

void encode_warp(const Task& task, cudaStream_t stream) {
  const int lanes = task.finds_scales() ? lanes_for(task) : 1;
  const Chunks<16> chunks(task, ceil_div(task.pitch, 16 * lanes) * lanes);
  const unsigned blocks = blocks_for(ceil_div(chunks.count, kThreads * kChunks), task.measure);
  with_types_and_measure(task, [&](auto d, auto e, auto measure) {
    if (task.format.scale == ScaleType::e4m3 && task.finds_scales())
      nvfp4_kernel<d(), measure()><<<blocks, kThreads, 0, stream>>>(task, chunks);
    else
      warp_kernel<d(), e(), measure()><<<blocks, kThreads, 0, stream>>>(task, chunks, lanes);
  });
}

void encode_transposed(const Task& columns, const Task* rows, cudaStream_t stream) {
  Task source = rows ? *rows : columns;
  if (!rows) {
    source.rows = columns.cols;
    source.cols = source.pitch = columns.rows;
  }
  const IndexDivider across(ceil_div(source.pitch * size_of(columns.dtype), kTileBytes));
  const uint32_t tiles = checked_count(across.divisor * ceil_div(columns.pitch, kTileRows));
  const Direction down{columns, {columns, 1}}, along{source, {source, 1}};
  with_8_bit_types_and_measure(columns, [&](auto d, auto e, auto measure) {
    transposed_kernel<d(), e(), measure()>
        <<<blocks_for(tiles, columns.measure), kThreads, 0, stream>>>(down, along, rows != nullptr,
                                                                      across, tiles);
  });
}

}  // namespace fp8conv::cuda
