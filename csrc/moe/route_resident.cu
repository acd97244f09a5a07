// The router for tiles whose rows lie whole in shared memory: a few tokens, or any number that need the norm first.

#include "common/divisor.h"
#include "moe/route_tile.cuh"
#include "norm/arithmetic.cuh"

namespace pyops {
namespace {

constexpr int kFewTokens = 64;
constexpr int kMostSharedBytes = 227 * 1024;

constexpr int row_pitch(const RouteParams& p) { return ceil_div(2 * static_cast<int>(p.hidden), 128) * 128; }

// Where the norm's warps leave their sums, after the rows.
constexpr int kSumVectors = kMaxNormThreads / 32 / 4;
constexpr int bytes_per_token(const RouteParams& p) { return row_pitch(p) + kSumVectors * sizeof(float4); }

// A tile's rows, in shared memory and in the caller's tensors.
template <typename T>
struct Rows {
  using Values = Vector<T, 8>;

  const RouteParams& p;
  char* memory;
  int64_t first_token;
  int count;

  PYOPS_DEVICE int num_vectors() const { return static_cast<int>(p.hidden) / 8; }
  PYOPS_DEVICE Values* shared(int row, int vector) const {
    return reinterpret_cast<Values*>(memory + row * row_pitch(p) + swizzled(row, 16 * vector));
  }
  PYOPS_DEVICE float4* warp_sums(int row) const {
    return reinterpret_cast<float4*>(memory + count * row_pitch(p)) + row * kSumVectors;
  }
  PYOPS_DEVICE const Values* x(int64_t row) const {
    return reinterpret_cast<const Values*>(static_cast<const T*>(p.x.data) + (first_token + row) * p.x.row_stride);
  }
  PYOPS_DEVICE Values* of(const NormTensor& tensor, int64_t row) const {
    return reinterpret_cast<Values*>(static_cast<T*>(tensor.data) + (first_token + row) * tensor.row_strides[0]);
  }

  PYOPS_DEVICE void prefetch(int64_t begin, int64_t end) const {
    for (int64_t row = begin + threadIdx.x / 32; row < min(end, p.routing.num_tokens - first_token); row += kRouteWarps) {
      prefetch_l2_range(x(row), 16 * num_vectors());
      if (p.norm.num_rows > 0) prefetch_l2_range(of(p.norm.residual, row), 16 * num_vectors());
    }
  }

  PYOPS_DEVICE void copy() const {
    for (int row = 0; row < count; ++row) {
      for (int vector = threadIdx.x; vector < num_vectors(); vector += kRouteThreads)
        copy_async(shared_address(shared(row, vector)), x(row) + vector);
    }
    commit_copies();
    wait_for_copies<0>();
  }
};

// Our warps stand in for those that rms_norm would give a row. Each takes one's place in every so many rows.
template <typename T>
class Norm {
 public:
  using Values = Vector<T, 8>;

  PYOPS_DEVICE Norm(const Rows<T>& rows, Divisor norm_warps) : rows_(rows), num_warps_(norm_warps.value) {
    row_step_ = max(norm_warps.quotient(kRouteWarps), 1);
    first_warp_ = norm_warps.remainder(threadIdx.x / 32), first_row_ = norm_warps.quotient(threadIdx.x / 32);
    if (first_row_ >= row_step_) first_warp_ = num_warps_;
  }

  template <int kBatch>
  PYOPS_DEVICE void add_residual(bool stores) const {
    const NormParams& p = rows_.p.norm;
    for (int warp = first_warp_; warp < num_warps_; warp += kRouteWarps) {
      for (int first = first_row_; first < rows_.count; first += kBatch * row_step_) {
        Values values[kBatch][kVectorsPerThread], addends[kBatch][kVectorsPerThread];
#pragma unroll
        for (int j = 0, row = first; j < kBatch; ++j, row += row_step_) {
          if (row >= rows_.count) break;
          for_each_vector(warp, [&](int i, int vector) {
            values[j][i] = load_vector(rows_.x(row) + vector);
            addends[j][i] = load_vector(rows_.of(p.residual, row) + vector);
          });
        }
#pragma unroll
        for (int j = 0, row = first; j < kBatch; ++j, row += row_step_) {
          if (row >= rows_.count) break;
          float squares = 0;
          for_each_vector(warp, [&](int i, int vector) {
            const Values sum = add(values[j][i], addends[j][i]);
            store_vector(rows_.shared(row, vector), sum);
            if (stores) store_vector(rows_.of(p.residual, row) + vector, sum);
            squares = add_squares(squares, sum);
          });
          store_warp_sum(rows_.warp_sums(row), warp, num_warps_, squares);
        }
      }
    }
  }

  PYOPS_DEVICE void scale(float inverse_width, bool stores_residual, bool stores_out) const {
    const NormParams& p = rows_.p.norm;
    for (int warp = first_warp_; warp < num_warps_ && first_row_ < rows_.count; warp += kRouteWarps) {
      Vector<float, 8> weights[kVectorsPerThread];
      if (p.weight_dtype == Dtype::kFp32) {
        load_weights<float>(weights, warp);
      } else {
        load_weights<T>(weights, warp);
      }
#pragma unroll 2
      for (int row = first_row_; row < rows_.count; row += row_step_) {
        Values sums[kVectorsPerThread];
        for_each_vector(warp, [&](int i, int vector) { sums[i] = load_vector(rows_.shared(row, vector)); });
        const float factor = inverse_rms(rows_.warp_sums(row), num_warps_, inverse_width, p.eps);
        for_each_vector(warp, [&](int i, int vector) {
          const Values result = normalize(sums[i], factor, weights[i], false);
          store_vector(rows_.shared(row, vector), result);
          if (stores_residual) store_vector(rows_.of(p.residual, row) + vector, sums[i]);
          if (stores_out) store_vector(rows_.of(p.out, row) + vector, result);
        });
      }
    }
  }

  PYOPS_DEVICE void warm_weights() const {
    const NormParams& p = rows_.p.norm;
    for (int byte = threadIdx.x * 32; byte < p.width * size_in_bytes(p.weight_dtype); byte += kRouteThreads * 32)
      prefetch_l1(static_cast<const char*>(p.weight) + byte);
  }

 private:
  template <typename Body>
  PYOPS_DEVICE void for_each_vector(int warp, Body body) const {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      if (const int vector = (i * num_warps_ + warp) * 32 + threadIdx.x % 32; vector < rows_.num_vectors())
        body(i, vector);
    }
  }

  template <typename Weight>
  PYOPS_DEVICE void load_weights(Vector<float, 8> (&weights)[kVectorsPerThread], int warp) const {
    Vector<Weight, 8> stored[kVectorsPerThread];
    const auto* source = static_cast<const Vector<Weight, 8>*>(rows_.p.norm.weight);
    for_each_vector(warp, [&](int i, int vector) { stored[i] = load_vector(source + vector); });
#pragma unroll
    for (int i = 0; i < 8 * kVectorsPerThread; ++i) weights[i / 8].values[i % 8] = stored[i / 8].values[i % 8];
  }

  const Rows<T>& rows_;
  int num_warps_;
  int first_warp_;
  int first_row_;
  int row_step_;
};

template <typename T, bool kFew>
using Tile = std::conditional_t<kFew, RouteTile<T, 1, 1, 12>, RouteTile<T, 4, 2, 4>>;

struct NormPlan {
  Divisor num_warps;
  float inverse_width;
  int resident_blocks;
  int rows_ahead;
};

template <typename T, bool kFew>
__global__ void __launch_bounds__(kRouteThreads, 1)
    route_resident_kernel(const __grid_constant__ RouteParams p, const __grid_constant__ Tiling tiling, NormPlan plan) {
  extern __shared__ __align__(128) char memory[];
  Tile<T, kFew> tile(p, tiling);
  const Rows<T> rows{p, memory, tile.first_token, tile.count};
  if (kFew) warm_up(p, p.x.data), warm_up(tiling, p.x.data);
  tile.prefetch_weights();
  if (blockIdx.y == 0) rows.prefetch(0, kFew ? tile.count : min(tile.count, plan.rows_ahead));
  wait_for_earlier_kernels();

  if (kFew) tile.start();
  if (kFew && p.norm.num_rows == 0) {
    rows.copy();
  } else {
    // Blocks that share tokens may overwrite them only once all have read them. The last to have done so writes.
    const Norm<T> norm(rows, plan.num_warps);
    const bool is_split = gridDim.y > 1;
    norm.warm_weights();
    norm.template add_residual<kFew ? 2 : 4>(!is_split);
    __syncthreads();
    uint32_t* counter = tiling.counters + 1 + kMaxSplitTiles + blockIdx.x;
    const bool writes = !is_split || __syncthreads_or(threadIdx.x == 0 && take_ticket(counter, gridDim.y) == gridDim.y - 1);
    if (!kFew) tile.start();
    norm.scale(plan.inverse_width, is_split && writes, writes);
    if (!kFew) {  // Memory would idle during the products, so it starts on the tile that will take this one's place.
      const int64_t next = int64_t{plan.resident_blocks} * tiling.tokens;
      rows.prefetch(next, next + min(tiling.tokens, plan.rows_ahead));
    }
  }
  __syncthreads();
  tile.project(row_pitch(p), [&](int) { return shared_address(memory); });
  tile.finish(memory);
}

}  // namespace

bool fits_route_resident(const RouteParams& p) {
  const bool has_norm = p.norm.num_rows > 0;
  return (has_norm ? fits_registers(p.norm) : p.routing.num_tokens <= kFewTokens) &&
         p.hidden <= kPortableSharedBytes / 4;
}

Status launch_route_resident(const RouteParams& p, ScratchAllocator& scratch, Queue queue) {
  const int num_sms = device_attribute<cudaDevAttrMultiProcessorCount>(queue.device);
  const int room = use_hopper_kernels(queue.device) ? kMostSharedBytes : kPortableSharedBytes;
  const bool has_norm = p.norm.num_rows > 0;
  const NormPlan plan{Divisor(has_norm ? norm_warps(p.norm) : 1), 1.f / static_cast<float>(p.hidden), num_sms, tune("ROWS", 12)};
  return visit_16_bit_type(p.dtype, [&]<typename T>(T) {
    return visit_bool(p.routing.num_tokens <= kFewTokens, [&](auto few) {
      static_assert(Tile<T, few>::kSharedBytes <= kPortableSharedBytes);
      const int most_tokens = std::min<int>(few ? 8 : tune("TOK", 32), std::bit_floor<unsigned>(room / bytes_per_token(p)));
      const TileSize size = few ? choose_tile(p.routing, {most_tokens, 16}, {1, tune("LEAST", 4)}, 1 + has_norm, tune("MOST", num_sms / 2))
                                : choose_tile(p.routing, {most_tokens, 256}, {2, 32}, 2, num_sms);
      const int shared_bytes = std::max(size.tokens * bytes_per_token(p), Tile<T, few>::kSharedBytes);
      return launch_tiles(p.routing, size, scratch, queue, [&](dim3 grid, const Tiling& tiling) {
        return launch_kernel<route_resident_kernel<T, few>, kMostSharedBytes>({grid, kRouteThreads, shared_bytes},
                                                                              queue, p, tiling, plan);
      });
    });
  });
}

}  // namespace pyops
