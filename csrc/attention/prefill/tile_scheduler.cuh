// Divides a prefill among a persistent grid, by the lengths that the batch turns out to hold.
//
// A tile with too many keys for one block's share is cut into splits. Tiles and splits are numbered in three ranks, so
// that small ones fill the end, and blocks draw the numbers from a counter:
//
//   | sequences with long tiles, split or not | others of several tiles | others of one tile |
//
// Within a rank, later sequences and later rows come first. KV heads vary fastest and splits slowest, so that blocks
// which run together read the same memory. A block's numbers only rise, so it walks the batch once for each rank.
#pragma once

#include "attention/kernels.cuh"
#include "attention/prefill/split.cuh"
#include "common/counters.h"

namespace pyops {

struct PrefillSchedule {
  FastDivmod num_kv_heads;
  PrefillConfig config;
  int decoded_q_len;  // sequences of at most this many queries are left out
  SplitMemory memory;
};

// Launches either prefill kernel, whose shared memory is an S.
template <auto kKernel, typename S, int kThreads>
Status launch_persistent(const AttentionParams& p, const AttentionConfig& config, Stream stream) {
  const PrefillConfig& c = config.prefill;
  PrefillSchedule schedule{FastDivmod(p.cache.num_heads), c, config.decode.max_q_len};
  const size_t of_splits = c.saved_per_head * p.cache.num_heads,
               of_blocks = c.has_segments ? c.num_blocks * c.rows / 8 : 0;
  if (of_splits + of_blocks > 0) {
    auto* states = stream.scratch<SavedRows<S::kHeadDim>>(of_splits + of_blocks);
    schedule.memory = {.states = states, .own_states = states + of_splits};
  }
  PYOPS_TRY(find_counters(stream, &schedule.memory.counters));
  const LaunchShape shape{static_cast<unsigned>(c.num_blocks), kThreads, sizeof(S)};
  return launch_kernel<kKernel, sizeof(S)>(shape, stream, p, schedule);
}

// What a block does next: a tile's rows, on some of its keys.
struct Work {
  Tile tile;      // no rows at the end
  KeyRange keys;  // steps start here, which under batch invariance may be before the tile's first key
  Split split;
};

// All of a warp's lanes work out the value. Control flow that stays uniform lets the compiler use uniform registers.
template <typename V>
PYOPS_DEVICE void store_once(V& target, const V& value) {
  if (lane_id() == 0) target = value;
}

// It lives in shared memory, and one whole warp calls it. Without kSplits it knows neither splits nor segments.
template <int kHeadDim, int kRows, int kKeys, bool kSplits = true>
class PrefillTileScheduler {
  static constexpr int kSegment = ceil_div(kSegmentKeys, kKeys) * kKeys;

 public:
  static constexpr int kWorks = 4;

  PYOPS_DEVICE void init(const AttentionParams& p, const PrefillSchedule& s) {
    Cursor cursor{.split_keys = 2 * kMaxLength, .rank = 1, .remaining = p.batch};
    if (kSplits && s.config.saved_per_head > 0) {
      float total = 0;
      int longest = 0;
#pragma unroll 2
      for (int first = 0; first < p.batch; first += 32) {
        const Demand demand(p, s, Sequence(p, min(first + lane_id(), p.batch - 1)));
        total += first + lane_id() < p.batch ? static_cast<float>(demand.tiles) * demand.keys : 0;
        longest = max(longest, demand.keys);
      }
      longest = __reduce_max_sync(kAllLanes, longest);
      cursor.split_keys =
          choose_split_keys(uniform(warp_reduce_sum<32>(total)) * p.cache.num_heads, longest, gridDim.x);
      if (longest > cursor.split_keys / 2) cursor.rank = 0;
    }
    if (lane_id() == 0) cursor_ = cursor, works_[kWorks - 1].split.continues = false;
    __syncwarp();
  }

  // Once in each work, along with its last step: late, so that blocks which are free sooner come first, yet soon enough
  // to hide the latency.
  static PYOPS_DEVICE void draw(const PrefillSchedule& s, const Work& work, int& ticket) {
    if (lane_id() == 0 && !work.split.continues) ticket = atom_inc(s.memory.counters, INT32_MAX);
  }

  // Finds the block's work number `count`. Tickets count from the end of the first wave, so a block's first is
  // blockIdx.x - gridDim.x. It keeps a ticket for as long as the work continues.
  PYOPS_DEVICE void find(const AttentionParams& p, const PrefillSchedule& s, int ticket, unsigned count) {
    const int index = gridDim.x + uniform(ticket);
    bool exists = true;
    while (exists && s.num_kv_heads.quotient(index) >= cursor_.numbers) exists = advance(p, s);
    const int lane = settled(threadIdx.x) % 32, number = s.num_kv_heads.quotient(settled(index));
    Work& work = works_[count % kWorks];
    if (exists) {
      const Entry& entry = entries_[__popc(__ballot_sync(kAllLanes, entries_[lane].end_number <= number))];
      const Split& last = works_[(count - 1) % kWorks].split;
      describe(p, s, entry, entry.end_number - 1 - number, index - number * p.cache.num_heads,
               last.continues ? last.index + 1 : 0, work);
    } else {
      store_once(work.tile.num_rows, 0);
      // Each tile or split leads to one draw, so the block with the last ticket can leave the counter at zero.
      if (index == gridDim.x + cursor_.numbers * p.cache.num_heads - 1) store_once(*s.memory.counters, 0u);
    }
  }

  // It stays until the one kWorks later is found.
  PYOPS_DEVICE const Work& work(unsigned count) const { return works_[count % kWorks]; }

 private:
  // What a sequence asks of each KV head.
  struct Demand {
    int rows, tiles;
    int keys;  // at most, of a tile

    PYOPS_DEVICE Demand(const AttentionParams& p, const PrefillSchedule& s, const Sequence& sequence)
        : rows(sequence.q_len > s.decoded_q_len ? sequence.q_len * p.group_size.value : 0),
          tiles(ceil_div<unsigned>(rows, kRows)),
          keys(rows > 0 ? clamp(sequence.kv_end - sequence.kv_begin, 0, p.window + kRows) : 0) {}
  };

  struct Cursor {
    int split_keys;  // the least in a split
    int rank;
    int remaining;  // sequences that this rank has yet to look at
    // Taken so far, in each KV head.
    int numbers;
    int saved;
    int counters;
  };

  struct Entry {
    Sequence sequence;
    int tiles;
    int num_splits;
    int end_number;
    int first_saved;
    int first_counter;
  };

  // Moves on to the next 32 sequences, if there are any.
  PYOPS_DEVICE bool advance(const AttentionParams& p, const PrefillSchedule& s) {
    const bool wraps = cursor_.remaining <= 0;
    const int rank = cursor_.rank + wraps, remaining = wraps ? p.batch : cursor_.remaining;
    if (rank > 1 + s.config.small_tiles_last || remaining == 0) return false;

    const int lane = settled(threadIdx.x) % 32;
    Entry& entry = entries_[lane];
    const Sequence sequence(p, max(remaining - 1 - lane, 0));
    const Demand demand(p, s, sequence);
    const int split_keys = cursor_.split_keys;
    const int own_rank = demand.keys > split_keys / 2 ? 0 : 1 + (s.config.small_tiles_last && demand.tiles == 1);
    const int tiles = lane < remaining && own_rank == rank ? demand.tiles : 0;
    __syncwarp();
    entry.sequence = sequence, entry.tiles = tiles;
    if (lane == 0) cursor_.rank = rank, cursor_.remaining = remaining - 32;

    int num_splits = 1;
    if (const bool is_long = tiles > 0 && demand.keys / 2 >= split_keys; kSplits && __any_sync(kAllLanes, is_long)) {
      num_splits = count_splits(p, s, demand, split_keys);
      // Only segments can outgrow the scratch memory. Their tiles then stay whole, which gives the same bits.
      const int room = s.config.saved_per_head - cursor_.saved;
      const int64_t all = int64_t{ceil_div(demand.rows, 8)} * num_splits;
      const int wanted = is_long && num_splits > 1 && all <= room ? all : 0;
      if (warp_inclusive_sum(wanted) > room || wanted == 0) num_splits = 1;
      entry.first_saved = take(cursor_.saved, num_splits > 1 ? wanted : 0);
      entry.first_counter = take(cursor_.counters, num_splits > 1 ? tiles : 0);
    }
    entry.num_splits = num_splits;
    entry.end_number = take(cursor_.numbers, tiles * num_splits) + tiles * num_splits;
    __syncwarp();
    return true;
  }

  // Each lane takes `count` from a running total, and gets the first of its own.
  static PYOPS_DEVICE int take(int& total, int count) {
    const int end = total + warp_inclusive_sum(count);
    __syncwarp();
    if (lane_id() == 31) total = end;
    __syncwarp();
    return end - count;
  }

  static PYOPS_DEVICE int count_splits(const AttentionParams& p, const PrefillSchedule& s, Demand demand, int least) {
    // A window may start anywhere in a segment.
    if (s.config.has_segments) return ceil_div(demand.keys, kSegment) + (demand.keys > p.window);
    // One block merges them all, which takes as long as three keys for each row of each.
    const float most = 3.f * demand.keys * rcp_approx(min(demand.rows, kRows));
    return min(demand.keys / least, static_cast<int>(most * rsqrtf(most)));
  }

  // `from_end` counts back from the sequence's last number. `run` is the segment, if the tile is not split.
  static PYOPS_DEVICE void describe(const AttentionParams& p, const PrefillSchedule& s, const Entry& entry,
                                    unsigned from_end, int kv_head, int run, Work& work) {
    Split split{};
    int tile_index = from_end;
    if (kSplits && entry.num_splits > 1) {
      tile_index = from_end % entry.tiles, run = entry.num_splits - 1 - from_end / entry.tiles;
      split.first_saved =
          kv_head * s.config.saved_per_head + entry.first_saved + tile_index * entry.num_splits * (kRows / 8);
      split.counter = 1 + (entry.first_counter + tile_index) * p.cache.num_heads + kv_head;
    }
    Tile tile(p, entry.sequence, kv_head, tile_index * kRows, kRows);
    if (p.tree) tile.span_tree(p, entry.sequence);

    // Steps and segments at fixed distances from the sequence's own first key make a row's sums independent of which
    // rows share its tile, and of where its keys are stored.
    int first_step = tile.keys.begin;
    const unsigned offset = tile.keys.begin - entry.sequence.kv_begin;
    if (p.batch_invariant && tile.keys.begin < tile.keys.end) first_step -= offset % kKeys;
    int first_run = first_step, length = kMaxLength;
    if (kSplits && s.config.has_segments) {
      first_run = tile.keys.begin - offset % kSegment, length = kSegment;
    } else if (kSplits && entry.num_splits > 1) {
      length = ceil_div<unsigned>(tile.keys.end - tile.keys.begin, entry.num_splits * kKeys) * kKeys;
    }
    const int begin = first_run + run * length, end = min(begin + length, tile.keys.end);

    split.index = run, split.num_splits = entry.num_splits;
    split.continues = entry.num_splits == 1 && end < tile.keys.end;
    store_once(work, {tile, {max(begin, first_step), end}, split});
  }

  Work works_[kWorks];
  Cursor cursor_;
  Entry entries_[32];
};

}  // namespace pyops
