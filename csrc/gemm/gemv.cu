// The plain GEMV: see gemv.cuh.

#include "gemm/gemv.cuh"

namespace pyops {
namespace {

template <typename T>
class PlainEnds {
 public:
  using Params = const void*;  // It needs none, but warm_up() needs a word to read.

  static PYOPS_DEVICE void prefetch(const void*) {}

  PYOPS_DEVICE PlainEnds(const void*, const GemvParams& p, int token)
      : p_(p), out_(static_cast<T*>(p.out) + int64_t{token} * p.num_rows) {}

  PYOPS_DEVICE void load_tokens(int first_token, int count, uint32_t rows) const {
    gemv::copy_tokens(p_, first_token, count, rows);
  }

  PYOPS_DEVICE void prepare(int) const {}

  PYOPS_DEVICE void store(int row, T first, T second) const {
    out_[row] = first;
    if (row + 1 < p_.num_rows) out_[row + 1] = second;
  }

  PYOPS_DEVICE void finish() const {}

 private:
  const GemvParams& p_;
  T* out_;
};

}  // namespace

Status launch_gemv(const GemvParams& p, Stream stream) {
  return p.num_tokens == 0 || p.num_rows == 0 ? cudaSuccess : gemv::launch<PlainEnds>(p, 1, p.x, stream);
}

}  // namespace pyops
