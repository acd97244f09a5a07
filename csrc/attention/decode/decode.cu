// Decode attention: out = softmax(scale * Q K^T, sink) V for few rows, on keys from a handful to a whole context.
//
// A head tile is one tile of rows of one KV head, in every sequence, and a block stays in one. Its warps divide the
// keys or the rows (warp.cuh), and merge their softmax states at the end (block.cuh).
//
// Where no sequence can be long, a block takes a whole sequence. Otherwise, under split-KV, the grid is one wave. Each
// block lays the batch's keys end to end, in units of kUnitKeys, and takes an equal share, as in stream-K. So one long
// sequence among short ones costs only its keys, and the host needs to know no lengths. Only a block's first and last
// sequences can be shared with others, so scratch memory depends on the GPU and not on the cache.

#include "attention/decode/block.cuh"
#include "attention/kernels.cuh"
#include "common/counters.h"

namespace pyops {
namespace {

constexpr int kMinShareUnits = 2;  // below this, merging costs more than sharing saves

struct Schedule {
  FastDivmod num_head_tiles;
  FastDivmod num_kv_heads;
  FastDivmod blocks_per_tile;
  int max_q_len;
  int pipeline_bytes;
  bool prefetches;
  void* states;        // [num_head_tiles][2 * blocks_per_tile][rows] of SoftmaxState
  uint32_t* counters;  // [num_head_tiles][blocks_per_tile]
};

template <typename Shape>
struct DecodeTileScheduler {
  const AttentionParams& p;
  const Schedule& schedule;
  const int index = schedule.num_head_tiles.quotient(blockIdx.x);  // among its head tile's blocks
  const int head_tile = schedule.num_head_tiles.remainder(blockIdx.x);
  const int kv_head = schedule.num_kv_heads.remainder(head_tile);
  const int first_row = schedule.num_kv_heads.quotient(head_tile) * Shape::kRows;

  PYOPS_DEVICE bool serves_whole_call() const { return schedule.max_q_len == p.max_q_len; }

  PYOPS_DEVICE Tile tile_of(const Sequence& sequence) const {
    Tile tile(p, sequence, kv_head, first_row, Shape::kRows);
    if (sequence.q_len > schedule.max_q_len) tile.num_rows = 0;
    return tile;
  }

  // A sequence with more queries than the caller promised gets NaN, not whatever the output held.
  PYOPS_DEVICE void poison_if_too_long(const Sequence& sequence) const {
    if (sequence.q_len <= p.max_q_len || !serves_whole_call() || head_tile != 0) return;
    fill_tokens<Shape::kHeadDim>(p, sequence.q_begin, sequence.q_begin + sequence.q_len, ~0u, NAN, threadIdx.x,
                                 Shape::kThreads);
  }

  PYOPS_DEVICE void clear(const Padding& padding) const {
    if (serves_whole_call()) padding.clear<Shape::kHeadDim>(p, Shape::kThreads);
  }

  // Where sequence `index` has its queries if all before it have as many as they may.
  PYOPS_DEVICE void prefetch_queries() const {
    constexpr int kPerRow = Shape::kHeadDim / 32;
    const int row = first_row + threadIdx.x / kPerRow, token = p.group_size.quotient(row);
    const int64_t packed_token = token + (p.q_offsets ? int64_t{index} * p.max_q_len : 0);
    if (row >= first_row + Shape::kRows || token >= p.max_q_len || packed_token >= p.num_tokens) return;
    const int head = kv_head * p.group_size.value + p.group_size.remainder(row);
    prefetch_l2(p.q.at(index, packed_token, head) + threadIdx.x % kPerRow * 64);
  }

  // A small batch waits on a chain of latencies, so each thread asks L2 for one of the newest keys, and its value.
  // Before pdl_wait() the length and the page are only guesses.
  PYOPS_DEVICE void prefetch_keys() const {
    if (!schedule.prefetches) return;
    const auto guess = [](const char* address) { return load_early(reinterpret_cast<const int*>(address)); };
    const int sequence = index % p.batch, age = index / p.batch * Shape::kThreads + threadIdx.x;
    const int key = clamp(guess(p.kv_ends.at(sequence)), 0, p.kv_capacity) - 1 - age;
    if (key < 0 || age >= p.window) return;
    const uint32_t page = guess(table_entry(p, sequence, key)), slot = p.cache.page_size.remainder(key);
    if (page >= p.cache.num_pages) return;
    for (int byte = 0; byte < Shape::kHeadDim * (Shape::kFp8 ? 1 : 2); byte += 64)
      prefetch_l2(p.cache.k.at(page, slot, kv_head) + byte), prefetch_l2(p.cache.v.at(page, slot, kv_head) + byte);
  }

  // A sequence as one lane sees it, while its warp looks through the batch.
  struct Candidate {
    Tile tile;
    int units;  // at least one for a tile with no keys, which has zeros to write, or for one too long, which has NaN
  };

  PYOPS_DEVICE SequenceSource source_of(int number) const { return {p, min(number, p.batch - 1)}; }

  PYOPS_DEVICE Candidate candidate(int number) const { return candidate(number, source_of(number)); }
  PYOPS_DEVICE Candidate candidate(int number, const SequenceSource& source) const {
    const Sequence sequence(p, source);
    const Tile tile = tile_of(sequence);
    const int key_units = max(1, ceil_div<unsigned>(tile.keys.end - tile.keys.begin, kUnitKeys));
    return {tile, number >= p.batch ? 0 : tile.num_rows > 0 ? key_units : sequence.q_len > p.max_q_len};
  }

  // For the sequence that has the units first..last, when each block has `share`. Its states lie from slot
  // 2 * first_block on, short of the next split sequence's, which starts at this one's last block or later.
  PYOPS_DEVICE DecodeSplit split_of(unsigned first, unsigned last, unsigned share) const {
    const int first_block = first / share, last_block = last / share;
    const int slot = head_tile * schedule.blocks_per_tile.value + first_block;
    return {.index = index - first_block,
            .num_splits = last_block - first_block + 1,
            .states = static_cast<SoftmaxState<Shape::kHeadDim>*>(schedule.states) + slot * 2 * Shape::kRows,
            .counter = schedule.counters + slot};
  }
};

template <typename T, typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    decode_kernel(const __grid_constant__ AttentionParams p, const __grid_constant__ Schedule schedule) {
  const DecodeTileScheduler<Shape> scheduler{p, schedule};
  warm_up(p, p.q.data);
  scheduler.prefetch_queries(), scheduler.prefetch_keys();
  const SequenceSource source = SequenceSource(p, scheduler.index).settle();
  pdl_wait(), pdl_trigger();

  const Padding padding(p);
  const Sequence sequence(p, source);
  Tile tile = scheduler.tile_of(sequence);
  if (DecodeWarp<T, Shape>::has_tree(p)) tile.span_tree(p, sequence);
  if (tile.num_rows > 0) {
    decode_tile<T, Shape, 1>(p, tile, tile.keys.begin, tile.keys.end, schedule.pipeline_bytes,
                             [] { return DecodeSplit{}; });
  } else {
    scheduler.poison_if_too_long(sequence);
  }
  scheduler.clear(padding);
}

template <typename T, typename Shape, int kOccupancy>
__global__ void __launch_bounds__(Shape::kThreads, kOccupancy)
    split_kv_decode_kernel(const __grid_constant__ AttentionParams p, const __grid_constant__ Schedule schedule) {
  constexpr int kMergeLoads = Shape::kThreads * kOccupancy > 256 ? 8 : 17;  // by the registers that a thread may have
  static_assert(kUnitKeys % Shape::kStepKeys == 0);
  const DecodeTileScheduler<Shape> scheduler{p, schedule};
  const int lane = threadIdx.x % 32;
  warm_up(p, p.q.data);
  warm_up(schedule, p.q.data);
  scheduler.prefetch_keys();
  const SequenceSource first_source = scheduler.source_of(lane).settle();
  pdl_wait(), pdl_trigger();

  // Every warp works out the same schedule, 32 sequences at a time, which spares a barrier.
  const Padding padding(p);
  auto own = scheduler.candidate(lane, first_source);
  int total = own.units;
#pragma unroll 2
  for (int next = 32; next < p.batch; next += 32) total += scheduler.candidate(next + lane).units;
  scheduler.clear(padding);
  total = __reduce_add_sync(kAllLanes, total);
  const int share = max(kMinShareUnits, schedule.blocks_per_tile.quotient(total + schedule.blocks_per_tile.value - 1));
  const int begin = scheduler.index * share, end = min(begin + share, total);
  if (begin >= end) return;

  // The lanes hold the sequences from `next`, and `passed` counts the units before those.
  for (int next = 0, passed = 0; next < p.batch; own = scheduler.candidate(next + lane)) {
    const int own_end = warp_inclusive_sum(own.units);
    const unsigned in_share = __ballot_sync(kAllLanes, own.units > 0 && passed + own_end > begin);
    const int chosen = in_share ? __ffs(in_share) - 1 : 31;
    const auto from_chosen = [&](int value) { return __shfl_sync(kAllLanes, value, chosen); };
    passed += from_chosen(own_end);
    next += chosen + 1;
    if (!in_share) continue;

    const int first_unit = passed - from_chosen(own.units);
    Tile tile = own.tile;
    tile.sequence = next - 1;
    for (int* field : {&tile.q_begin, &tile.first_position, &tile.num_rows, &tile.keys.begin, &tile.keys.end})
      *field = from_chosen(*field);
    const auto key_at = [&](int unit) { return min(tile.keys.begin + (unit - first_unit) * kUnitKeys, tile.keys.end); };
    if (tile.num_rows > 0) {
      decode_tile<T, Shape, kMergeLoads>(p, tile, key_at(max(begin, first_unit)), key_at(min(end, passed)),
                                         schedule.pipeline_bytes,
                                         [&] { return scheduler.split_of(first_unit, passed - 1, share); });
    } else {
      scheduler.poison_if_too_long(Sequence(p, tile.sequence));
    }
    if (passed >= end) return;
    __syncthreads();  // shared memory is free again
  }
}

// Goes through all that decode_tiling() can give, and launches the instance that the config has.
template <typename T, int kHeadDim, bool kFp8, int kIndex = 0>
Status launch(const AttentionParams& p, const DecodeConfig& config, Stream stream) {
  constexpr int kRows[] = {8, 32, 64};
  constexpr DecodeTiling k = decode_tiling(kHeadDim, kFp8, kRows[kIndex / 3], SplitKv{kIndex % 3});
  if constexpr (kIndex < 8) {
    if (config.tiling != k) return launch<T, kHeadDim, kFp8, kIndex + 1>(p, config, stream);
  }
  using Shape = DecodeShape<kHeadDim, kFp8, k.rows, k.blocks_per_sm != 0, k.warps, k.step_keys, k.stages>;
  constexpr int kStateBytes = k.rows * sizeof(SoftmaxState<kHeadDim>);
  constexpr int kMinPipelineBytes = ceil_div(kStateBytes, kAtomRowBytes) * kAtomRowBytes;
  constexpr int kMaxSharedBytes = Shape::kPipelines * std::max(k.stages * Shape::kStepBytes, kMinPipelineBytes);
  static_assert(kMaxSharedBytes + k.rows * (sizeof(RowTarget) + sizeof(TreeNode)) <= kPortableSharedBytes);

  if (int64_t{config.blocks_per_tile} * config.num_head_tiles > INT32_MAX) return cudaErrorInvalidConfiguration;
  const unsigned num_blocks = config.blocks_per_tile * config.num_head_tiles;
  const int stages = std::min(k.stages, ceil_div(config.max_keys, Shape::kPipelines * k.step_keys));
  Schedule schedule{.num_head_tiles = FastDivmod(config.num_head_tiles),
                    .num_kv_heads = FastDivmod(p.cache.num_heads),
                    .blocks_per_tile = FastDivmod(config.blocks_per_tile),
                    .max_q_len = config.max_q_len,
                    .pipeline_bytes = std::max(stages * Shape::kStepBytes, kMinPipelineBytes),
                    .prefetches = config.prefetches};
  const LaunchShape shape{num_blocks, Shape::kThreads, Shape::kPipelines * schedule.pipeline_bytes};
  if constexpr (Shape::kSplitKv) {
    schedule.states = stream.scratch<SoftmaxState<kHeadDim>>(size_t{num_blocks} * 2 * k.rows);
    PYOPS_TRY(find_counters(stream, &schedule.counters));
    return launch_kernel<split_kv_decode_kernel<T, Shape, k.occupancy>, kMaxSharedBytes>(shape, stream, p, schedule);
  } else {
    return launch_kernel<decode_kernel<T, Shape>, kMaxSharedBytes>(shape, stream, p, schedule);
  }
}

}  // namespace

Status launch_decode(const AttentionParams& p, const DecodeConfig& config, Stream stream) {
  return visit_head_type(
      p, [&]<typename T>(T, auto head_dim, auto is_fp8) { return launch<T, head_dim, is_fp8>(p, config, stream); });
}

}  // namespace pyops
