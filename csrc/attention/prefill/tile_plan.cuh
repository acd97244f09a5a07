// Describes a block's work to the warps that compute.
#pragma once

#include <cfloat>

#include "attention/prefill/tile_scheduler.cuh"

namespace pyops {

// What they need to know of the whole tile.
struct TilePlan {
  KeyRange unmasked;
  // The softmax finds the largest score before it scales, and scales masked scores of -inf. So the factor must be
  // positive, and its sign moves into the scores as they are masked.
  float scale;
  float v_scale;
  bool negates;

  TilePlan() = default;
  PYOPS_DEVICE TilePlan(const AttentionParams& p, const Tile& tile)
      : unmasked(p.tree ? tile.unmasked_in_tree(p) : tile.unmasked(p)), v_scale(p.cache.v_scale[tile.kv_head]) {
    const float signed_scale = p.scale * kLog2e * p.cache.k_scale[tile.kv_head];
    scale = signed_scale == 0 ? FLT_MIN : fabsf(signed_scale);
    negates = signed_scale < 0;
    if (negates) unmasked.end = 0;
  }
};

// And of each of its rows, in shared memory: one thread works out what several then read.
template <int kRows>
struct RowTable {
  RowTarget targets[kRows];
  TreeNode nodes[kRows];
  int last_keys[kRows];

  PYOPS_DEVICE void describe(const AttentionParams& p, const Tile& tile, int row) {
    targets[row] = RowTarget(p, tile, row, load_sink_bits(p, tile, row));
    last_keys[row] = tile.last_key(p, row);
  }

  // After that, for a tree. A whole warp calls this, for its kCount rows.
  template <int kCount>
  PYOPS_DEVICE void describe_nodes(const AttentionParams& p, const Tile& tile, int first_row) {
    const int row = first_row + lane_id() % kCount;
    const TreeNode node = tile.tree_node(p, row);
    if (lane_id() < kCount) nodes[row] = node;
    // The mask cannot describe a sequence that is wider, so that gets NaN.
    if (lane_id() < kCount && tile.num_nodes() > p.max_q_len) targets[row].sink = NAN;
    __syncwarp();
  }
};

}  // namespace pyops
