// Decode attention: few rows, and keys from a handful to a whole context. One launch, whatever the lengths.
//
// A column is one tile of rows of one KV head, in every sequence. A block works in one column.
//
// Where no sequence can be long, a block takes a whole sequence. Otherwise the grid is one wave of workers. Each lays
// the batch's keys end to end and takes an equal share, so one long sequence among short ones costs only its keys, and
// the host needs to know no lengths. Only a worker's first and last sequences can be shared with others, so scratch
// memory depends on the GPU and not on the cache.

#include "attention/decode/block.cuh"
#include "attention/kernels.cuh"
#include "common/counters.h"

namespace pyops {
namespace {

constexpr int kMaxShortKeys = 512;
constexpr int kUnitKeys = 128;     // the grain in which workers share keys
constexpr int kMinShareUnits = 2;  // below this, merging costs more than sharing saves

struct Schedule {
  FastDivmod num_columns;
  FastDivmod num_kv_heads;
  FastDivmod column_blocks;  // in a column
  int max_q_len;
  int pipeline_bytes;
  void* partials;      // [columns][2 * workers][rows] of SoftmaxState
  uint32_t* counters;  // [columns][workers]
};

template <typename Shape>
struct DecodeTileScheduler {
  const AttentionParams& p;
  const Schedule& schedule;
  const int index = schedule.num_columns.quotient(blockIdx.x);
  const int column = schedule.num_columns.remainder(blockIdx.x);
  const int kv_head = schedule.num_kv_heads.remainder(column);
  const int first_row = schedule.num_kv_heads.quotient(column) * Shape::kRows;

  PYOPS_DEVICE bool serves_whole_call() const { return schedule.max_q_len == p.max_q_len; }

  PYOPS_DEVICE Tile tile_of(const Sequence& sequence) const {
    Tile tile(p, sequence, kv_head, first_row, Shape::kRows);
    if (sequence.q_len > schedule.max_q_len) tile.num_rows = 0;
    return tile;
  }

  // A sequence with more queries than the caller promised gets NaN, not whatever the output held.
  PYOPS_DEVICE void poison_if_too_long(const Sequence& sequence) const {
    if (sequence.q_len <= p.max_q_len || !serves_whole_call() || column != 0) return;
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
    const int key_units = max(1, ceil_div<unsigned>(tile.key_end - tile.key_begin, kUnitKeys));
    return {tile, number >= p.batch ? 0 : tile.num_rows > 0 ? key_units : sequence.q_len > p.max_q_len};
  }

  // For the sequence that has the units first..last, when each worker has `share`. Its parts lie from slot
  // 2 * first_block on, short of the next split sequence's, which starts at this one's last worker or later.
  PYOPS_DEVICE Split split_of(unsigned first, unsigned last, unsigned share) const {
    const int first_block = first / share, last_block = last / share;
    const int slot = column * schedule.column_blocks.value + first_block;
    return {.part = index - first_block,
            .num_parts = last_block - first_block + 1,
            .parts = static_cast<SoftmaxState<Shape::kHeadDim>*>(schedule.partials) + slot * 2 * Shape::kRows,
            .counter = schedule.counters + slot};
  }
};

template <typename T, typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    decode_kernel(const __grid_constant__ AttentionParams p, const __grid_constant__ Schedule schedule) {
  const DecodeTileScheduler<Shape> scheduler{p, schedule};
  warm_up(p, p.q.data);
  scheduler.prefetch_queries();
  const SequenceSource source = SequenceSource(p, scheduler.index).settle();
  pdl_wait(), pdl_trigger();

  const Padding padding(p);
  const Sequence sequence(p, source);
  const Tile tile = scheduler.tile_of(sequence);
  if (tile.num_rows > 0) {
    decode_tile<T, Shape, 1>(p, tile, tile.key_begin, tile.key_end, schedule.pipeline_bytes, [] { return Split{}; });
  } else {
    scheduler.poison_if_too_long(sequence);
  }
  scheduler.clear(padding);
}

// An SM has room for kBlocksPerSm blocks: twice its share of the grid, so that the next launch's blocks can wait beside
// these, or else just its share. Anything between would let them start unevenly spread, and stay so.
template <typename T, typename Shape, int kBlocksPerSm>
__global__ void __launch_bounds__(Shape::kThreads, kBlocksPerSm)
    split_kv_decode_kernel(const __grid_constant__ AttentionParams p, const __grid_constant__ Schedule schedule) {
  constexpr int kMergeLoads = Shape::kThreads * kBlocksPerSm > 256 ? 8 : 17;  // by the registers that a thread may have
  static_assert(kUnitKeys % Shape::kStepKeys == 0);
  const DecodeTileScheduler<Shape> scheduler{p, schedule};
  const int lane = threadIdx.x % 32;
  warm_up(p, p.q.data);
  warm_up(schedule, p.q.data);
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
  const int share = max(kMinShareUnits, schedule.column_blocks.quotient(total + schedule.column_blocks.value - 1));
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
    for (int* field : {&tile.q_begin, &tile.first_position, &tile.num_rows, &tile.key_begin, &tile.key_end})
      *field = from_chosen(*field);
    const auto key_at = [&](int unit) { return min(tile.key_begin + (unit - first_unit) * kUnitKeys, tile.key_end); };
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

template <typename T, int kHeadDim, bool kFp8, int kRows>
struct Launcher {
  const AttentionParams& p;
  int max_q_len;
  int num_columns;
  ScratchAllocator& scratch;
  Stream stream;

  template <typename Shape>
  static constexpr int pipeline_bytes(int num_stages) {
    constexpr int kPartialBytes = Shape::kRows * sizeof(SoftmaxState<Shape::kHeadDim>);
    return std::max(num_stages * Shape::kStepBytes, ceil_div(kPartialBytes, kAtomRowBytes) * kAtomRowBytes);
  }

  template <auto kKernel, typename Shape>
  Status run(int column_blocks) const {
    constexpr int kMaxSharedBytes = Shape::kPipelines * pipeline_bytes<Shape>(Shape::kStages);
    static_assert(kMaxSharedBytes + Shape::kRows * sizeof(RowTarget) <= kPortableSharedBytes);
    if (int64_t{column_blocks} * num_columns > INT32_MAX) return cudaErrorInvalidConfiguration;
    const unsigned num_blocks = column_blocks * num_columns;
    const int max_steps = ceil_div(max_visible_keys(p, max_q_len), Shape::kPipelines * Shape::kStepKeys);
    Schedule schedule{.num_columns = FastDivmod(num_columns),
                      .num_kv_heads = FastDivmod(p.cache.num_heads),
                      .column_blocks = FastDivmod(column_blocks),
                      .max_q_len = max_q_len,
                      .pipeline_bytes = pipeline_bytes<Shape>(std::min(Shape::kStages, max_steps))};
    if (Shape::kSplitKv) {
      schedule.partials = scratch.allocate(num_blocks * 2 * Shape::kRows * sizeof(SoftmaxState<Shape::kHeadDim>));
      PYOPS_TRY(find_counters(stream, &schedule.counters));
    }
    return launch_kernel<kKernel, kMaxSharedBytes>(
        {num_blocks, Shape::kThreads, Shape::kPipelines * schedule.pipeline_bytes}, stream, p, schedule);
  }

  template <int kWarps, int kStepKeys, int kStages>
  Status run_unsplit() const {
    using Shape = DecodeShape<kHeadDim, kFp8, kRows, false, kWarps, kStepKeys, kStages>;
    return run<decode_kernel<T, Shape>, Shape>(p.batch);
  }

  template <int kWarps, int kStepKeys, int kStages, int kBlocksPerSm>
  Status run_split_kv(int max_blocks) const {
    using Shape = DecodeShape<kHeadDim, kFp8, kRows, true, kWarps, kStepKeys, kStages>;
    // Memory is the limit, so a few workers fewer cost nothing, and can spare sequences of one length their splits.
    const int most = max_blocks / num_columns;
    int even = most;
    while (p.batch % even != 0 && even % p.batch != 0) --even;
    return run<split_kv_decode_kernel<T, Shape, kBlocksPerSm>, Shape>(even * 8 >= most * 7 ? even : most);
  }
};

// About 64 KB of rings on an SM keep memory busy; more only lengthens its queues. With two blocks on an SM, one loads
// while the other changes sequence. With one, a sequence has half as many parts to merge.
template <typename T, int kHeadDim, bool kFp8, int kRows>
Status launch(const AttentionParams& p, int max_q_len, ScratchAllocator& scratch, Stream stream) {
  const int num_columns = ceil_div(max_q_len * p.group_size.value, kRows) * p.cache.num_heads;
  const int num_sms = std::min(device_attribute<cudaDevAttrMultiProcessorCount>(stream.device), kNumCounters / 2);
  const int max_keys = max_visible_keys(p, max_q_len);
  const bool units_fit = int64_t{p.batch} * (max_keys / kUnitKeys + 1) <= kMaxLength;
  const bool split_kv = max_keys > kMaxShortKeys && num_columns <= num_sms && units_fit;
  const bool few_tiles = int64_t{p.batch} * num_columns * (kRows == 8 ? 1 : 8) <= num_sms;
  const Launcher<T, kHeadDim, kFp8, kRows> launcher{p, max_q_len, num_columns, scratch, stream};

  // The arguments are warps, keys in a step, and stages; then the blocks that an SM has room for.
  if constexpr (kRows == 8) {
    constexpr int kKeys = 2048 / kHeadDim;
    if (!split_kv) return launcher.template run_unsplit<4, kKeys, 2>();
    if constexpr (kFp8) {
      return launcher.template run_split_kv<8, kKeys, 2, 2>(num_sms);  // twice the warps, to widen twice the values
    } else {
      return few_tiles ? launcher.template run_split_kv<4, kKeys, 2, 2>(num_sms)
                       : launcher.template run_split_kv<4, kKeys, 1, 4>(2 * num_sms);
    }
  } else if constexpr (kRows == 32) {
    // 144 keys cover a window of 128: in one step, unless widening needs the registers.
    if (!split_kv) return launcher.template run_unsplit<4, kFp8 ? 48 : 144, kFp8 ? 3 : 1>();
    constexpr int kStages = kFp8 ? 4 : 2;
    if constexpr (kHeadDim == 64) {
      if (!few_tiles) return launcher.template run_split_kv<4, 64, kStages, 4>(2 * num_sms);
    }
    return launcher.template run_split_kv<4, 8192 / kHeadDim, kStages, 2>(num_sms);
  } else {
    if (!split_kv) return launch<T, kHeadDim, kFp8, 32>(p, max_q_len, scratch, stream);
    return launcher.template run_split_kv<4, 128, 2, 2>(few_tiles ? num_sms : 2 * num_sms);
  }
}

}  // namespace

Status launch_decode(const AttentionParams& params, int max_q_len, ScratchAllocator& scratch, Stream stream) {
  return visit_head_type(params.dtype, params.cache.head_dim, [&]<typename T>(T, auto head_dim) {
    return visit_bool(params.cache.is_fp8, [&](auto is_fp8) {
      const int max_rows = max_q_len * params.group_size.value;
      if (max_rows <= 8) return launch<T, head_dim, is_fp8, 8>(params, max_q_len, scratch, stream);
      if constexpr (head_dim == 64) {
        if (max_rows > 32) return launch<T, head_dim, is_fp8, 64>(params, max_q_len, scratch, stream);
      }
      return launch<T, head_dim, is_fp8, 32>(params, max_q_len, scratch, stream);
    });
  });
}

}  // namespace pyops
