// One block's part of a decode tile: its warps' results merged, and then stored or merged with other blocks'.
#pragma once

#include "attention/decode/warp.cuh"

namespace pyops {

// A tile whose keys several blocks share. Each leaves its state in global memory, and the last to do so merges them
// all, in the order of their keys whoever it is. So there is no second kernel to combine them.
struct DecodeSplit {
  int index = 0;
  int num_splits = 1;
  void* states;  // [num_splits][rows] of SoftmaxState
  uint32_t* counter;
};

// Attends to the keys begin..end of a tile. `find_split()` is called while the first loads are in flight.
// Shared memory holds the pipelines, `pipeline_bytes` apart; once they are drained, the warps' states take their place.
// kMergeLoads is how many splits a thread has registers to load at once.
template <typename T, typename Shape, int kMergeLoads, typename FindSplit>
PYOPS_DEVICE void decode_tile(const AttentionParams& p, const Tile& tile, int begin, int end, int pipeline_bytes,
                              FindSplit find_split) {
  using Warp = DecodeWarp<T, Shape>;
  using Row = SoftmaxState<Shape::kHeadDim>;
  using Slice = SoftmaxState<4>;
  constexpr int kSlices = Shape::kHeadDim / 4, kRowsAtOnce = Shape::kThreads / kSlices;
  extern __shared__ __align__(128) char shared[];
  __shared__ RowTarget targets[Shape::kRows];
  const int warp = warp_id();
  const auto rows_of = [&](int warp) {
    return reinterpret_cast<Row*>(shared +
                                  warp * (Shape::kPipelines > 1 ? pipeline_bytes : Shape::kWarpRows * sizeof(Row)));
  };

  DecodeSplit split;
  float v_scale;
  uint32_t sink_bits;
  Warp own;
  const auto load_scalars = [&] {
    if (threadIdx.x < Shape::kRows) sink_bits = load_sink_bits(p, tile, threadIdx.x);
    v_scale = p.cache.v_scale[tile.kv_head];
  };
  const auto while_loading = [&] {
    split = find_split();
    if (threadIdx.x < Shape::kRows) targets[threadIdx.x] = RowTarget(p, tile, threadIdx.x, sink_bits);
    if (Warp::has_tree(p) && threadIdx.x < Shape::kRows) Warp::nodes()[threadIdx.x] = tile.tree_node(p, threadIdx.x);
  };
  const uint32_t stages = shared_address(shared + warp % Shape::kPipelines * pipeline_bytes);
  own.mainloop(p, tile, begin, end, warp, stages, load_scalars, while_loading);
  Warp::sync_pipeline();
  own.store(rows_of(warp));
  __syncthreads();

  // The epilogue. From here on a thread owns four columns of a row.
  const int index = threadIdx.x % kSlices;
  Row* const states = static_cast<Row*>(split.states);
  const auto finish = [&](int row, const Slice& slice) {
    const RowTarget target = targets[row];
    const float factor = target.finish(slice.row_max, slice.row_sum, index == 0, p.lse) * v_scale;
    const uint2 rounded{pack<T>(slice.out[0] * factor, slice.out[1] * factor),
                        pack<T>(slice.out[2] * factor, slice.out[3] * factor)};
    if (target.out) st_global(target.out + index * sizeof(rounded), rounded);
  };

#pragma unroll
  for (int first = 0; first < Shape::kRows; first += kRowsAtOnce) {
    const int row = first + threadIdx.x / kSlices;
    if (kRowsAtOnce > Shape::kRows && row >= Shape::kRows) break;
    Slice slice = rows_of(0)[row].slice(index);
    if (first < Shape::kWarpRows && Warp::divides_keys(tile)) {
      Slice slices[Shape::kWarps] = {slice};
#pragma unroll
      for (int i = 1; i < Shape::kWarps; ++i) slices[i] = rows_of(i)[row].slice(index);
      slice = Slice::merge(slices);
    }
    if (split.num_splits == 1) {
      finish(row, slice);
    } else if (row < tile.num_rows) {
      Row& state = states[split.index * Shape::kRows + row];
      reinterpret_cast<float4*>(state.out)[index] = {slice.out[0], slice.out[1], slice.out[2], slice.out[3]};
      if (index == 0) state.row_max = slice.row_max, state.row_sum = slice.row_sum;
    }
  }

  if (split.num_splits == 1 || !block_arrives_last(split.counter, split.num_splits)) return;
#pragma unroll 1
  for (int row = threadIdx.x / kSlices; row < tile.num_rows; row += kRowsAtOnce) {
    Slice slices[1 + kMergeLoads];  // the first is all those before
#pragma unroll 1
    for (int first = 0; first < split.num_splits; first += kMergeLoads) {
      const Row* rows = states + first * Shape::kRows + row;
#pragma unroll
      for (int i = 0; i < kMergeLoads; ++i) {
        slices[1 + i] = {};
        if (first + i < split.num_splits) slices[1 + i] = rows[i * Shape::kRows].slice(index);
      }
      slices[0] = Slice::merge(slices);
    }
    finish(row, slices[0]);
  }
}

}  // namespace pyops
