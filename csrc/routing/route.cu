// The fused router:
//
//   logits[token, expert] = x[token] . weight[expert] + bias[expert], in fp32; then top-k and softmax (select.cuh)
//
// With a norm, x is first add_rms_norm's output. Unless the routing is plain, a second kernel selects (topk_scored.cu).
// This file dispatches, and holds the kernel for any dtype, size and strides. There a block owns four tokens, a warp
// four experts at a time, and a lane every 32nd column.

#include "routing/route_rows.cuh"
#include "routing/select.cuh"
#include "routing/sort.cuh"

namespace pyops {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kTokens = kStridedTile.tokens;
constexpr int kExperts = 4;  // that a warp takes at once

constexpr Matrix as_matrix(const NormTensor& rows) { return {rows.data, rows.row_strides[0], rows.column_stride}; }

// Our warps stand in for those that rms_norm would give each row.
template <typename T>
PYOPS_DEVICE void add_and_normalize(const NormParams& p, int num_warps, int64_t first_token, int count) {
  __shared__ WarpSums warp_sums[kTokens];
  constexpr int kSize = kVectorSize<T>;
  const auto at = [&](const NormTensor& tensor, int row, int64_t column) -> T& {
    return static_cast<T*>(tensor.data)[(first_token + row) * tensor.row_strides[0] + column * tensor.column_stride];
  };
  for (int item = threadIdx.x / 32; item < count * num_warps; item += kWarps) {
    const int row = item / num_warps, warp = item % num_warps;
    float squares = 0;
    for (int64_t first = (32 * warp + threadIdx.x % 32) * kSize; first < p.width; first += 32 * num_warps * kSize) {
#pragma unroll 1
      for (int64_t column = first; column < min(first + kSize, p.width); ++column) {
        const T sum = at(p.residual, row, column) = add(at(p.x, row, column), at(p.residual, row, column));
        squares = fmaf(sum, sum, squares);
      }
    }
    store_warp_sum(warp_sums[row], warp, num_warps, squares);
  }
  __syncthreads();
  for (int row = 0; row < count; ++row) {
    const float factor = inverse_rms(warp_sums[row], num_warps, 1.f / static_cast<float>(p.width), p.eps);
#pragma unroll 1
    for (int64_t column = threadIdx.x; column < p.width; column += kThreads) {
      const float weight = bits_to_float(load_bits(p.weight, p.weight_dtype, column * p.weight_stride), p.weight_dtype);
      at(p.out, row, column) = normalize<T>(at(p.residual, row, column), factor, weight, false);
    }
  }
  __syncthreads();
}

template <typename T>
__global__ void __launch_bounds__(kThreads) route_strided_kernel(const __grid_constant__ RouteParams p, int norm_warps,
                                                                 const __grid_constant__ Sorting sorting) {
  __shared__ float logits[kTokens][kMaxPlainExperts];
  __shared__ TokenSets<kMaxPlainExperts> sets;
  const Routing& r = p.routing;
  const int64_t first_token = int64_t{blockIdx.x} * kTokens;
  const int count = min(int64_t{kTokens}, r.num_tokens - first_token), lane = threadIdx.x % 32;
  sets.clear();
  pdl_wait(), pdl_trigger();

  Matrix x = p.x;
  if (p.norm.num_rows > 0) {
    add_and_normalize<T>(p.norm, norm_warps, first_token, count);
    x = as_matrix(p.norm.out);
  }
  const auto load = [](const Matrix& matrix, int64_t row, int64_t column) -> float {
    return static_cast<const T*>(matrix.data)[row * matrix.row_stride + column * matrix.column_stride];
  };
  for (int first = threadIdx.x / 32 * kExperts; first < r.num_experts; first += kWarps * kExperts) {
    float sums[kTokens][kExperts] = {};
#pragma unroll 2
    for (int64_t column = lane; column < p.hidden; column += 32) {
      float weights[kExperts];
#pragma unroll
      for (int j = 0; j < kExperts; ++j) weights[j] = load(p.weight, min(first + j, r.num_experts - 1), column);
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        const float value = load(x, first_token + min(i, count - 1), column);
#pragma unroll
        for (int j = 0; j < kExperts; ++j) sums[i][j] = fmaf(value, weights[j], sums[i][j]);
      }
    }
    float own = 0;
#pragma unroll
    for (int i = 0; i < kTokens * kExperts; ++i) {
      const float sum = warp_reduce_sum<32>(sums[i / kExperts][i % kExperts]);
      if (i == lane) own = sum;
    }
    if (const int token = lane / kExperts, expert = first + lane % kExperts; token < count && expert < r.num_experts) {
      const uint32_t bias = p.bias ? load_bits(p.bias, p.bias_dtype, expert * p.bias_stride) : 0;
      float* row = p.logits ? p.logits + (first_token + token) * r.num_experts : logits[token];
      row[expert] = own + bits_to_float(bias, p.bias_dtype);
    }
  }
  if (p.logits) return;
  __syncthreads();
  if (const int token = threadIdx.x / 32; token < count)
    select_token<kMaxPlainExperts / 32>(r, logits[token], first_token + token, sorting.observer(sets));
  sorting.finish_block(r, sets);
}

Status launch_route_strided(const RouteParams& p, Stream stream) {
  const auto num_blocks = static_cast<unsigned>(ceil_div<int64_t>(p.routing.num_tokens, kTokens));
  Sorting sorting{};
  PYOPS_TRY(sorting.prepare(p.routing, num_blocks, stream));
  PYOPS_TRY(visit_type(p.dtype, [&]<typename T>(T) {
    return launch_kernel<route_strided_kernel<T>>({num_blocks, kThreads}, stream, p, norm_warps(p.hidden * sizeof(T)),
                                                  sorting);
  }));
  return sorting.finish_launch(p.routing, stream);
}

bool is_aligned_16_bit(const RouteParams& p) {
  for (const Matrix& matrix : {p.x, p.weight}) {
    if (!is_vectorized(matrix.data, matrix.column_stride) || matrix.row_stride % 8 != 0) return false;
  }
  return p.dtype != Dtype::kFp32 && (p.norm.num_rows == 0 || is_aligned(p.norm));
}

Status launch_router(const RouteParams& p, Stream stream) {
  const Routing& r = p.routing;
  const RouterCall call{r.num_tokens,        r.num_experts,        p.hidden,
                        p.norm.num_rows > 0, is_aligned_16_bit(p), p.batch_invariant};
  const RouterConfig config = choose_router(call, describe_gpu(stream.device));
  if (config.kernel == Router::kNormThenRoute) return launch_norm_then_route(p, stream);

  static constexpr const char* kNames[] = {"strided", "split experts", "streaming", "Hopper streaming", "cluster"};
  print_config(call.has_norm ? "add_norm_route, " : "route, ", r.num_tokens, " tokens of ", p.hidden, ", ",
               r.num_experts, " experts: ", kNames[static_cast<int>(config.kernel)], ", tiles of up to ", config.tokens,
               " tokens by ", config.experts, " experts");
  if constexpr (kHasHopperKernels) {
    if (config.kernel == Router::kCluster) return launch_route_cluster_hopper(p, stream);
    if (config.kernel == Router::kStreamingHopper) return launch_route_streaming_hopper(p, config, stream);
  }
  if (config.kernel == Router::kStreaming) return launch_route_streaming(p, config, stream);
  if (config.kernel == Router::kSplitExperts) return launch_route_split_experts(p, config, stream);
  return launch_route_strided(p, stream);
}

}  // namespace

Status launch_norm_then_route(const RouteParams& p, Stream stream) {
  PYOPS_TRY(launch_rms_norm(p.norm, stream));
  RouteParams normed = p;
  normed.x = as_matrix(p.norm.out), normed.norm = {};
  return launch_router(normed, stream);
}

Status launch_route(const Scored<RouteParams>& call, Stream stream) {
  const auto& [p, scoring] = call;
  const Routing& r = p.routing;
  if (r.num_tokens == 0) return launch_sort_routing(r, stream);
  if (is_plain(r, scoring)) return launch_router(p, stream);
  RouteParams projection = p;  // It needs no scratch of its own, which would end the loan of this.
  projection.logits = stream.scratch<float>(r.num_tokens * r.num_experts);
  projection.routing.expert_offsets = nullptr;
  // With no selection to share its last block, a fused norm is slower than a launch of its own.
  PYOPS_TRY((p.norm.num_rows > 0 ? launch_norm_then_route : launch_router)(projection, stream));
  return launch_topk_scored({r, {projection.logits, r.num_experts, 1}, Dtype::kFp32}, scoring, stream);
}

}  // namespace pyops
