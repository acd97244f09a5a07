// Joins two results of attention over disjoint keys:
//
//   lse = log(e^lse_a + e^lse_b)        out = e^(lse_a - lse) out_a + e^(lse_b - lse) out_b
//
// A finished row is a softmax state whose maximum is its lse and whose sum is 1. A thread owns 16 bytes of one row.

#include "attention/merge_attention.h"
#include "attention/softmax.cuh"
#include "common/launch.cuh"

namespace pyops {
namespace {

constexpr int kRowThreads = 8, kBlockRows = 16;

template <typename T>
__global__ void __launch_bounds__(kRowThreads* kBlockRows) merge_attention_kernel(const MergeParams p) {
  constexpr int kColumns = 16 / sizeof(T);
  using Values = Vector<T, kColumns>;
  const int row = blockIdx.x * kBlockRows + threadIdx.y, chunk = blockIdx.y * kRowThreads + threadIdx.x;
  const int64_t index = int64_t{row} * (p.dim / kColumns) + chunk;
  pdl_wait(), pdl_trigger();
  if (row >= p.num_rows || chunk * kColumns >= p.dim) return;

  Values outs[2];
  float lses[2];
#pragma unroll
  for (int side = 0; side < 2; ++side)
    outs[side] = load_vector(static_cast<const Values*>(p.side_outs[side]) + index),
    lses[side] = p.side_lses[side][row];

  // Counting from the larger lse keeps the change of base from rounding away a small gap between two large ones.
  const float origin = fmaxf(lses[0], lses[1]);
  SoftmaxState<kColumns> sides[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const bool is_empty = lses[side] == -INFINITY;  // and its output may hold anything
    sides[side].row_max = is_empty ? kInitialMax : lses[side] == origin ? 0 : (lses[side] - origin) * kLog2e;
    sides[side].row_sum = !is_empty;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) sides[side].out[i] = is_empty ? 0.f : static_cast<float>(outs[side].values[i]);
  }

  auto total = SoftmaxState<kColumns>::merge(sides);
  const Normalizer normalizer(total.row_max, total.row_sum, -INFINITY);
#pragma unroll
  for (float& value : total.out) value *= normalizer.factor;
  store_vector(static_cast<Values*>(p.out) + index, round_to<T>(total.out));
  if (chunk == 0) p.lse[row] = origin + normalizer.lse;
}

}  // namespace

Status launch_merge_attention(const MergeParams& params, Stream stream) {
  if (params.num_rows == 0) return cudaSuccess;
  return visit_type(params.dtype, [&]<typename T>(T) {
    const dim3 grid(ceil_div(params.num_rows, kBlockRows), ceil_div<int>(params.dim * sizeof(T), 16 * kRowThreads));
    return launch_kernel<merge_attention_kernel<T>>({grid, {kRowThreads, kBlockRows}}, stream, params);
  });
}

}  // namespace pyops
