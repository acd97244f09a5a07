// Routing from logits that the caller has.

#include "moe/select.cuh"
#include "moe/sort.cuh"

namespace pyops {
namespace {

// To sort in passing, fewer and larger blocks are better: one alone need not wait for others.
template <bool kSorts>
constexpr int kMostThreads = kSorts ? 512 : 128;

template <typename T, int kLanes, int kPerLane, bool kSorts>
__global__ void __launch_bounds__(kMostThreads<kSorts>, kSorts ? 1 : 4)
    topk_route_kernel(const __grid_constant__ TopkParams p, Sorting sorting) {
  const Routing& r = p.routing;
  const int64_t token = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / kLanes;
  const T* row = static_cast<const T*>(p.logits.data) + min(token, r.num_tokens - 1) * p.logits.row_stride;
  const T* sources[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) sources[i] = row + held_expert<kLanes>(r, i) * p.logits.column_stride;
  prefetch_l2(row + min(static_cast<int>(threadIdx.x % kLanes) * kPerLane, r.num_experts - 1) * p.logits.column_stride);
  wait_for_earlier_kernels();

  if (!kSorts || token - threadIdx.x % 32 / kLanes < r.num_tokens) {
    T logits[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) logits[i] = *sources[i];
    select_experts<kLanes>(r, logits, token, token < r.num_tokens);
  }
  if constexpr (kSorts) {
    __shared__ SortTable table;
    sorting.finish_block(r, gridDim.x, table);
  }
}

template <typename T, int kLanes, int kPerLane>
Status launch(const TopkParams& p, Queue queue) {
  const int64_t num_threads = p.routing.num_tokens * kLanes;
  Sorting sorting{};
  PYOPS_TRY(sorting.prepare(p.routing, ceil_div<int64_t>(num_threads, kMostThreads<true>), queue));
  PYOPS_TRY(visit_bool(sorting.in_passing, [&](auto sorts) {
    const unsigned block = sorts && num_threads <= 32 * kSortWarps ? 32 * kSortWarps : kMostThreads<sorts>;
    const auto grid = static_cast<unsigned>(ceil_div<int64_t>(num_threads, block));
    return launch_kernel<topk_route_kernel<T, kLanes, kPerLane, sorts>>({grid, block}, queue, p, sorting);
  }));
  return sorting.finish_launch(p.routing, queue);
}

}  // namespace

Status launch_topk_route(const TopkParams& params, Queue queue) {
  const Routing& r = params.routing;
  if (r.num_tokens == 0) return r.expert_offsets ? launch_sort_routing(r, queue) : cudaSuccess;
  return visit_type(params.dtype, [&]<typename T>(T) {
    static_assert(kMaxExperts == 32 * 16);
    if (r.num_experts <= 32) return launch<T, 8, 4>(params, queue);
    if (r.num_experts <= 128) return launch<T, 16, 8>(params, queue);
    return launch<T, 32, 16>(params, queue);
  });
}

}  // namespace pyops
