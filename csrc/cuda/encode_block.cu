// Quantizes groups that one block can hold in shared memory, such as rows and 128x128. Registers
// could hold them too, but then too few blocks would fit to overlap loading with arithmetic.
#include <cuda_pipeline_primitives.h>

#include "launch.cuh"

namespace fp8conv::cuda {
namespace {

constexpr int kMaxGroupBytes = 96 << 10;  // What every GPU from Ampere on lets a block have.

int64_t group_bytes(const Task& task) {
  return task.group_rows * ceil_div(task.group_cols, 16) * 16 * size_of(task.dtype);
}

// Copies a group's chunks of 16 values to shared memory, in pieces of 16 bytes. Afterwards a thread
// may read every piece whose number is its own, modulo the size of the block.
template <Dtype D>
DEVICE void hold(const Task& task, const IndexDivider& per_row, int top, int left, int width,
                 int chunks, uint4* held) {
  constexpr int kPieces = size_of(D), kPerPiece = 16 / kPieces;
  using Piece = Values<D, kPerPiece>;
#pragma unroll 1
  for (int i = threadIdx.x; i < chunks * kPieces; i += blockDim.x) {
    const int down = per_row.quotient(i / kPieces),
              col = i * kPerPiece - down * per_row.divisor * 16;
    const auto* from = Piece::address(task, top + down, left + col);
    if (Piece::whole(from, width - col)) {
      __pipeline_memcpy_async(held + i, from, 16);
    } else {
      Piece piece;
      piece.load(from, width - col, is_inner(task, top + down));
      held[i] = reinterpret<uint4>(piece);
    }
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

// The same for rows that must be shifted in registers, which costs less for a whole chunk at once.
// It does not prefetch, as that slows 128x128 groups more than it helps rows.
template <Dtype D>
DEVICE void hold_unaligned(const Task& task, const IndexDivider& per_row, int top, int left,
                           int width, int chunks, uint4* held) {
  using Chunk = Values<D, 16>;
#pragma unroll 1
  for (int i = threadIdx.x; i < chunks; i += blockDim.x) {
    const int down = per_row.quotient(i), col = (i - down * per_row.divisor) * 16;
    Chunk chunk;
    chunk.load(Chunk::address(task, top + down, left + col), width - col,
               is_inner(task, top + down));
#pragma unroll
    for (int piece = 0; piece < size_of(D); ++piece)
      held[i * size_of(D) + piece] = chunk.piece(piece);
  }
  __syncthreads();
}

template <Dtype D, Element E, bool kMeasure>
__global__ void __launch_bounds__(2 * kThreads, kMeasure ? 2 : 3)
    block_kernel(const Task task, const IndexDivider grid_cols, const IndexDivider per_row,
                 const uint32_t groups) {
  constexpr int kPieces = size_of(D), kPerPiece = 16 / kPieces;  // A chunk is 16 values.
  using Piece = Values<D, kPerPiece>;
  extern __shared__ uint4 held[];
  __shared__ uint32_t maxima[2 * kThreads / 32];

  Tally tally;
  for (uint32_t group = blockIdx.x; group < groups; group += gridDim.x) {
    const int grid_row = grid_cols.quotient(group), grid_col = group - grid_row * grid_cols.divisor;
    const int top = grid_row * int(task.group_rows), left = grid_col * int(task.group_cols);
    const int chunks = min(int(task.group_rows), int(task.rows) - top) * per_row.divisor;
    const int width = min(int(task.group_cols), int(task.cols) - left);

    if (Piece::has_unaligned_rows(task))
      hold_unaligned<D>(task, per_row, top, left, width, chunks, held);
    else
      hold<D>(task, per_row, top, left, width, chunks, held);

    Piece largest{};
#pragma unroll 4
    for (int i = threadIdx.x; i < chunks * kPieces; i += blockDim.x)
      largest.raise(reinterpret<Piece>(held[i]));
    const int lane = threadIdx.x % 32;
    const uint32_t warp_amax = __reduce_max_sync(kWarp, largest.amax());
    if (lane == 0) maxima[threadIdx.x / 32] = warp_amax;
    __syncthreads();
    const uint32_t amax = __reduce_max_sync(kWarp, lane < blockDim.x / 32 ? maxima[lane] : 0);
    const float scale = choose_scale(amax, CodeType<E>::kMax, task.format, tally.flags);
    if (threadIdx.x == 0) store_scale(task, grid_row, grid_col, scale);

    const Encoder encoder(amax, scale, task.format);
    const int padded_width = min(int(task.group_cols), int(task.pitch) - left);
#pragma unroll 1
    for (int i = threadIdx.x; task.codes && i < chunks; i += blockDim.x) {
      struct {
        uint4 pieces[kPieces];
      } chunk;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) chunk.pieces[piece] = held[i * kPieces + piece];
      const int down = per_row.quotient(i), col = (i - down * per_row.divisor) * 16;
      encoder.encode<E, kMeasure>(reinterpret<Values<D, 16>>(chunk), task.format, tally)
          .write(task, top + down, left + col, padded_width - col);
    }
    if (group + gridDim.x < groups) __syncthreads();
  }
  tally.publish(task.report, kMeasure);
}

}  // namespace

bool fits_block(const Task& task) {
  return bits_of(task.format.element) == 8 && task.group_cols >= 16 &&
         group_bytes(task) <= kMaxGroupBytes;
}

void encode_block(const Task& task, cudaStream_t stream) {
  const IndexDivider per_row(ceil_div(task.group_cols, 16)), grid_cols(task.grid_cols);
  const int bytes = int(group_bytes(task));
  // Measuring takes more registers, so large groups then get fewer threads and more blocks fit.
  const int per_thread = task.measure && bytes > 32 << 10 ? 256 : 128;
  const unsigned threads = std::min<unsigned>(ceil_div(bytes, 32 * per_thread) * 32, 2 * kThreads);
  const uint32_t groups = checked_count(task.grid_rows * task.grid_cols);
  with_8_bit_types_and_measure(task, [&](auto d, auto e, auto measure) {
    const auto kernel = block_kernel<d(), e(), measure()>;
    if (bytes > 40 << 10)
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxGroupBytes);
    kernel<<<blocks_for(groups, task.measure), threads, bytes, stream>>>(task, grid_cols, per_row,
                                                                         groups);
  });
}

}  // namespace fp8conv::cuda
