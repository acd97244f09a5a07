// The sort as a launch of its own.

#include "moe/sort.cuh"

namespace pyops {
namespace {

template <bool kAlone>
constexpr int kThreads = kAlone ? 32 * kSortWarps : 1024;

template <bool kAlone>
__global__ void __launch_bounds__(kThreads<kAlone>) sort_routing_kernel(const __grid_constant__ Routing r, int span) {
  __shared__ SortTable table;
  wait_for_earlier_kernels();
  sort_slots<kAlone>(r, blockIdx.x * kSortWarps * span, span, table);
}

}  // namespace

Status launch_sort_routing(const Routing& r, Queue queue) {
  const int num_slots = std::max(static_cast<int>(r.num_tokens) * r.top_k, 1);
  const int most_blocks = num_slots <= kSortsInPassing ? 1 : tune("SORTB", device_attribute<cudaDevAttrMultiProcessorCount>(queue.device));
  const int span = ceil_div(num_slots, most_blocks * kSortWarps * 32) * 32;
  const unsigned num_blocks = ceil_div(num_slots, kSortWarps * span);
  return visit_bool(num_blocks == 1, [&](auto alone) {
    return launch_kernel<sort_routing_kernel<alone>>({num_blocks, kThreads<alone>}, queue, r, span);
  });
}

}  // namespace pyops
