// What the routers for many tokens share: a block's tile of the logits, from the projection to the selection.
//
// A tile is some tokens by some experts. Where several blocks divide a token's experts, the last to finish selects.
#pragma once

#include <algorithm>
#include <bit>

#include "common/counters.h"
#include "common/launch.cuh"
#include "routing/route_rows.cuh"
#include "routing/select.cuh"

namespace pyops {

constexpr int kRouteWarps = 8;
constexpr int kRouteThreads = 32 * kRouteWarps;
constexpr int kWarpExperts = 32;
constexpr int kMostExperts = kRouteWarps * kWarpExperts;
constexpr int kMaxSplitTiles = kNumCounters / 2;  // in a launch: each needs two counters

// The grid is tiles of tokens by tiles of experts.
struct Tiling {
  int64_t first_token;  // of this launch
  int tokens;           // in a tile
  int experts_shift;    // a tile has 1 << experts_shift experts
  uint32_t* counters;   // these two only if blocks divide the experts
  float* logits;        // [num_tokens, num_experts]
};

struct TileSize {
  int tokens;
  int experts;
};

// Halves the side that costs more to load, while that leaves at most `most_blocks`. A token costs `token_cost` experts.
inline TileSize choose_tile(const Routing& r, TileSize most, int token_cost, int most_blocks) {
  TileSize size{most.tokens, std::clamp<int>(std::bit_ceil<unsigned>(r.num_experts), kWarpExperts, most.experts)};
  while (2 * ceil_div<int64_t>(r.num_tokens, size.tokens) * ceil_div(r.num_experts, size.experts) <= most_blocks) {
    if (size.experts > std::max(kWarpExperts, token_cost * size.tokens)) {
      size.experts /= 2;
    } else if (size.tokens > 4) {
      size.tokens /= 2;
    } else {
      break;
    }
  }
  return size;
}

// Calls `launch(grid, tiling)`: once, unless there are more tiles than counters.
template <typename Launch>
Status launch_tiles(const Routing& r, TileSize size, ScratchAllocator& scratch, Stream stream, Launch launch) {
  const int64_t num_tiles = ceil_div<int64_t>(r.num_tokens, size.tokens);
  const unsigned num_splits = ceil_div(r.num_experts, size.experts);
  Tiling tiling{.tokens = size.tokens, .experts_shift = std::countr_zero<unsigned>(size.experts)};
  if (num_splits > 1) {
    tiling.logits = static_cast<float*>(scratch.allocate(sizeof(float) * r.num_tokens * r.num_experts));
    PYOPS_TRY(find_counters(stream, &tiling.counters));
  }
  const int64_t most_tiles = num_splits > 1 ? kMaxSplitTiles : INT32_MAX;
  for (int64_t tile = 0; tile < num_tiles; tile += most_tiles) {
    tiling.first_token = tile * size.tokens;
    PYOPS_TRY(launch(dim3(std::min(most_tiles, num_tiles - tile), num_splits), tiling));
  }
  return launch_sort_routing(r, scratch, stream);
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
class TileOfLogits {
 public:
  int64_t first_token;
  int count;
  int first_expert;
  int num_experts;

  PYOPS_DEVICE TileOfLogits(const RouteParams& p, const Tiling& tiling)
      : first_token(tiling.first_token + int64_t{blockIdx.x} * tiling.tokens),
        count(min(int64_t{tiling.tokens}, p.routing.num_tokens - first_token)),
        first_expert(blockIdx.y << tiling.experts_shift),
        num_experts(min(1 << tiling.experts_shift, p.routing.num_experts - first_expert)),
        p_(p),
        tiling_(tiling) {}

  PYOPS_DEVICE const uint4* weight_row(int expert) const { return vectors_of(p_.weight, first_expert + expert); }

  // Blocks with the same experts share the work.
  PYOPS_DEVICE void prefetch_weights() const {
#pragma unroll 1
    for (uint32_t expert = blockIdx.x + threadIdx.x / 32 * gridDim.x; expert < num_experts;
         expert += blockDim.x / 32 * gridDim.x) {
      prefetch_l2_range(weight_row(expert), 2 * static_cast<int>(p_.hidden));
    }
  }

  // Each thread has the bias of one expert.
  PYOPS_DEVICE int own_expert() const { return threadIdx.x & ((1 << tiling_.experts_shift) - 1); }
  PYOPS_DEVICE float bias() const { return bits_to_float(bias_, p_.bias_dtype); }
  PYOPS_DEVICE void load_bias() {
    const int expert = first_expert + min(own_expert(), num_experts - 1);
    bias_ = p_.bias ? load_bits(p_.bias, p_.bias_dtype, expert * p_.bias_stride) : 0;
  }

  // Where the finished logits go: to `own` in shared memory, unless other blocks have some of the experts.
  PYOPS_DEVICE float* logits(float* own) const {
    return tiling_.logits ? tiling_.logits + first_token * p_.routing.num_experts + first_expert : own;
  }
  PYOPS_DEVICE int logits_pitch(int own) const { return tiling_.logits ? p_.routing.num_experts : own; }

  PYOPS_DEVICE void select(float* own, int own_pitch) const {
    const Routing& r = p_.routing;
    if (!block_arrives_last(tiling_.counters + blockIdx.x, gridDim.y)) return;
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
      select_tile<32, kMaxExperts / 32>(r, logits, pitch, first_token, count);
    }
  }

 protected:
  const RouteParams& p_;
  const Tiling& tiling_;

 private:
  uint32_t bias_;
};

// The products with mma.sync, for up to 8 * kOctets tokens whose rows are in shared memory. Each warp takes an m16 tile
// of the experts and every so many steps, and reads those weights straight into registers.
template <typename T, int kN8Tiles>
class RouteTile : public TileOfLogits {
  static constexpr int kM16Tiles = kWarpExperts / 16;
  static constexpr int kDepth = kN8Tiles > 4 ? 3 : 4;  // steps of weights that a warp loads at once

 public:
  static constexpr int kSharedBytes = sizeof(float) * kRouteWarps * 8 * kN8Tiles * (kWarpExperts + 4);

  PYOPS_DEVICE RouteTile(const RouteParams& p, const Tiling& tiling)
      : TileOfLogits(p, tiling),
        warps_m_shift_(tiling.experts_shift - std::countr_zero(unsigned{kWarpExperts})),
        warp_m_(threadIdx.x / 32 & ((1 << warps_m_shift_) - 1)),
        warp_k_(threadIdx.x / 32 >> warps_m_shift_),
        num_steps_(static_cast<int>(p.hidden) / kStepColumns) {
#pragma unroll
    for (int i = 0; i < 2 * kM16Tiles; ++i) {
      const int expert = warp_m_ * kWarpExperts + 8 * i + threadIdx.x % 32 / 4;
      rows_[i] = weight_row(min(expert, num_experts - 1)) + threadIdx.x % 4;
    }
  }

  // Loads the first weights, and does not wait for them.
  PYOPS_DEVICE void start() {
    load_weights(0);
    load_bias();
  }

  // The whole block calls `reach(step)` before it reads the steps from there on, at least once in eight. That gives
  // the address in shared memory which the first row would have, if it were whole.
  template <typename Reach>
  PYOPS_DEVICE void project(int pitch, Reach reach) {
    int offsets[kN8Tiles];
#pragma unroll
    for (int n8 = 0; n8 < kN8Tiles; ++n8) offsets[n8] = row_of(n8) * pitch + threadIdx.x % 4 * 16;
#pragma unroll 1
    for (int first = 0; first < num_steps_;) {
      uint32_t a[kDepth][kM16Tiles][2][4];
#pragma unroll
      for (int i = 0; i < kDepth * kM16Tiles; ++i) {
        as_operands(a[i / kM16Tiles][i % kM16Tiles], weights_[i / kM16Tiles][i % kM16Tiles * 2],
                    weights_[i / kM16Tiles][i % kM16Tiles * 2 + 1]);
      }
      load_weights(first + kDepth * num_parts());
#pragma unroll
      for (int i = 0; i < kDepth; ++i, first += num_parts()) {
        if (first >= num_steps_) break;
        const uint32_t rows = reach(first);
        const int step = first + warp_k_;
        if (step >= num_steps_) continue;
        uint4 b[kN8Tiles];
#pragma unroll
        for (int n8 = 0; n8 < kN8Tiles; ++n8)
          b[n8] = ld_shared_v4(rows + offsets[n8] + swizzled(row_of(n8), step * kStepBytes));
#pragma unroll
        for (int j = 0; j < kN8Tiles * kM16Tiles; ++j)
          mma<T>(sums_[j / kM16Tiles][j % kM16Tiles], a[i][j % kM16Tiles][0], b[j / kM16Tiles].x, b[j / kM16Tiles].y);
#pragma unroll
        for (int j = 0; j < kN8Tiles * kM16Tiles; ++j)
          mma<T>(sums_[j / kM16Tiles][j % kM16Tiles], a[i][j % kM16Tiles][1], b[j / kM16Tiles].z, b[j / kM16Tiles].w);
      }
    }
  }

  // Takes over the block's shared memory.
  PYOPS_DEVICE void finish(char* memory) const {
    const int lane = threadIdx.x % 32, pitch = (kWarpExperts << warps_m_shift_) + 4;
    float* parts = reinterpret_cast<float*>(memory);  // [parts, tokens, pitch]
    __syncthreads();
    float* own = parts + (warp_k_ * 8 * kN8Tiles + lane % 4 * 2) * pitch + warp_m_ * kWarpExperts + lane / 4;
#pragma unroll
    for (int i = 0; i < 4 * kN8Tiles * kM16Tiles; ++i) {
      const int n8 = i / 4 / kM16Tiles, j = i / 4 % kM16Tiles;
      own[(8 * n8 + i % 2) * pitch + 16 * j + i % 4 / 2 * 8] = sums_[n8][j][i % 4];
    }
    __syncthreads();

    switch (num_parts()) {
      case 1:
        add_parts<1>(parts, 8 * kN8Tiles, pitch);
        break;
      case 2:
        add_parts<2>(parts, 8 * kN8Tiles, pitch);
        break;
      case 4:
        add_parts<4>(parts, 8 * kN8Tiles, pitch);
        break;
      default:
        add_parts<kRouteWarps>(parts, 8 * kN8Tiles, pitch);
    }
    select(parts, pitch);
  }

 private:
  PYOPS_DEVICE int num_parts() const { return kRouteWarps >> warps_m_shift_; }
  PYOPS_DEVICE int row_of(int n8) const { return min(8 * n8 + static_cast<int>(threadIdx.x % 32 / 4), count - 1); }

  // Adds the bias and `parts`, which is [kParts, rows, pitch] in shared memory.
  template <int kParts>
  PYOPS_DEVICE void add_parts(float* parts, int rows, int pitch) const {
    const int expert = own_expert();
    const int step = blockDim.x >> tiling_.experts_shift;
    constexpr int kBatch = kParts <= 2 ? 8 : 4;
#pragma unroll 1
    for (int first = threadIdx.x >> tiling_.experts_shift; first < count && expert < num_experts;
         first += kBatch * step) {
      float sums[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch * kParts; ++i) {
        if (const int token = first + i % kBatch * step; token < count)
          sums[i % kBatch] += parts[(i / kBatch * rows + token) * pitch + expert];
      }
#pragma unroll
      for (int i = 0, token = first; i < kBatch; ++i, token += step) {
        if (token < count) logits(parts)[token * logits_pitch(pitch) + expert] = sums[i] + bias();
      }
    }
  }

  PYOPS_DEVICE void load_weights(int first) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int step = first + i * num_parts() + warp_k_;
#pragma unroll
      for (int j = 0; j < 2 * kM16Tiles; ++j) {
        if (step < num_steps_) weights_[i][j] = ld_global_no_allocate(rows_[j] + 4 * step);
      }
    }
  }

  int warps_m_shift_;
  int warp_m_;
  int warp_k_;  // of the steps
  int num_steps_;
  const uint4* rows_[2 * kM16Tiles];
  uint4 weights_[kDepth][2 * kM16Tiles] = {};
  float sums_[kN8Tiles][kM16Tiles][4] = {};
};

}  // namespace pyops
