// What the fused routers share: a block's tile of the logits, from the projection to the sort.
//
// A tile is some tokens by some experts. The tokens' rows are in shared memory. Each warp takes a strip of the experts
// and every so many steps of 32 columns, and reads those weights straight into registers. Where several blocks divide a
// token's experts, the last to finish selects among them.
#pragma once

#include <algorithm>
#include <bit>

#include "moe/select.cuh"
#include "moe/sort.cuh"

namespace pyops {

constexpr int kRouteWarps = 8;
constexpr int kRouteThreads = 32 * kRouteWarps;
constexpr int kStepColumns = 32;
constexpr int kStepBytes = 2 * kStepColumns;
constexpr int kMaxSplitTiles = (kNumCounters - 1) / 2;  // in a launch: each needs two counters, and the sort one

struct Tiling {
  int64_t first_token;  // of this launch
  int num_tiles;        // of all the launches
  int tokens;           // in a tile
  int experts_shift;    // a tile has 1 << experts_shift experts
  Sorting sorting;
  uint32_t* counters;   // these two only if blocks divide the experts
  float* logits;        // [num_tokens, num_experts]
};

// The grid is tiles of tokens by tiles of experts.
Status launch_route_resident(const RouteParams& p, ScratchAllocator& scratch, Queue queue);
Status launch_route_streaming(const RouteParams& p, ScratchAllocator& scratch, Queue queue);
bool fits_route_resident(const RouteParams& p);

struct TileSize {
  int tokens;
  int experts;
};

// Halves the tile's longer side while that leaves at most `most_blocks`. A token weighs `token_weight` experts.
inline TileSize choose_tile(const Routing& r, TileSize most, TileSize least, int token_weight, int most_blocks) {
  TileSize size{static_cast<int>(std::min<int64_t>(most.tokens, r.num_tokens)),
                std::clamp<int>(std::bit_ceil<unsigned>(r.num_experts), least.experts, most.experts)};
  while (2 * ceil_div<int64_t>(r.num_tokens, size.tokens) * ceil_div(r.num_experts, size.experts) <= most_blocks) {
    const bool tokens_may_halve = size.tokens > least.tokens;
    if (size.experts > least.experts && (!tokens_may_halve || size.experts > token_weight * size.tokens)) {
      size.experts /= 2;
    } else if (tokens_may_halve) {
      size.tokens = ceil_div(size.tokens, 2);
    } else {
      break;
    }
  }
  return size;
}

// Calls `launch(grid, tiling)`: once, unless there are more tiles than counters.
template <typename Launch>
Status launch_tiles(const Routing& r, TileSize size, ScratchAllocator& scratch, Queue queue, Launch launch) {
  const int64_t num_tiles = ceil_div<int64_t>(r.num_tokens, size.tokens);
  const unsigned num_splits = ceil_div(r.num_experts, size.experts);
  Tiling tiling{.num_tiles = static_cast<int>(num_tiles), .tokens = size.tokens, .experts_shift = std::countr_zero<unsigned>(size.experts)};
  PYOPS_TRY(tiling.sorting.prepare(r, num_tiles, queue));
  if (num_splits > 1) {
    tiling.logits = static_cast<float*>(scratch.allocate(sizeof(float) * r.num_tokens * r.num_experts));
    PYOPS_TRY(find_counters(queue, &tiling.counters));
  }
  const int64_t most_tiles = num_splits > 1 ? kMaxSplitTiles : INT32_MAX;
  for (int64_t tile = 0; tile < num_tiles; tile += most_tiles) {
    tiling.first_token = tile * size.tokens;
    PYOPS_TRY(launch(dim3(std::min(most_tiles, num_tiles - tile), num_splits), tiling));
  }
  return tiling.sorting.finish_launch(r, queue);
}

// Where a byte of a row lies in shared memory. Rows are a multiple of 128 bytes apart, and the odd ones swap their
// steps in pairs, so that two rows' steps fill the banks.
PYOPS_DEVICE int swizzled(int row, int byte) { return byte ^ row % 2 * kStepBytes; }

template <int kLanes, int kPerLane>
PYOPS_DEVICE void select_tile(const Routing& r, const float* logits, int pitch, int64_t first_token, int count) {
#pragma unroll 1
  for (int first = threadIdx.x / 32 * (32 / kLanes); first < count; first += kRouteThreads / kLanes) {
    const int token = first + threadIdx.x % 32 / kLanes;
    float held[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) held[i] = logits[min(token, count - 1) * pitch + held_expert<kLanes>(r, i)];
    select_experts<kLanes>(r, held, first_token + token, token < count);
  }
}

// The block selects for `count` tokens. A warp to each is quickest for a few, and eight lanes least work for many.
template <bool kFew>
PYOPS_DEVICE void select_tile(const Routing& r, const float* logits, int pitch, int64_t first_token, int count) {
  constexpr int kLanes = kFew ? 32 : 8;
  if (r.num_experts <= 32) return select_tile<kLanes, 32 / kLanes>(r, logits, pitch, first_token, count);
  if (r.num_experts <= 128) return select_tile<kLanes, 128 / kLanes>(r, logits, pitch, first_token, count);
  select_tile<32, kMaxExperts / 32>(r, logits, pitch, first_token, count);
}

// For up to 8 * kOctets tokens, and strips of 16 * kMmas experts. A warp keeps kDepth steps of weights in flight.
template <typename T, int kOctets, int kMmas, int kDepth>
class RouteTile {
 public:
  static constexpr int kStripExperts = 16 * kMmas;
  static constexpr int kSharedBytes =
      std::max(sizeof(SortTable), sizeof(float) * kRouteWarps * 8 * kOctets * (kStripExperts + 4));

  int64_t first_token;
  int count;

  PYOPS_DEVICE RouteTile(const RouteParams& p, const Tiling& tiling)
      : first_token(tiling.first_token + int64_t{blockIdx.x} * tiling.tokens),
        count(min(int64_t{tiling.tokens}, p.routing.num_tokens - first_token)),
        p_(p),
        tiling_(tiling),
        first_expert_(blockIdx.y << tiling.experts_shift),
        num_experts_(min(1 << tiling.experts_shift, p.routing.num_experts - first_expert_)),
        strips_shift_(max(tiling.experts_shift - std::countr_zero(unsigned{kStripExperts}), 0)),
        strip_(threadIdx.x / 32 & ((1 << strips_shift_) - 1)),
        part_(threadIdx.x / 32 >> strips_shift_),
        num_steps_(static_cast<int>(p.hidden) / kStepColumns) {
#pragma unroll
    for (int i = 0; i < 2 * kMmas; ++i) {
      const int expert = strip_ * kStripExperts + 8 * i + threadIdx.x % 32 / 4;
      rows_[i] = weight_row(min(expert, num_experts_ - 1)) + threadIdx.x % 4;
    }
  }

  // Blocks with the same experts share the work.
  PYOPS_DEVICE void prefetch_weights() const {
    for (uint32_t expert = blockIdx.x + threadIdx.x / 32 * gridDim.x; expert < num_experts_;
         expert += kRouteWarps * gridDim.x) {
      prefetch_l2_range(weight_row(expert), num_steps_ * kStepBytes);
    }
    if (p_.bias) prefetch_l2(static_cast<const char*>(p_.bias) + bias_index() * size_in_bytes(p_.bias_dtype));
  }

  // Loads the first weights, and does not wait for them.
  PYOPS_DEVICE void start() {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) load_weights(i, i * num_parts() + part_);
    bias_ = p_.bias ? load_bits(p_.bias, p_.bias_dtype, bias_index()) : 0;
  }

  // The whole block calls `reach(step)` before it reads the steps from there on, at least once in eight. That gives
  // the address in shared memory which the first row would have, if it were whole.
  template <typename Reach>
  PYOPS_DEVICE void project(int pitch, Reach reach) {
    int offsets[kOctets];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) offsets[octet] = row_of(octet) * pitch + threadIdx.x % 4 * 16;
#pragma unroll 1
    for (int first = 0; first < num_steps_;) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i, first += num_parts()) {
        if (first >= num_steps_) break;
        const uint32_t rows = reach(first);
        const int step = first + part_;
        if (step >= num_steps_) continue;
        uint32_t a[kMmas][2][4];
#pragma unroll
        for (int j = 0; j < 8 * kMmas; ++j)
          a[j / 8][j / 4 % 2][j % 4] = reinterpret_cast<const uint32_t*>(&weights_[i][j / 8 * 2 + j % 2])[j % 8 / 2];
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          if (octet > 0 && 2 * octet == kOctets && count <= 8 * octet) break;
          const uint4 b = load_shared_vector(rows + offsets[octet] + swizzled(row_of(octet), step * kStepBytes));
#pragma unroll
          for (int j = 0; j < kMmas; ++j) mma<T>(sums_[octet][j], a[j][0], b.x, b.y);
#pragma unroll
          for (int j = 0; j < kMmas; ++j) mma<T>(sums_[octet][j], a[j][1], b.z, b.w);
        }
        load_weights(i, step + kDepth * num_parts());
      }
    }
  }

  // Takes over the block's shared memory.
  PYOPS_DEVICE void finish(char* memory) const {
    const Routing& r = p_.routing;
    const int lane = threadIdx.x % 32, pitch = (kStripExperts << strips_shift_) + 4;
    float* parts = reinterpret_cast<float*>(memory);  // [parts, tokens, pitch]
    __syncthreads();
    float* own = parts + (part_ * 8 * kOctets + lane % 4 * 2) * pitch + strip_ * kStripExperts + lane / 4;
#pragma unroll
    for (int i = 0; i < 4 * kOctets * kMmas; ++i) {
      const int octet = i / 4 / kMmas, j = i / 4 % kMmas;
      own[(8 * octet + i % 2) * pitch + 16 * j + i % 4 / 2 * 8] = sums_[octet][j][i % 4];
    }
    __syncthreads();

    const bool is_split = gridDim.y > 1;
    float* logits = is_split ? tiling_.logits + first_token * r.num_experts : parts;
    const int logits_pitch = is_split ? r.num_experts : pitch, expert = own_expert();
    const float bias = bits_to_float(bias_, p_.bias_dtype);
#pragma unroll 2
    for (int token = threadIdx.x >> tiling_.experts_shift; token < count && expert < num_experts_;
         token += kRouteThreads >> tiling_.experts_shift) {
      float logit = 0;
#pragma unroll
      for (int part = 0; part < kRouteWarps; ++part) {
        if (part < num_parts()) logit += parts[(part * 8 * kOctets + token) * pitch + expert];
      }
      logits[token * logits_pitch + first_expert_ + expert] = logit + bias;
    }
    if (!block_arrives_last(tiling_.counters + 1 + blockIdx.x, gridDim.y)) return;
    select_tile<kOctets == 1>(r, logits, logits_pitch, first_token, count);
    tiling_.sorting.finish_block(r, tiling_.num_tiles, *reinterpret_cast<SortTable*>(memory));
  }

 private:
  PYOPS_DEVICE int num_parts() const { return kRouteWarps >> strips_shift_; }
  PYOPS_DEVICE int row_of(int octet) const { return min(8 * octet + static_cast<int>(threadIdx.x % 32 / 4), count - 1); }
  PYOPS_DEVICE int own_expert() const { return threadIdx.x & ((1 << tiling_.experts_shift) - 1); }  // to add up
  PYOPS_DEVICE int64_t bias_index() const {
    return (first_expert_ + min(own_expert(), num_experts_ - 1)) * p_.bias_stride;
  }

  PYOPS_DEVICE const uint4* weight_row(int expert) const {
    return reinterpret_cast<const uint4*>(static_cast<const T*>(p_.weight.data) +
                                          (first_expert_ + expert) * p_.weight.row_stride);
  }

  PYOPS_DEVICE void load_weights(int i, int step) {
    if (step >= num_steps_) return;
#pragma unroll
    for (int j = 0; j < 2 * kMmas; ++j) weights_[i][j] = load_once(rows_[j] + 4 * step);
  }

  const RouteParams& p_;
  const Tiling& tiling_;
  int first_expert_;
  int num_experts_;
  int strips_shift_;
  int strip_;
  int part_;  // of the steps
  int num_steps_;
  const uint4* rows_[2 * kMmas];
  uint4 weights_[kDepth][2 * kMmas];
  uint32_t bias_;
  float sums_[kOctets][kMmas][4] = {};
};

}  // namespace pyops
