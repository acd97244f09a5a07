// Finds the tiles of a prefill, and describes them to the warps that compute.
#pragma once

#include <cfloat>

#include "attention/tile.cuh"

namespace pyops {

// Numbers the prefill tiles of a batch without knowing its lengths. Packed sequence b starts at number
// q_offsets[b] * group_size / kRows + b, which leaves each enough room and wastes at most one number on each.
template <int kRows>
struct PrefillTileScheduler {
  FastDivmod num_kv_heads;
  FastDivmod tiles_per_sequence;  // without q_offsets
  int count;
  int decoded_q_len;  // sequences of at most this many queries are left out

  PrefillTileScheduler(const AttentionParams& p, int decoded_q_len)
      : num_kv_heads(p.cache.num_heads),
        tiles_per_sequence(ceil_div(p.max_q_len * p.group_size.value, kRows)),
        decoded_q_len(decoded_q_len) {
    const int packed_tiles = p.num_tokens * p.group_size.value / kRows + p.batch;
    count = p.batch == 0 ? 0 : (p.q_offsets ? packed_tiles : tiles_per_sequence.value * p.batch) * p.cache.num_heads;
  }

  PYOPS_DEVICE int number_of(int index) const { return num_kv_heads.quotient(count - 1 - index); }

  // A whole warp calls this. Later rows see more keys, so they come first; KV heads vary fastest, so that blocks
  // running together read neighbouring memory.
  PYOPS_DEVICE Tile operator()(const AttentionParams& p, int index) const {
    const int number = number_of(index);
    const auto first_number = [&](int q_begin, int sequence) {
      return q_begin * p.group_size.value / kRows + sequence;
    };

    int found = p.q_offsets ? 0 : tiles_per_sequence.quotient(number);
    for (int span = p.q_offsets ? p.batch : 1; span > 1;) {  // a 32-way search
      span = ceil_div(span, 32);
      const int probe = found + static_cast<int>(threadIdx.x % 32) * span;
      const bool reached =
          probe < p.batch && first_number(clamp(load_int(p.q_offsets.at(probe)), 0, p.num_tokens), probe) <= number;
      found += span * (31 - __clz(__ballot_sync(kAllLanes, reached) | 1));
    }

    const Sequence sequence(p, found);
    const int within =
        number - (p.q_offsets ? first_number(sequence.q_begin, found) : found * tiles_per_sequence.value);
    Tile tile(p, sequence, num_kv_heads.remainder(index), within * kRows, kRows);
    if (within < 0 || sequence.q_len <= decoded_q_len) tile.num_rows = 0;
    return tile;
  }
};

// What the warps that compute need to know of a tile.
struct alignas(16) TilePlan {
  KeyRange keys;
  KeyRange unmasked;
  // The softmax finds the largest score before it scales, and scales masked scores of -inf. So the factor must be
  // positive, and its sign moves into Q.
  float scale;
  float v_scale;
  bool negate_q;
  bool exists;

  TilePlan() = default;
  PYOPS_DEVICE TilePlan(const AttentionParams& p, const Tile& tile)
      : keys(tile.keys), unmasked(tile.unmasked(p)), v_scale(p.cache.v_scale[tile.kv_head]), exists(true) {
    const float signed_scale = p.scale * kLog2e * p.cache.k_scale[tile.kv_head];
    scale = signed_scale == 0 ? FLT_MIN : fabsf(signed_scale);
    negate_q = signed_scale < 0;
  }

  PYOPS_DEVICE bool needs_mask(int first_key, int count) const {
    return first_key < unmasked.begin || first_key + count > unmasked.end;
  }
};

// And of each of its rows, in shared memory: one thread works out what several then read.
template <int kRows>
struct RowTable {
  RowTarget targets[kRows];
  int last_keys[kRows];

  PYOPS_DEVICE void describe(const AttentionParams& p, const Tile& tile, int row) {
    targets[row] = RowTarget(p, tile, row, load_sink_bits(p, tile, row));
    last_keys[row] = tile.last_key(p, row);
  }
};

}  // namespace pyops
