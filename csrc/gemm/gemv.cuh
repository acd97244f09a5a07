// Dense projections of a few tokens, where the time is that of reading the weights:
//
//   out[token, row] = round(scale[row] * sum(weight[row] * x[token]) + bias[row])
//
// Rows go in pairs, which the blocks share equally. A tile is eight pairs along M by up to 16 tokens along N, and more
// tokens are more blocks. The tokens lie in shared memory. Warps split K, and each streams its weights through a
// pipeline of its own. After a round of tiles, a thread adds up the warps' sums for one pair and one token, in an order
// that depends on K alone, so a token's bits never depend on its batch.
//
// In a CUDA graph the pipelines fill before pdl_wait(), which keeps memory busy while the kernel ahead ends. So that
// graph must not write the weights. Eager calls wait first, since anything may be queued ahead of them.
#pragma once

#include "common/launch.cuh"
#include "common/numeric.cuh"
#include "gemm/config.h"
#include "gemm/gemv.h"
#include "gemm/steps.cuh"

namespace pyops::gemv {

constexpr int kThreads = 32 * kGemvWarps;
constexpr int kStrideBytes = kGemvWarps * kGemvRunBytes;  // along a row, from one of a warp's stages to its next
static_assert(kGemvRunBytes == 2 * kStepBytes);

// A block's part of a call.
struct Plan {
  int tokens;
  int pairs;  // The first `longer` blocks have one more.
  int longer;
  FastDivmod span;  // A pair's rows lie this far apart.
  int round_pairs;  // at most one for each thread and token
  int stages;
  bool is_early;

  PYOPS_DEVICE int first_pair(int block) const { return block * pairs + min(block, longer); }
  PYOPS_DEVICE int row(int pair, int i) const { return pair + (span.quotient(pair) + i) * span.value; }
};

// A warp's own pipeline of weights. A stage is 128 bytes of each row of a tile, and warps take those in turn.
class WeightStream {
 public:
  PYOPS_DEVICE WeightStream(const GemvParams& p, const Plan& plan, int row_bytes, uint32_t stages)
      : p_(p),
        plan_(plan),
        row_bytes_(row_bytes),
        pair_(plan.first_pair(blockIdx.y) + lane_id() / 8),
        end_(plan.first_pair(blockIdx.y + 1)),
        write_(settled(stages + offset(lane_id() / 8, lane_id() % 8))),
        read_(settled(stages + offset(lane_id() / 4, lane_id() % 4))) {
    start_tile();
  }

  // An early fill has only two stages in flight, or it would queue ahead of the loads that the last kernel waits for.
  PYOPS_DEVICE void fill() {
#pragma unroll 1
    for (int i = 0; i < plan_.stages; ++i) {
      if (plan_.is_early) cp_async_wait<1>();
      load();
    }
  }

  // Gives a lane its part of the oldest stage, by step and row of its pair, and starts to refill that stage.
  PYOPS_DEVICE void take(uint4 (&weights)[2][2]) {
    cp_async_wait<kMaxGemvStages - 1>(plan_.stages - 1);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      weights[i / 2][i % 2] = ld_shared_v4((read_ ^ i / 2 * kStepBytes) + stage_ + i % 2 * kGemvStageBytes / 2);
    __syncwarp();
    load();
  }

 private:
  static PYOPS_DEVICE int offset(int row, int vector) { return row * kGemvRunBytes + swizzled(row, 16 * vector); }

  // A lane copies 16 bytes of each row of its pair, and of the fourth after it.
  PYOPS_DEVICE void start_tile() {
    const int byte = threadIdx.x / 32 * kGemvRunBytes + lane_id() % 8 * 16;
    bytes_left_ = row_bytes_ - byte;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = min(plan_.row(pair_ + i % 2 * 4, i / 2), p_.num_rows - 1);
      sources_[i] = settled(static_cast<const char*>(p_.weight) + int64_t{row} * row_bytes_ + byte);
    }
  }

  PYOPS_DEVICE void load() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      cp_async_or_zeros(write_ + stage_ + i * kGemvStageBytes / 4, sources_[i],
                        bytes_left_ > 0 && pair_ + i % 2 * 4 < end_);
      sources_[i] += kStrideBytes;
    }
    cp_async_commit();
    if ((stage_ += kGemvStageBytes) == plan_.stages * kGemvStageBytes) stage_ = 0;
    if ((bytes_left_ -= kStrideBytes) + lane_id() % 8 * 16 <= 0) pair_ += kGemvPairs, start_tile();
  }

  const GemvParams& p_;
  const Plan& plan_;
  const int row_bytes_;
  int pair_;
  const int end_;
  const uint32_t write_, read_;  // this lane's places in the first stage
  const char* sources_[4];
  int bytes_left_;  // in their rows
  int stage_ = 0;   // in bytes
};

// Copies tokens to shared memory as they are.
PYOPS_DEVICE void copy_tokens(const GemvParams& p, int first_token, int count, uint32_t rows) {
  const int num_vectors = p.num_columns / 8;
  const uint4* x = static_cast<const uint4*>(p.x) + int64_t{first_token} * num_vectors;
#pragma unroll 1
  for (int token = 0; token < count; ++token, x += num_vectors, rows += row_pitch(p.num_columns)) {
#pragma unroll 1
    for (int vector = threadIdx.x; vector < num_vectors; vector += kThreads)
      cp_async(rows + swizzled(token, 16 * vector), x + vector);
  }
  cp_async_commit(), cp_async_wait<0>();
}

// Eight columns of a lane's weights, in T. Moved to the foot of T's exponent, an e4m3 value is itself times a constant
// power of two. That takes a quarter of the time of cvt, but makes 480 of NaN: a row with one has NaN for its scale.
template <typename T, bool kFp8>
PYOPS_DEVICE uint4 widen(const uint4& weights, int half) {
  if constexpr (!kFp8) return weights;
  constexpr bool kHalf = std::is_same_v<T, __half>;
  const auto pair = [](uint32_t word, int i) {
    const uint32_t extended = prmt(word, i == 0 ? 0x9180 : 0xb3a2);  // two bytes, each with its sign above it
    return kHalf ? multiply_pairs<T>(extended << 7 & 0xbf80bf80, 0x5c005c00)
                 : multiply_pairs<T>(extended << 4 & 0x87f087f0, 0x7b807b80);
  };
  const uint32_t low = half ? weights.z : weights.x, high = half ? weights.w : weights.y;
  return {pair(low, 0), pair(low, 1), pair(high, 0), pair(high, 1)};
}

// `Ends` is what comes before and after the product. A thread makes one for its token, and then calls:
//
//   load_tokens(first_token, count, rows)   with all the block, to fill shared memory
//   prepare(row)                            as a round begins, if it has a pair in that round
//   store(row, first, second)               as that round ends
//   finish()                                with all the block
//
// A block has the registers that the experts' last kernel leaves free.
template <typename T, bool kFp8, typename Ends>
__global__ void PYOPS_MAX_REGISTERS(kThreads, 112)
    gemv_kernel(const __grid_constant__ GemvParams p, const __grid_constant__ Plan plan,
                const __grid_constant__ typename Ends::Params ends_params) {
  constexpr int kWidening = kFp8 ? 2 : 1;  // bytes of x for one of weights
  extern __shared__ __align__(128)
      float2 partial_sums[];  // [warps][round_pairs][tokens], the warps' stages, the tokens
  const int lane = lane_id(), warp = warp_id();
  const int round_sums = plan.round_pairs * plan.tokens;
  const uint32_t stages = shared_address(partial_sums + kGemvWarps * round_sums);
  const uint32_t tokens = stages + kGemvWarps * plan.stages * kGemvStageBytes;
  const int row_bytes = 2 * p.num_columns / kWidening, begin = plan.first_pair(blockIdx.y),
            end = plan.first_pair(blockIdx.y + 1);
  const int first_token = blockIdx.x * plan.tokens, count = min(plan.tokens, p.num_tokens - first_token);
  const int own_pair = settled(threadIdx.x / plan.tokens), own_token = threadIdx.x - own_pair * plan.tokens;
  const auto row_of = [&](int pair, int i) { return min(plan.row(pair, i), p.num_rows - 1); };

  WeightStream stream(p, plan, row_bytes, stages + warp * plan.stages * kGemvStageBytes);
  warm_up(p, p.weight), warm_up(ends_params, p.weight);
  Ends::prefetch(ends_params);
  for (int i = 0; i < 2 && begin + own_pair < end; ++i) {
    if (p.bias) prefetch_l2(static_cast<const T*>(p.bias) + row_of(begin + own_pair, i));
    if (kFp8) prefetch_l2(p.scales + row_of(begin + own_pair, i));
  }
  uint32_t inputs[2][2];  // by n8 tile and step
  for (int i = 0; i < 4; ++i) {
    const int token = min(i / 2 * 8 + lane / 4, count - 1),
              byte = warp * kGemvRunBytes + i % 2 * kStepBytes + lane % 4 * 16;
    inputs[i / 2][i % 2] = settled(tokens + token * row_pitch(p.num_columns) + swizzled(token, kWidening * byte));
  }
  if (!plan.is_early) pdl_wait();
  stream.fill();
  pdl_wait();
  Ends ends(ends_params, p, first_token + min(own_token, count - 1));
  ends.load_tokens(first_token, count, tokens);
  pdl_trigger();

#pragma unroll 1
  for (int round = begin; round < end; round += plan.round_pairs) {
    const int round_end = min(round + plan.round_pairs, end), pair = round + own_pair;
    const bool finishes = own_token < count && pair < round_end;
    float scales[2] = {1, 1};
    T biases[2] = {};
    if (finishes) {
      ends.prepare(plan.row(pair, 0));
      for (int i = 0; i < 2; ++i) {
        if (kFp8) scales[i] = p.scales[row_of(pair, i)];
        if (p.bias) biases[i] = static_cast<const T*>(p.bias)[row_of(pair, i)];
      }
    }
    __syncthreads();  // The tokens are there, and the last round's sums have been read.

#pragma unroll 1
    for (int tile = round; tile < round_end; tile += kGemvPairs) {
      float sums[2][4] = {};
      const int bytes_left = settled(row_bytes - warp * kGemvRunBytes - lane % 4 * 16);
#pragma unroll 1
      for (int byte = 0; byte < row_bytes - warp * kGemvRunBytes; byte += kStrideBytes) {
        uint4 weights[2][2];
        stream.take(weights);
        uint32_t a[2 * kWidening][2][4];
#pragma unroll
        for (int i = 0; i < 2 * kWidening; ++i)
          as_operands(a[i], widen<T, kFp8>(weights[i / kWidening][0], i % 2),
                      widen<T, kFp8>(weights[i / kWidening][1], i % 2));
#pragma unroll
        for (int n8 = 0; n8 < 2; ++n8) {
          if (n8 == 1 && count <= 8) break;
#pragma unroll
          for (int i = 0; i < 2 * kWidening; ++i) {
            const int step = i / kWidening;
            const uint32_t address = inputs[n8][step] + kWidening * byte + i % kWidening * 16;
            const uint4 b = byte + step * kStepBytes < bytes_left ? ld_shared_v4(address) : uint4{};
            mma<T>(sums[n8], a[i][0], b.x, b.y), mma<T>(sums[n8], a[i][1], b.z, b.w);
          }
        }
      }
      float2* target = partial_sums + warp * round_sums + (tile - round + lane / 4) * plan.tokens;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (const int token = i / 2 * 8 + lane % 4 * 2 + i % 2; token < count)
          target[token] = {sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]};
      }
    }

    __syncthreads();
    if (!finishes) continue;
    float2 total = {};
#pragma unroll
    for (int i = 0; i < kGemvWarps; ++i) {
      const float2 part = partial_sums[i * round_sums + threadIdx.x];
      total.x += part.x, total.y += part.y;
    }
    ends.store(plan.row(pair, 0), fmaf(total.x, scales[0], biases[0]), fmaf(total.y, scales[1], biases[1]));
  }
  ends.finish();
}

template <template <typename> class Ends, typename EndsParams>
Status launch(const GemvParams& p, int span, const EndsParams& ends, Stream stream) {
  constexpr int kMaxSumBytes = kGemvWarps * kThreads * sizeof(float2);
  const int room = std::min(kAllSharedBytes, device_attribute<cudaDevAttrMaxSharedMemoryPerBlockOptin>(stream.device));
  const int pitch = row_pitch(p.num_columns), num_pairs = ceil_div(p.num_rows, 2);
  const auto [tokens, row_blocks, stages] =
      choose_gemv(p.num_tokens, p.num_rows, pitch, p.scales, room - kMaxSumBytes, describe_gpu(stream.device));
  print_config("gemv, ", p.num_tokens, " tokens, ", p.num_rows, " by ", p.num_columns, ": blocks of ", tokens,
               " tokens, ", row_blocks, " across the rows, ", stages, " stages");
  const int round_pairs =
      std::min(kThreads / tokens / kGemvPairs, ceil_div(num_pairs, row_blocks * kGemvPairs)) * kGemvPairs;
  const Plan plan{tokens,
                  num_pairs / row_blocks,
                  num_pairs % row_blocks,
                  FastDivmod(span),
                  round_pairs,
                  stages,
                  !p.is_weight_a_copy && is_capturing(stream)};
  const int sum_bytes = kGemvWarps * round_pairs * tokens * sizeof(float2);
  const LaunchShape shape{dim3(ceil_div(p.num_tokens, tokens), row_blocks), kThreads,
                          sum_bytes + kGemvWarps * stages * kGemvStageBytes + tokens * pitch};
  return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
    return visit_bool(p.scales, [&](auto is_fp8) {
      return launch_kernel<gemv_kernel<T, is_fp8, Ends<T>>, kAllSharedBytes>(shape, stream, p, plan, ends);
    });
  });
}

}  // namespace pyops::gemv
