// Dense projections of a few tokens, where the time is that of reading the weights:
//
//   out[token, row] = round(scale[row] * sum(weight[row] * x[token]) + bias[row])
//
// Rows go in pairs, which the blocks share equally. A tile is eight pairs along M by up to 16 tokens along N, and more
// tokens are more blocks. The tokens lie in shared memory. Warps split K, and their weights go from global memory
// straight to the tensor cores. Then a thread adds up the warps' sums for one pair and one token, in an order that
// depends on K alone, so a token's bits never depend on its batch.
//
// Before it waits for the kernel ahead of it, a block asks L2 for its first tiles, which keeps memory busy meanwhile.
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "gemm/config.h"
#include "gemm/gemv.h"
#include "gemm/steps.cuh"

namespace pyops::gemv {

constexpr int kTileSums = kGemvPairs * kGemvTokens;  // of two rows each

// A block's part of a call.
struct Plan {
  int tokens;
  int pairs;  // The first `longer` blocks have one more.
  int longer;
  FastDivmod span;  // A pair's rows lie this far apart.
  int ahead;        // tiles that L2 is asked for
  int roll, early;

  PYOPS_DEVICE int first_token() const { return blockIdx.x * tokens; }
  PYOPS_DEVICE int first_pair(int block) const { return block * pairs + min(block, longer); }
  PYOPS_DEVICE int row(int pair, int i) const { return pair + (span.quotient(pair) + i) * span.value; }
};

// Copies tokens to shared memory as they are.
PYOPS_DEVICE void copy_tokens(const GemvParams& p, int first_token, int count, uint32_t rows) {
  const int num_vectors = p.num_columns / 8;
  const uint4* x = static_cast<const uint4*>(p.x) + int64_t{first_token} * num_vectors;
#pragma unroll 1
  for (int token = 0; token < count; ++token, x += num_vectors, rows += row_pitch(p.num_columns)) {
#pragma unroll 1
    for (int vector = threadIdx.x; vector < num_vectors; vector += blockDim.x)
      cp_async(rows + swizzled(token, 16 * vector), x + vector);
  }
  cp_async_commit(), cp_async_wait<0>();
}

// Eight columns of a lane's weights, in T.
template <typename T, bool kFp8>
PYOPS_DEVICE uint4 widen(const uint4& weights, int half) {
  if constexpr (!kFp8) return weights;
  const uint32_t low = half ? weights.z : weights.x, high = half ? weights.w : weights.y;
  return {widen_fp8<T>(low), widen_fp8<T>(low >> 16), widen_fp8<T>(high), widen_fp8<T>(high >> 16)};
}

// `Ends` is what comes before and after the product. A thread makes one for its token, and then calls:
//
//   load_tokens(first_token, count, rows)   with all the block, to fill shared memory
//   prepare(row)                            as a tile begins, if it has a pair in that tile
//   store(row, first, second)               as that tile ends
//   finish()                                with all the block
template <typename T, bool kFp8, typename Ends, int kWarps, int kDepth, int kBlocks>
__global__ void __launch_bounds__(32 * kWarps, kBlocks)
    gemv_kernel(const __grid_constant__ GemvParams p, const __grid_constant__ Plan plan,
                const __grid_constant__ typename Ends::Params ends_params) {
  constexpr int kWidening = kFp8 ? 2 : 1;                  // 16-byte vectors of x for one of weights
  extern __shared__ __align__(128) float2 partial_sums[];  // [kWarps][kTileSums], and then the tokens
  const uint32_t tokens = shared_address(partial_sums + kWarps * kTileSums);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, num_vectors = p.num_columns / (8 * kWidening);
  const int begin = plan.first_pair(blockIdx.y), end = plan.first_pair(blockIdx.y + 1);
  const int first_token = plan.first_token(), count = min(plan.tokens, p.num_tokens - first_token);
  const auto row_of = [&](int pair, int i) { return min(plan.row(pair, i), p.num_rows - 1); };
  const auto weights_of = [&](int row) { return static_cast<const uint4*>(p.weight) + int64_t{row} * num_vectors; };

  const auto prefetch = [&](int first_pair) {
#pragma unroll 1
    for (int i = warp; i < 2 * min(kGemvPairs, end - first_pair); i += kWarps) {
      const int row = row_of(first_pair + i / 2, i % 2);
      if (p.bias) prefetch_l2(static_cast<const T*>(p.bias) + row);
      if (kFp8) prefetch_l2(p.scales + row);
      prefetch_l2_range(weights_of(row), 16 * num_vectors);
    }
  };
  warm_up(p, p.weight), warm_up(ends_params, p.weight);
  Ends::prefetch(ends_params);
#pragma unroll 1
  for (int tile = 0; tile < plan.ahead; ++tile) prefetch(begin + tile * kGemvPairs);

  // A step is a vector from each lane of a quad, and warps take steps in turn.
  const int own_vector = 4 * warp + lane % 4;
  uint4 weights[kDepth][2];
  const auto load_weights = [&](int first_pair, int first_vector) {
    const int pair = first_pair + lane / 4, vectors_left = pair < end ? num_vectors - first_vector - own_vector : 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4* source = weights_of(row_of(pair, i)) + first_vector + own_vector;
#pragma unroll
      for (int step = 0, vector = 0; step < kDepth; ++step, vector += 4 * kWarps)
        weights[step][i] = vector < vectors_left ? ld_global_no_allocate(source + vector) : uint4{};
    }
  };
  if (plan.early == 1) load_weights(begin, 0);
  pdl_wait(), pdl_trigger();
  if (plan.early == 0) load_weights(begin, 0);

  // The order in which mma leaves its sums.
  const int own_pair = threadIdx.x % 64 / 8, own_token = threadIdx.x / 64 * 8 + threadIdx.x % 8;
  Ends ends(ends_params, p, first_token + min(own_token, count - 1));
  ends.template load_tokens<kWarps>(first_token, count, tokens);
  if (plan.early == 2) load_weights(begin, 0);
  uint32_t inputs[2];
  for (int n8 = 0; n8 < 2; ++n8) {
    const int token = min(8 * n8 + lane / 4, count - 1);
    inputs[n8] = tokens + token * row_pitch(p.num_columns) + swizzled(token, 16 * kWidening * own_vector);
  }
  __syncthreads();

#pragma unroll 1
  for (int first_pair = begin; first_pair < end; first_pair += kGemvPairs) {
    if (plan.roll) prefetch(first_pair + plan.roll * kGemvPairs);
    const int pair = first_pair + own_pair;
    const bool finishes = own_token < count && pair < end;
    float scales[2] = {1, 1};
    T biases[2] = {};
    if (finishes) {
      ends.prepare(plan.row(pair, 0));
      for (int i = 0; i < 2; ++i) {
        if (kFp8) scales[i] = p.scales[row_of(pair, i)];
        if (p.bias) biases[i] = static_cast<const T*>(p.bias)[row_of(pair, i)];
      }
    }

    float sums[2][4] = {};
    int first_vector = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kDepth * kWidening; ++i) {
        const int step = i / kWidening, half = i % kWidening, vector = first_vector + step * 4 * kWarps;
        if (vector + 4 * warp >= num_vectors) break;
        uint32_t a[2][4];
        as_operands(a, widen<T, kFp8>(weights[step][0], half), widen<T, kFp8>(weights[step][1], half));
#pragma unroll
        for (int n8 = 0; n8 < 2; ++n8) {
          if (n8 == 1 && count <= 8) break;
          const uint32_t address = inputs[n8] + 16 * (kWidening * vector + half);
          const uint4 b = vector + own_vector < num_vectors ? ld_shared_v4(address) : uint4{};
          mma<T>(sums[n8], a[0], b.x, b.y), mma<T>(sums[n8], a[1], b.z, b.w);
        }
      }
      if ((first_vector += kDepth * 4 * kWarps) >= num_vectors) first_vector = 0;
      load_weights(first_vector == 0 ? first_pair + kGemvPairs : first_pair, first_vector);
    } while (first_vector != 0);

    __syncthreads();  // The last tile's sums have been read.
#pragma unroll
    for (int n8 = 0; n8 < 2; ++n8) {
      const auto [first, next_first, second, next_second] = sums[n8];
      reinterpret_cast<float4*>(partial_sums + warp * kTileSums)[32 * n8 + lane] = {first, second, next_first,
                                                                                    next_second};
    }
    __syncthreads();
    if (!finishes) continue;
    float2 total = {};
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const float2 part = partial_sums[i * kTileSums + threadIdx.x];
      total.x += part.x, total.y += part.y;
    }
    ends.store(plan.row(pair, 0), fmaf(total.x, scales[0], biases[0]), fmaf(total.y, scales[1], biases[1]));
  }
  ends.finish();
}

template <template <typename> class Ends, int kWarps, int kDepth, int kBlocks, typename EndsParams>
Status launch_as(const GemvParams& p, int span, const EndsParams& ends, Stream stream) {
  constexpr int kSumBytes = kWarps * kTileSums * sizeof(float2);
  static_assert(kSumBytes + row_pitch(kMaxGemvWidth) <= kPortableSharedBytes);
  const int room =
      std::min(kHopperSharedBytes, device_attribute<cudaDevAttrMaxSharedMemoryPerBlockOptin>(stream.device));
  const int pitch = row_pitch(p.num_columns), num_pairs = ceil_div(p.num_rows, 2);
  Gpu gpu = describe_gpu(stream.device);
  const auto [tokens, row_blocks] = choose_gemv(p.num_tokens, p.num_rows, (room - kSumBytes) / pitch, gpu);
  print_config("gemv, ", p.num_tokens, " tokens, ", p.num_rows, " by ", p.num_columns, ": blocks of ", tokens,
               " tokens, ", row_blocks, " across the rows");
  const Plan plan{tokens, num_pairs / row_blocks, num_pairs % row_blocks, FastDivmod(span), 0, 0, 2};
  const LaunchShape shape{dim3(ceil_div(p.num_tokens, tokens), row_blocks), 32 * kWarps, kSumBytes + tokens * pitch};
  return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
    return visit_bool(p.scales, [&](auto is_fp8) {
      return launch_kernel<gemv_kernel<T, is_fp8, Ends<T>, kWarps, kDepth, kBlocks>, kHopperSharedBytes>(shape, stream,
                                                                                                         p, plan, ends);
    });
  });
}

template <template <typename> class Ends, typename EndsParams>
Status launch(const GemvParams& p, int span, const EndsParams& ends, Stream stream) {
  return launch_as<Ends, 16, 4, 1>(p, span, ends, stream);
}

}  // namespace pyops::gemv
