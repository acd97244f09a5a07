// The QKV projection, with add_rms_norm before it and rope_append_kv after it, and with their bits: see gemv.cuh.
//
// Every block works out the norm. The last to have read the residual adds x to it. A pair of rows is the two halves of
// a head that RoPE turns together.

#include "common/counters.h"
#include "gemm/gemv.cuh"
#include "norm/norm_warp.cuh"

namespace pyops {
namespace {

struct QkvPlan {
  NormParams norm;  // of no rows, if that is done already
  NormShape shape;
  RopeParams rope;
  uint32_t* counter;  // null if there is no residual to write
};

template <typename T>
class QkvEnds {
 public:
  using Params = QkvPlan;

  static PYOPS_DEVICE void prefetch(const QkvPlan& plan) {
    if (blockIdx.y == 0 && threadIdx.x < 32 && plan.norm.num_rows > 0)
      prefetch_l2_range(plan.norm.weight, static_cast<int>(plan.norm.width) * size_in_bytes(plan.norm.weight_dtype));
  }

  PYOPS_DEVICE QkvEnds(const QkvPlan& plan, const GemvParams& p, int token)
      : plan_(plan), p_(p), token_(token), position_(plan.rope.positions[token]), slot_(plan.rope.slots[token]) {}

  template <int kWarps>
  PYOPS_DEVICE void load_tokens(int first_token, int count, uint32_t rows) {
    const NormParams& n = plan_.norm;
    if (n.num_rows == 0) return gemv::copy_tokens(p_, first_token, count, rows);

    // Each warp stands in for one of the norm's, in one row. The tiles' sums are not in use yet.
    using Norm = NormWarp<T>;
    extern __shared__ __align__(128) WarpSums warp_sums[];
    const FastDivmod& row_warps = plan_.shape.num_warps;
    const int warp = threadIdx.x / 32, rows_at_once = row_warps.quotient(kWarps), own_row = row_warps.quotient(warp);
    const Norm norm(n, plan_.shape, row_warps.remainder(warp));
#pragma unroll 1
    for (int row = own_row; row - own_row < count; row += rows_at_once) {
      const bool has_row = own_row < rows_at_once && row < count;
      typename Norm::Part values, addends = {};
      typename Norm::Weights gains;
      if (has_row) {
        norm.load(values, vectors_of(n.x, first_token + row));
        if (n.residual.data) norm.load(addends, vectors_of(n.residual, first_token + row));
        norm.load_weights(gains);
        store_warp_sum(warp_sums[row], row_warps.remainder(warp), row_warps.value, norm.add(values, values, addends));
      }
      __syncthreads();
      if (has_row) norm.scale(values, gains, warp_sums[row]), norm.st_shared(rows, row, values);
    }
    if (plan_.counter && threadIdx.x == 0) arrival_ = atom_inc(plan_.counter, gridDim.x * gridDim.y);
  }

  PYOPS_DEVICE void prepare(int row) {
    const RopeParams& r = plan_.rope;
    const float* angles = r.cos_sin + position_ * r.cos_sin_stride + (row & (r.cache.head_dim - 1));
    if (is_live()) cos_ = angles[0], sin_ = angles[r.cache.head_dim / 2];
  }

  PYOPS_DEVICE void store(int row, T first, T second) const {
    const RopeParams& r = plan_.rope;
    const int number = row >> (r.cache.head_dim == 64 ? 6 : 7), column = row & (r.cache.head_dim - 1);
    const bool is_q = number < r.num_q_heads, is_v = number >= r.num_q_heads + r.cache.num_heads;
    const int head = is_q ? number : number - r.num_q_heads - (is_v ? r.cache.num_heads : 0);
    if (!is_q && !is_live()) return;

    const float x = first, y = second;
    const bool turns = !is_v && is_live();
    const float halves[] = {turns ? fmaf(x, cos_, -y * sin_) : x, turns ? fmaf(y, cos_, x * sin_) : y};
    const int page_size = r.cache.page_size.value;
    char* target =
        is_q ? r.q.at(0, token_, head) : (is_v ? r.cache.v : r.cache.k).at(slot_ / page_size, slot_ % page_size, head);
    for (int i = 0; i < 2; ++i) {
      const int place = column + i * r.cache.head_dim / 2;
      if (is_q || !r.cache.is_fp8) {
        reinterpret_cast<T*>(target)[place] = halves[i];
      } else {
        reinterpret_cast<__nv_fp8_e4m3*>(target)[place] =
            __nv_fp8_e4m3(halves[i] / (is_v ? r.cache.v_scale : r.cache.k_scale)[head]);
      }
    }
  }

  PYOPS_DEVICE void finish() const {
    if (!__syncthreads_or(arrival_ == gridDim.x * gridDim.y - 1)) return;
    const NormParams& n = plan_.norm;
    const int num_vectors = p_.num_columns / 8;
    using Values = Vector<T, 8>;
#pragma unroll 2
    for (int i = threadIdx.x; i < p_.num_tokens * num_vectors; i += blockDim.x) {
      auto* residual = reinterpret_cast<Values*>(vectors_of(n.residual, i / num_vectors)) + i % num_vectors;
      auto* x = reinterpret_cast<const Values*>(vectors_of(n.x, i / num_vectors)) + i % num_vectors;
      store_vector(residual, add(load_vector(x), load_vector(residual)));
    }
  }

 private:
  PYOPS_DEVICE bool is_live() const {
    const RopeParams& r = plan_.rope;
    return position_ >= 0 && position_ < r.num_positions && slot_ >= 0 &&
           slot_ < int64_t{r.cache.num_pages} * r.cache.page_size.value;
  }

  const QkvPlan& plan_;
  const GemvParams& p_;
  int token_;
  int64_t position_, slot_;
  float cos_ = 1, sin_ = 0;
  uint32_t arrival_ = ~0u;
};

}  // namespace

Status launch_qkv_gemv(const QkvParams& p, ScratchAllocator& scratch, Stream stream) {
  GemvParams projection = p.gemv;
  if (projection.num_tokens == 0) return cudaSuccess;
  QkvPlan plan{p.norm, NormShape(p.norm), p.rope};
  if (projection.num_tokens > 4 || plan.shape.num_warps.value > 8 || !is_aligned(p.norm)) {
    projection.x = scratch.allocate(size_t{2} * projection.num_tokens * projection.num_columns);
    plan.norm.out = {const_cast<void*>(projection.x), 1, {projection.num_columns}};
    PYOPS_TRY(launch_rms_norm(plan.norm, stream));
    plan.norm.num_rows = 0;
  } else if (p.norm.residual.data) {
    PYOPS_TRY(find_counters(stream, &plan.counter));
  }
  return gemv::launch<QkvEnds>(projection, p.rope.cache.head_dim / 2, plan, stream);
}

}  // namespace pyops
