// What the streaming routers share: a block's tile of the logits, from the projection to the selection.
//
// A tile is some tokens by some experts. Where several blocks divide a token's experts, the last to finish selects.
#pragma once

#include "common/counters.h"
#include "common/launch.cuh"
#include "routing/route_rows.cuh"
#include "routing/select.cuh"

namespace pyops {

// The grid is tiles of tokens by tiles of experts.
struct Tiling {
  int64_t first_token;  // of this launch
  int tokens;           // in a tile
  int experts_shift;    // a tile has 1 << experts_shift experts
  uint32_t* counters;   // if blocks divide the experts, and select
  float* logits;        // [num_tokens, num_experts]: the call's, if any; or scratch, if there are counters
};

// Calls `launch(T{}, grid, tiling)`: once, unless there are more tiles than counters.
template <typename Launch>
Status launch_tiles(const RouteParams& p, RouterConfig size, Stream stream, Launch launch) {
  const Routing& r = p.routing;
  const int64_t num_tiles = ceil_div<int64_t>(r.num_tokens, size.tokens);
  const unsigned num_splits = ceil_div(r.num_experts, size.experts);
  Tiling tiling{.tokens = size.tokens, .experts_shift = std::countr_zero<unsigned>(size.experts), .logits = p.logits};
  if (num_splits > 1 && !p.logits) {
    tiling.logits = stream.scratch<float>(r.num_tokens * r.num_experts);
    PYOPS_TRY(find_counters(stream, &tiling.counters));
  }
  const int64_t most_tiles = tiling.counters ? kNumCounters : INT32_MAX;
  for (int64_t tile = 0; tile < num_tiles; tile += most_tiles) {
    tiling.first_token = tile * size.tokens;
    const dim3 grid(std::min(most_tiles, num_tiles - tile), num_splits);
    PYOPS_TRY(visit_16_bit_type(p.dtype, [&](auto type) { return launch(type, grid, tiling); }));
  }
  return launch_sort_routing(r, stream);
}

template <int kLanes, int kPerLane>
PYOPS_DEVICE void select_tile(const Routing& r, const float* logits, int pitch, int64_t first_token, int count) {
#pragma unroll 1
  for (int first = threadIdx.x / 32 * (32 / kLanes); first < count; first += blockDim.x / kLanes) {
    const int token = first + threadIdx.x % 32 / kLanes;
    float held[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) held[i] = logits[min(token, count - 1) * pitch + held_expert<kLanes>(r, i)];
    select_experts<kLanes, false>(r, held, first_token + token, token < count);
  }
}

// A block's tile, whatever makes its products.
struct TileOfLogits {
  const RouteParams& p;
  const Tiling& tiling;
  const int64_t first_token = tiling.first_token + int64_t{blockIdx.x} * tiling.tokens;
  const int count = min(int64_t{tiling.tokens}, p.routing.num_tokens - first_token);
  const int first_expert = blockIdx.y << tiling.experts_shift;
  const int num_experts = min(1 << tiling.experts_shift, p.routing.num_experts - first_expert);
  uint32_t bias_bits;

  PYOPS_DEVICE const uint4* weight_row(int expert) const { return vectors_of(p.weight, first_expert + expert); }

  // Blocks with the same experts share the work.
  PYOPS_DEVICE void prefetch_weights() const {
#pragma unroll 1
    for (uint32_t expert = blockIdx.x + threadIdx.x / 32 * gridDim.x; expert < num_experts;
         expert += blockDim.x / 32 * gridDim.x) {
      prefetch_l2_range(weight_row(expert), 2 * static_cast<int>(p.hidden));
    }
  }

  // Each thread has the bias of one expert.
  PYOPS_DEVICE int own_expert() const { return threadIdx.x & ((1 << tiling.experts_shift) - 1); }
  PYOPS_DEVICE float bias() const { return bits_to_float(bias_bits, p.bias_dtype); }
  PYOPS_DEVICE void load_bias() {
    const int expert = first_expert + min(own_expert(), num_experts - 1);
    bias_bits = p.bias ? load_bits(p.bias, p.bias_dtype, expert * p.bias_stride) : 0;
  }

  // Where the finished logits go: to `own` in shared memory, unless another block or kernel will select.
  PYOPS_DEVICE float* logits(float* own) const {
    return tiling.logits ? tiling.logits + first_token * p.routing.num_experts + first_expert : own;
  }
  PYOPS_DEVICE int logits_pitch(int own) const { return tiling.logits ? p.routing.num_experts : own; }

  PYOPS_DEVICE void select(float* own, int own_pitch) const {
    const Routing& r = p.routing;
    if (p.logits || !block_arrives_last(tiling.counters + blockIdx.x, gridDim.y)) return;
    const float* logits = this->logits(own) - first_expert;
    const int pitch = logits_pitch(own_pitch);
    if (r.num_experts <= 32) {
      select_tile<4, 8>(r, logits, pitch, first_token, count);
    } else if (r.num_experts == 128) {  // full lanes need no masks, which are a seventh of the work
      Routing full = r;
      full.num_experts = 128;
      select_tile<8, 16>(full, logits, pitch, first_token, count);
    } else if (r.num_experts <= 128) {
      select_tile<8, 16>(r, logits, pitch, first_token, count);
    } else {
      select_tile<32, kMaxPlainExperts / 32>(r, logits, pitch, first_token, count);
    }
  }
};

}  // namespace pyops
