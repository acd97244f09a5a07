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

  PYOPS_DEVICE void load_tokens(int first_token, int count, uint32_t rows) {
    const NormParams& n = plan_.norm;
    if (n.num_rows == 0) return gemv::copy_tokens(p_, first_token, count, rows);

    // The tiles' sums are not in use yet.
    extern __shared__ __align__(128) WarpSums warp_sums[];
    const int row = norm_row(), row_warps = plan_.shape.num_warps.value;
    typename Norm::Part values, addends = {};
    typename Norm::Weights gains;
    if (row < count) {
      norm().load(values, vectors_of(n.x, row));
      if (n.residual.data) norm().load(addends, vectors_of(n.residual, row));
      norm().load_weights(gains);
      store_warp_sum(warp_sums[row], threadIdx.x / 32 - row * row_warps, row_warps,
                     norm().add(residual_, values, addends));
    }
    __syncthreads();
    if (plan_.counter && threadIdx.x == gemv::kThreads - 1) arrival_ = atom_inc(plan_.counter, gridDim.y);
    if (row >= count) return;
    for (int i = 0; i < kVectorsPerThread; ++i) values[i] = residual_[i];
    norm().scale(values, gains, warp_sums[row]), norm().st_shared(rows, row, values);
  }

  // As in rope_append_kv, a token that is out of range keeps its q as it is, and writes nothing to the cache.
  PYOPS_DEVICE void prepare(int row) {
    const RopeParams& r = plan_.rope;
    const QkvHead head = r.head(row >> (r.cache.head_dim == 64 ? 6 : 7));
    const int column = row & (r.cache.head_dim - 1);
    const bool is_live = r.has_position(position_) && r.has_slot(slot_);

    turns_ = is_live && !head.is_v, is_fp8_ = !head.is_q && r.cache.is_fp8;
    if (turns_) {
      const float* angles = r.cos_sin + position_ * r.cos_sin_stride + column;
      cos_ = angles[0], sin_ = angles[r.cache.head_dim / 2];
    }
    if (is_fp8_) scale_ = r.scale(head);
    target_ = head.is_q ? r.q.at(0, token_, head.index) : is_live ? r.in_cache(head, slot_) : nullptr;
    if (target_) target_ += column * (is_fp8_ ? 1 : 2);
  }

  PYOPS_DEVICE void store(int, T first, T second) const {
    if (!target_) return;
    const float x = first, y = second;
    const float halves[] = {turns_ ? fmaf(x, cos_, -y * sin_) : x, turns_ ? fmaf(y, cos_, x * sin_) : y};
    for (int i = 0, place = 0; i < 2; ++i, place += plan_.rope.cache.head_dim / 2)
      is_fp8_ ? st_global(target_ + place, __nv_fp8_e4m3(halves[i] / scale_).__x)
              : st_global(target_ + 2 * place, T{halves[i]});
  }

  PYOPS_DEVICE void finish() const {
    if (__syncthreads_or(arrival_ == gridDim.y - 1) && norm_row() < p_.num_tokens)
      norm().store(vectors_of(plan_.norm.residual, norm_row()), residual_);
  }

 private:
  // Each warp stands in for one of the norm's, in one row.
  using Norm = NormWarp<T>;
  PYOPS_DEVICE int norm_row() const { return plan_.shape.num_warps.quotient(threadIdx.x / 32); }
  PYOPS_DEVICE Norm norm() const {
    return {plan_.norm, plan_.shape, plan_.shape.num_warps.remainder(threadIdx.x / 32)};
  }

  const QkvPlan& plan_;
  const GemvParams& p_;
  int token_;
  int64_t position_, slot_;
  bool turns_, is_fp8_;
  float cos_, sin_, scale_;
  char* target_;
  typename Norm::Part residual_;
  uint32_t arrival_ = ~0u;
};

}  // namespace

Status launch_qkv_gemv(const QkvParams& p, Stream stream) {
  GemvParams projection = p.gemv;
  if (projection.num_tokens == 0) return cudaSuccess;
  QkvPlan plan{p.norm, NormShape(p.norm), p.rope};
  if (int64_t{projection.num_tokens} * plan.shape.num_warps.value > kGemvWarps || !is_aligned(p.norm)) {
    projection.x = stream.scratch<uint16_t>(int64_t{projection.num_tokens} * projection.num_columns);
    plan.norm.out = {const_cast<void*>(projection.x), 1, {projection.num_columns}};
    PYOPS_TRY(launch_rms_norm(plan.norm, stream));
    plan.norm.num_rows = 0;
  } else if (p.norm.residual.data) {
    PYOPS_TRY(find_counters(stream, &plan.counter));
  }
  return gemv::launch<QkvEnds>(projection, p.rope.cache.head_dim / 2, plan, stream);
}

}  // namespace pyops
