// Plain routing from logits that the caller has. kLanes neighbouring lanes own a token: see select.cuh.

#include "routing/select.cuh"
#include "routing/sort.cuh"

namespace pyops {
namespace {

// To fuse the sort, a block takes all the tokens if its registers allow: one alone need not wait for others.
template <int kLanes, bool kSorts>
constexpr int kMostThreads = !kSorts       ? 128
                             : kLanes < 32 ? kMaxFusedSortTokens * kLanes
                                           : 512;

template <typename T, int kLanes, int kPerLane, bool kSorts>
__global__ void __launch_bounds__(kMostThreads<kLanes, kSorts>, kSorts ? 1 : 0)
    topk_route_kernel(const __grid_constant__ TopkParams p, const __grid_constant__ Sorting sorting) {
  const Routing& r = p.routing;
  const int64_t token = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kLanes;
  const T* row = static_cast<const T*>(p.logits.data) + min(token, r.num_tokens - 1) * p.logits.row_stride;
  const T* sources[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) sources[i] = row + held_expert<kLanes>(r, i) * p.logits.column_stride;
  prefetch_l2(row + min(static_cast<int>(threadIdx.x % kLanes) * kPerLane, r.num_experts - 1) * p.logits.column_stride);
  const auto select = [&](auto observer) {
    T logits[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) logits[i] = *sources[i];
    select_experts<kLanes, (kLanes < 32)>(r, logits, token, token < r.num_tokens, observer);
  };

  if constexpr (kSorts) {
    __shared__ TokenSets<kMaxPlainExperts> sets;
    sets.clear();
    __syncthreads();
    pdl_wait(), pdl_trigger();
    if (token - threadIdx.x % 32 / kLanes < r.num_tokens) select(sorting.observer(sets));
    sorting.finish_block(r, sets);
  } else {
    pdl_wait(), pdl_trigger();
    select(NoObserver());
  }
}

template <typename T, int kLanes, int kPerLane>
Status launch(const TopkParams& p, Stream stream) {
  const int64_t num_threads = p.routing.num_tokens * kLanes;
  Sorting sorting{};
  PYOPS_TRY(sorting.prepare(p.routing, ceil_div<int64_t>(num_threads, kMostThreads<kLanes, true>), stream));
  PYOPS_TRY(visit_bool(sorting.is_fused, [&](auto sorts) {
    const unsigned block = std::min<int64_t>(ceil_div<int64_t>(num_threads, 128) * 128, kMostThreads<kLanes, sorts>);
    const auto grid = static_cast<unsigned>(ceil_div<int64_t>(num_threads, block));
    return launch_kernel<topk_route_kernel<T, kLanes, kPerLane, sorts>>({grid, block}, stream, p, sorting);
  }));
  return sorting.finish_launch(p.routing, stream);
}

}  // namespace

Status launch_topk_route(const Scored<TopkParams>& call, Stream stream) {
  const TopkParams& params = call.params;
  const Routing& r = params.routing;
  if (r.num_tokens == 0) return launch_sort_routing(r, stream);
  if (!is_plain(r, call.scoring)) return launch_topk_scored(params, call.scoring, stream);
  const TopkConfig config = choose_topk(r, params.dtype);
  print_config("topk_route, ", r.num_tokens, " tokens, ", r.num_experts, " experts: ", config.lanes, " lanes a token");
  return visit_type(params.dtype, [&]<typename T>(T) {
    if constexpr (sizeof(T) == 2) {
      if (config == TopkConfig{8, 16}) return launch<T, 8, 16>(params, stream);
    }
    if (config.lanes == 8) return launch<T, 8, 4>(params, stream);
    return config.lanes == 16 ? launch<T, 16, 8>(params, stream) : launch<T, 32, 16>(params, stream);
  });
}

}  // namespace pyops
