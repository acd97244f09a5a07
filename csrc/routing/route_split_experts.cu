// The router (see route.cu) for a few tokens, where the time is a chain of latencies.
//
// Blocks split the experts, and warps split K, so that all the weights are in flight at once. A block owns one mma tile
// of logits: up to 16 experts along M by 8 tokens along N. The blocks that share tokens each work out their norm. The
// last of them to finish selects, and it alone overwrites the tokens, which by then the others have read.
// One token's logits go to its last block by mail instead, which spares a fence and a trip to L2.

#include "routing/route_rows.cuh"
#include "routing/select.cuh"
#include "routing/sort.cuh"

namespace pyops {
namespace {

constexpr int kWarps = kSplitWarps;
constexpr int kThreads = 32 * kWarps;
constexpr int kTokens = kSplitTile.tokens;
constexpr int kExperts = kSplitTile.experts;
constexpr int kDepth = 6;                                        // steps that a warp has in flight
constexpr int kRowBytes = kWarps * kVectorsPerThread * 32 * 16;  // what the warps can normalise at once

// The grid is tiles of experts by tiles of tokens.
struct SplitPlan {
  int tokens;  // in a tile
  int experts;
  NormShape norm;
  Sorting sorting;
  uint32_t* counters;
  float* logits;  // [num_tokens, num_experts]: the call's, if any; or scratch, if blocks split several tokens' experts
};

struct Shared {
  float parts[kWarps][kTokens][kExperts + 4];
  float logits[kMaxPlainExperts];
  WarpSums warp_sums[kTokens];
  TokenSets<kMaxPlainExperts> sets;
};

static_assert(kTokens * kExperts <= kMaxPlainExperts && kMaxPlainExperts <= kThreads &&
              kMaxPlainExperts <= kNumCounters);
static_assert(sizeof(Shared) + kRowBytes <= kPortableSharedBytes && 2 * kMaxNormHidden <= kRowBytes);

template <typename T, bool kNorm>
__global__ void __launch_bounds__(kThreads, 1)
    route_split_experts_kernel(const __grid_constant__ RouteParams p, const __grid_constant__ SplitPlan plan) {
  __shared__ Shared shared;
  extern __shared__ __align__(128) char rows[];
  const Routing& r = p.routing;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, num_steps = static_cast<int>(p.hidden) / kStepColumns;
  const int first_token = blockIdx.y * plan.tokens,
            count = min(plan.tokens, static_cast<int>(r.num_tokens) - first_token);
  const int first_expert = blockIdx.x * plan.experts, num_experts = min(plan.experts, r.num_experts - first_expert);

  // A lane's rows in the products, and the logit that it adds up afterwards.
  const int own_row = min(lane / 4, count - 1), own_token = threadIdx.x / kExperts, own_expert = threadIdx.x % kExperts;
  const uint4* x = settled(vectors_of(p.x, first_token + own_row) + 4 * warp + lane % 4);
  const uint4* upper = settled(vectors_of(p.weight, first_expert + lane / 4) + 4 * warp + lane % 4);
  const uint4* lower = settled(vectors_of(p.weight, first_expert + lane / 4 + 8) + 4 * warp + lane % 4);
  const bool has_logit = own_token < count && own_expert < num_experts;
  const int64_t bias_index = (first_expert + own_expert) * p.bias_stride;

  warm_up(p, p.x.data), warm_up(plan, p.x.data);
  if (warp < num_experts && warp % gridDim.y == blockIdx.y)
    prefetch_l2_range(vectors_of(p.weight, first_expert + warp), num_steps * kStepBytes);
  if (warp < count && blockIdx.x == 0) prefetch_token(p, first_token + warp);
  if (has_logit && p.bias) prefetch_l2(static_cast<const char*>(p.bias) + bias_index * size_in_bytes(p.bias_dtype));
  shared.sets.clear();
  pdl_wait(), pdl_trigger();

  uint4 weights[kDepth][2];
  const auto load_weights = [&](int first_step) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int step = first_step + i * kWarps;
      weights[i][0] = weights[i][1] = {};
      if (step + warp < num_steps && lane / 4 < num_experts) weights[i][0] = ld_global_no_allocate(upper + 4 * step);
      if (step + warp < num_steps && lane / 4 + 8 < num_experts)
        weights[i][1] = ld_global_no_allocate(lower + 4 * step);
    }
  };

  // Each warp stands in for one of the norm's, in one row.
  using Norm = NormWarp<T>;
  const uint32_t normed = shared_address(rows);
  const int norm_row = plan.norm.num_warps.quotient(warp), norm_warp = plan.norm.num_warps.remainder(warp);
  const bool normalizes = kNorm && norm_row < count;
  const Norm norm(p.norm, plan.norm, norm_warp);
  typename Norm::Part values, residual;
  typename Norm::Weights gains;
  if (normalizes) {
    norm.load(values, vectors_of(p.x, first_token + norm_row));
    norm.load(residual, vectors_of(p.norm.residual, first_token + norm_row));
    norm.load_weights(gains);
  }
  load_weights(0);
  const uint32_t bias = has_logit && p.bias ? load_bits(p.bias, p.bias_dtype, bias_index) : 0;

  if constexpr (kNorm) {
    if (normalizes) {
      const float squares = norm.add(residual, values, residual);
      store_warp_sum(shared.warp_sums[norm_row], norm_warp, plan.norm.num_warps.value, squares);
    }
    __syncthreads();
    if (normalizes) {
#pragma unroll
      for (int i = 0; i < kVectorsPerThread; ++i) values[i] = residual[i];
      norm.scale(values, gains, shared.warp_sums[norm_row]);
      norm.st_shared(normed, norm_row, values);
    }
    __syncthreads();
  }

  float sums[2][4] = {};
#pragma unroll 1
  for (int first_step = 0;;) {
    uint4 inputs[kDepth] = {};
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int step = first_step + i * kWarps;
      if (step + warp >= num_steps) continue;
      const int byte = (step + warp) * kStepBytes + lane % 4 * 16;
      inputs[i] = kNorm ? ld_shared_v4(normed + own_row * row_pitch(p.hidden) + swizzled(own_row, byte))
                        : ld_global_no_allocate(x + 4 * step);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      uint32_t a[2][4];
      as_operands(a, weights[i][0], weights[i][1]);
      mma<T>(sums[0], a[0], inputs[i].x, inputs[i].y);
      mma<T>(sums[1], a[1], inputs[i].z, inputs[i].w);
    }
    if ((first_step += kDepth * kWarps) >= num_steps) break;
    load_weights(first_step);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) shared.parts[warp][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums[0][i] + sums[1][i];
  __syncthreads();

  float* logits = plan.logits ? plan.logits + first_token * r.num_experts : shared.logits;
  const bool mails = !plan.logits && gridDim.x > 1;
  if (has_logit) {
    float fours[4] = {};
#pragma unroll
    for (int i = 0; i < kWarps; ++i) fours[i % 4] += shared.parts[i][own_token][own_expert];
    const float logit = (fours[0] + fours[1]) + (fours[2] + fours[3]) + bits_to_float(bias, p.bias_dtype);
    const int index = own_token * r.num_experts + first_expert + own_expert;
    mails ? post(plan.counters + index, logit) : void(logits[index] = logit);
  }
  if (!kNorm && p.logits) return;
  if (mails) {
    if (blockIdx.x < gridDim.x - 1) return;
    if (threadIdx.x < r.num_experts) shared.logits[threadIdx.x] = collect(plan.counters + threadIdx.x);
    __syncthreads();
  } else if (!block_arrives_last(plan.counters + 1 + blockIdx.y, gridDim.x)) {
    return;
  }

  if (normalizes) {
    norm.load_shared(values, normed, norm_row);
    norm.store(vectors_of(p.norm.residual, first_token + norm_row), residual);
    norm.store(vectors_of(p.norm.out, first_token + norm_row), values);
  }
  if (const int token = kWarps - 1 - warp; token < count) {
    const float* row = logits + token * r.num_experts;
    const auto observer = plan.sorting.observer(shared.sets);
    if (r.num_experts <= 32) {
      select_token<1>(r, row, first_token + token, observer);
    } else if (r.num_experts <= 128) {
      select_token<4>(r, row, first_token + token, observer);
    } else {
      select_token<kMaxPlainExperts / 32>(r, row, first_token + token, observer);
    }
  }
  plan.sorting.finish_block(r, shared.sets);
}

}  // namespace

Status launch_route_split_experts(const RouteParams& p, RouterConfig tile, Stream stream) {
  const Routing& r = p.routing;
  // Each tile of tokens needs a counter. Only a batch-invariant call has more, and its norm is done by now.
  if (const int64_t most = (kNumCounters - 1) * tile.tokens; r.num_tokens > most) {
    for (int64_t first = 0; first < r.num_tokens; first += most) {
      RouteParams part = p;
      part.x.data = static_cast<const uint16_t*>(p.x.data) + first * p.x.row_stride;
      if (p.logits) part.logits += first * r.num_experts;
      part.routing.weights += first * r.top_k, part.routing.ids += first * r.top_k;
      part.routing.num_tokens = std::min(most, r.num_tokens - first), part.routing.expert_offsets = nullptr;
      PYOPS_TRY(launch_route_split_experts(part, tile, stream));
    }
    return launch_sort_routing(r, stream);
  }
  const bool has_norm = p.norm.num_rows > 0;
  const unsigned num_splits = ceil_div(r.num_experts, tile.experts),
                 num_tiles = ceil_div<int>(r.num_tokens, tile.tokens);
  SplitPlan plan{tile.tokens, tile.experts, NormShape(p.norm)};
  plan.logits = p.logits;
  PYOPS_TRY(plan.sorting.prepare(r, num_tiles, stream));
  const LaunchShape shape{{num_splits, num_tiles}, kThreads, has_norm ? tile.tokens * row_pitch(p.hidden) : 0};
  if (num_splits > 1) {
    if (r.num_tokens > 1 && !p.logits) plan.logits = stream.scratch<float>(r.num_tokens * r.num_experts);
    PYOPS_TRY(find_counters(stream, &plan.counters));
  }
  PYOPS_TRY(visit_16_bit_type(p.dtype, [&]<typename T>(T) {
    return visit_bool(has_norm, [&](auto norm) {
      return launch_kernel<route_split_experts_kernel<T, norm>, kRowBytes>(shape, stream, p, plan);
    });
  }));
  return plan.sorting.finish_launch(r, stream);
}

}  // namespace pyops
