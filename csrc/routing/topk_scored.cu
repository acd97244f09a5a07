// Routing from logits by any Scoring, among up to 1024 experts:
//
//   score = sigmoid(logit), or the softmax of the row
//   value = score + bias, by which groups and then experts rank; with no bias, the logit, which ranks as the score does
//   weight = scale * score, over the sum of the chosen scores if they are renormalised
//
// A warp owns a token, and lane l holds the experts l, l + 32, and so on. A value and its id need a 64-bit key, and a
// search of those for each choice is slow. So a cheap bound first leaves a few candidates, one to a lane, and each
// finds its place by counting those above it.

#include <cfloat>

#include "routing/select.cuh"
#include "routing/sort.cuh"

namespace pyops {
namespace {

using Rank = Ranking<float>;
using Key = Rank::Key;

constexpr int kTokens = 4;            // of a block: one for each of an SM's schedulers
constexpr int kSortingThreads = 512;  // The other warps only help to sort.
constexpr int kBatch = 8;             // loads from shared memory that are in flight at once
constexpr int kGroupLanes = 32 / kBatch;
constexpr uint32_t kAbsent = ~0u;  // for an expert that cannot be chosen. Arithmetic gives another NaN, 0x7fffffff.

// How many of the keys are above `key`. Zeros pad them to whole batches.
PYOPS_DEVICE int count_above(const Key* keys, int count, Key key) {
  int above = 0, first = 0;
#pragma unroll 1
  do {
    for (const Key other : load_vector(reinterpret_cast<const Vector<Key, kBatch>*>(keys + first)).values)
      above += (key - other) >> 63;
  } while ((first += kBatch) < count);
  return above;
}

// Chooses a token's groups. A warp's shared memory for that has the groups' keys, and then a row for each: its values,
// and a gap that holds its mask and spreads the rows over the banks.
template <int kPerLane>
struct Groups {
  int count;
  int num_kept;
  FastDivmod size;

  constexpr int num_keys() const { return ceil_div<unsigned>(count, kBatch) * kBatch; }
  constexpr int warp_bytes() const {
    return sizeof(Key) * num_keys() + sizeof(float) * (32 * kPerLane + kGroupLanes * count);
  }

  // Makes the other groups' experts absent.
  PYOPS_DEVICE void keep_best(float (&values)[kPerLane], bool adds_two) const {
    extern __shared__ __align__(16) char memory[];
    Key* keys = reinterpret_cast<Key*>(memory + threadIdx.x / 32 * warp_bytes());
    float* rows = reinterpret_cast<float*>(keys + num_keys());
    uint32_t* masks = reinterpret_cast<uint32_t*>(rows + size.value);
    const int lane = lane_id(), pitch = size.value + kGroupLanes;
    int own_groups[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      own_groups[i] = min(size.quotient(32 * i + lane), count - 1);
      (rows + lane + kGroupLanes * own_groups[i])[32 * i] = values[i];
    }
    __syncwarp();

    int first = 0;
#pragma unroll 1
    do {
      const int group = first + lane / kGroupLanes;
      const auto [best, second] = best_two(rows + min(group, count - 1) * pitch);
      const Key key = Rank::key(adds_two ? best + second : best, group);
      if (lane % kGroupLanes == 0) keys[group] = group < count ? key : 0;
    } while ((first += kBatch) < count);
    __syncwarp();

    first = 0;
#pragma unroll 1
    do {
      const int group = first + lane, place = count_above(keys, count, keys[min(group, count - 1)]);
      if (group < count) masks[group * pitch] = place < num_kept ? 0 : kAbsent;
    } while ((first += 32) < count);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      values[i] = __uint_as_float(__float_as_uint(values[i]) | masks[own_groups[i] * pitch]);
  }

  // kGroupLanes neighbours share a row. fmaxf() ranks NaN below everything, as we do.
  PYOPS_DEVICE float2 best_two(const float* row) const {
    float best = NAN, second = NAN;
    const auto meet = [&](float value) { second = fmaxf(second, min_nan(best, value)), best = fmaxf(best, value); };
    int first = 0;
#pragma unroll 1
    do {
      const int own = first + lane_id() % kGroupLanes, left = settled(size.value - own);
#pragma unroll
      for (int i = 0; i < 32; i += kGroupLanes) meet(i < left ? row[own + i] : NAN);
    } while ((first += 32) < size.value);
#pragma unroll
    for (int step = 1; step < kGroupLanes; step *= 2) {
      const float their_second = __shfl_xor_sync(kAllLanes, second, step);
      meet(__shfl_xor_sync(kAllLanes, best, step));
      second = fmaxf(second, their_second);
    }
    return {best, second};
  }
};

struct Choice {
  int expert;
  int place;  // among the token's choices, if it is below top_k
};

// Chooses a token's experts. It is a warp's own, in shared memory.
template <int kPerLane>
class Chooser {
 public:
  PYOPS_DEVICE Choice choose(const Routing& r, const float (&values)[kPerLane]) {
    const int lane = lane_id();
    const float bound = lower_bound(values, r.top_k);
    uint32_t candidates = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      values_[32 * i + lane] = values[i];
      if (values[i] >= bound) candidates |= 1u << i;
    }
    const int count = __reduce_add_sync(kAllLanes, __popc(candidates));
    if (count < r.top_k || count > 32) [[unlikely]]
      return search(r);

#pragma unroll 1
    for (int first = 0; first < count; candidates &= candidates - 1) {
      const uint32_t lanes = __ballot_sync(kAllLanes, candidates != 0);
      if (candidates != 0) experts_[first + __popc(lanes & ((1u << lane) - 1))] = 32 * (__ffs(candidates) - 1) + lane;
      first += __popc(lanes);
    }
    __syncwarp();
    const int expert = experts_[lane < count ? lane : 0];
    const Key key = keys_[lane] = lane < count ? Rank::key(values_[expert], expert) : 0;
    __syncwarp();
    return {expert, count_above(keys_, count, key)};
  }

 private:
  // No chosen value is below the top_k-th of the lanes' best, and few others reach it. Rounding that down makes room
  // for the lane's number, so the keys are distinct.
  static PYOPS_DEVICE float lower_bound(const float (&values)[kPerLane], int top_k) {
    float best = NAN;
#pragma unroll
    for (const float value : values) best = fmaxf(best, value);
    const uint32_t key = (Rank::ordered(best) & ~31u) | lane_id();
    uint32_t from_last = key;  // which wraps, as in step_down()
#pragma unroll 1
    for (int choice = 0; choice < top_k; ++choice) from_last -= warp_reduce_max<32>(from_last);
    const uint32_t last = key - from_last;
    return last < 32 ? -INFINITY : Rank::logit(last & ~31u);
  }

  // For a row with too many candidates, or one that must choose a NaN. Each lane offers its best expert, and the whole
  // warp then finds the next of the lane that won. Lane l keeps choice l.
  PYOPS_DEVICE Choice search(const Routing& r) const {
    const auto key_of = [&](int expert) {
      const float value = values_[min(expert, 32 * kPerLane - 1)];
      const Key key = Rank::key(value, expert);
      return expert < r.num_experts && __float_as_uint(value) != kAbsent ? key : 0;
    };
    const int lane = lane_id();
    Key offer = 0, chosen = 0;
#pragma unroll 4
    for (int i = 0; i < kPerLane; ++i) offer = max(offer, key_of(32 * i + lane));
    __syncwarp();
#pragma unroll 1
    for (int choice = 0; choice < r.top_k; ++choice) {
      const Key best = warp_reduce_max<32>(offer), rival = key_of(32 * lane + Rank::id(best) % 32);
      const Key next = warp_reduce_max<32>(rival < best ? rival : 0);
      if (offer == best) offer = next;
      if (choice <= lane) chosen = best;
    }
    return {Rank::id(chosen), lane};
  }

  alignas(16) Key keys_[32];  // these two of the candidates
  int experts_[32];
  float values_[32 * kPerLane];
};

PYOPS_DEVICE float sigmoid(float logit) { return rcp_approx(1 + ex2_approx(-kLog2e * logit)); }

// The softmax over a warp's logits. NaN adds nothing to it, and has NaN for its score.
struct Softmax {
  float best = NAN;
  float total = 0;

  template <int kCount>
  PYOPS_DEVICE static Softmax over(const float (&logits)[kCount]) {
    Softmax softmax;
    for (const float logit : logits) softmax.best = fmaxf(softmax.best, logit);
    softmax.best = warp_reduce_max<32>(softmax.best);
    for (const float logit : logits) softmax.total += fmaxf(softmax.exp_from_max(logit), 0);
    softmax.total = warp_reduce_sum<32>(softmax.total);
    return softmax;
  }

  // It is 1 for a tie, even among infinities.
  PYOPS_DEVICE float exp_from_max(float logit) const { return ex2_approx(logit == best ? 0 : (logit - best) * kLog2e); }
  PYOPS_DEVICE float operator()(float logit) const { return exp_from_max(logit) * rcp_approx(total); }
};

// A lane's share of a dense row, with `padding` past its end.
template <typename T, int kPerLane>
PYOPS_DEVICE void load_row(float (&held)[kPerLane], const void* row, int num_experts, T padding) {
  const int left = settled(num_experts - lane_id());
  T loaded[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    loaded[i] = 32 * i < left ? (static_cast<const T*>(row) + lane_id())[32 * i] : padding;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) held[i] = loaded[i];
}

template <int kPerLane>
struct ScoredParams {
  TopkParams topk;
  const float* bias;
  float scale;
  bool is_sigmoid;
  bool has_groups;
  Groups<kPerLane> groups;
  Sorting sorting;
};

template <int kPerLane, typename Observer>
PYOPS_DEVICE void route_token(const ScoredParams<kPerLane>& p, int64_t token, int warp, const void* row,
                              Observer observe) {
  __shared__ Chooser<kPerLane> choosers[kTokens];
  const Routing& r = p.topk.routing;
  const Dtype dtype = p.topk.dtype;

  float values[kPerLane] = {}, logits[kPerLane];
  if (p.bias) load_row(values, p.bias, r.num_experts, 0.f);
  if (dtype == Dtype::kFp32) {
    load_row(logits, row, r.num_experts, NAN);
  } else if (dtype == Dtype::kBf16) {
    load_row(logits, row, r.num_experts, CUDART_NAN_BF16);
  } else {
    load_row(logits, row, r.num_experts, CUDART_NAN_FP16);
  }

  const auto add_to_values = [&](auto score) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) values[i] = __fadd_rn(score(logits[i]), values[i]);
  };
  Softmax softmax;
  if (p.is_sigmoid && p.bias) {
    add_to_values(sigmoid);
  } else {
    if (!p.is_sigmoid && (p.bias || !r.renormalize)) softmax = Softmax::over(logits);
    p.bias ? add_to_values(softmax) : add_to_values([](float logit) { return logit; });
  }

  if (p.has_groups) p.groups.keep_best(values, p.bias != nullptr);
  const auto [expert, place] = choosers[warp].choose(r, values);

  const float own = bits_to_float(load_bits(row, dtype, expert), dtype), chosen[] = {place < r.top_k ? own : NAN};
  float weight;
  if (p.is_sigmoid) {
    weight = fmaxf(sigmoid(chosen[0]), 0);
    if (r.renormalize) weight *= rcp_approx(fmaxf(warp_reduce_sum<32>(weight), FLT_MIN));
  } else {
    if (r.renormalize) softmax = Softmax::over(chosen);
    weight = isnan(softmax.best) ? rcp_approx(r.renormalize ? r.top_k : r.num_experts) : fmaxf(softmax(own), 0);
  }
  if (place < r.top_k) {
    r.weights[token * r.top_k + place] = weight * p.scale;
    r.ids[token * r.top_k + place] = expert;
    observe(token, place, expert);
  }
}

template <int kPerLane>
__global__ void __launch_bounds__(kSortingThreads, kPerLane <= 16 ? 2 : 1)
    topk_scored_kernel(const __grid_constant__ ScoredParams<kPerLane> p) {
  __shared__ TokenSets<32 * kPerLane> sets;
  const Routing& r = p.topk.routing;
  const int warp = warp_id(), bytes = size_in_bytes(p.topk.dtype);
  const int64_t token = int64_t{blockIdx.x} * kTokens + warp;
  const bool has_token = warp < kTokens && token < r.num_tokens;
  const char* row = static_cast<const char*>(p.topk.logits.data) + token * p.topk.logits.row_stride * bytes;

  warm_up(p, p.topk.logits.data);
  if (const int expert = min(lane_id() * kPerLane, r.num_experts - 1); has_token) {
    prefetch_l2(row + expert * bytes);
    if (p.bias && token == 0) prefetch_l2(p.bias + expert);
  }
  if (p.sorting.is_fused) sets.clear(), __syncthreads();
  pdl_wait(), pdl_trigger();
  if (has_token) route_token(p, token, warp, row, p.sorting.observer(sets));
  p.sorting.finish_block(r, sets);
}

template <int kPerLane>
Status launch(const TopkParams& params, const Scoring& scoring, Stream stream) {
  constexpr int kMostBytes = kTokens * Groups<kPerLane>{.count = 16 * kPerLane}.warp_bytes();  // for groups of two
  static_assert(kMostBytes + sizeof(Chooser<kPerLane>[kTokens]) + sizeof(TokenSets<32 * kPerLane>) <=
                kPortableSharedBytes);
  const Routing& r = params.routing;
  const auto num_blocks = static_cast<unsigned>(ceil_div<int64_t>(r.num_tokens, kTokens));
  const Groups<kPerLane> groups{scoring.num_groups, scoring.top_groups, FastDivmod(r.num_experts / scoring.num_groups)};
  ScoredParams<kPerLane> p{params, scoring.bias, scoring.scale, scoring.is_sigmoid, scoring.has_groups(r), groups};
  PYOPS_TRY(p.sorting.prepare(r, num_blocks, stream));
  const LaunchShape shape{num_blocks, p.sorting.is_fused ? kSortingThreads : 32u * kTokens,
                          p.has_groups ? kTokens * groups.warp_bytes() : 0};
  PYOPS_TRY((launch_kernel<topk_scored_kernel<kPerLane>, kMostBytes>(shape, stream, p)));
  return p.sorting.finish_launch(r, stream);
}

}  // namespace

Status launch_topk_scored(const TopkParams& params, const Scoring& scoring, Stream stream) {
  const Routing& r = params.routing;
  const int per_lane = choose_scored_topk(r.num_experts).logits_per_lane;
  print_config("topk_route, ", r.num_tokens, " tokens, ", r.num_experts, " experts: scored, ", per_lane, " a lane");
  return (per_lane == 4    ? launch<4>
          : per_lane == 8  ? launch<8>
          : per_lane == 12 ? launch<12>
          : per_lane == 16 ? launch<16>
                           : launch<32>)(params, scoring, stream);
}

}  // namespace pyops
