#include "attention/merge_attention.h"

#include "bindings/kv_cache.h"
#include "bindings/op.h"

namespace pyops {
namespace {

MergeParams merge_attention(Call& call, const Argument& out_a, const Argument& lse_a, const Argument& out_b,
                            const Argument& lse_b) {
  out_a.expect_dtype(kFloats);
  const int64_t dim = out_a.rank() > 0 ? out_a.sizes.back() : 0;
  if (dim == 0 || dim % 8 != 0 || dim > kMaxMergeDim) {
    refuse("out_a must have shape [..., dim], with dim a multiple of 8 from 8 to ", kMaxMergeDim, ", got ",
           describe(out_a.sizes));
  }
  const Sizes rows = out_a.sizes.slice(0, out_a.rank() - 1);
  const Argument out = call.out(out_a);
  out.expect_like(out_a);
  out.expect_contiguous();
  out.expect_vector_rows();

  MergeParams params{.out = out.data,
                     .lse = call.result<float>(rows, out_a),
                     .num_rows = bounded(out_a.numel / dim, "the rows of out_a"),
                     .dim = static_cast<int>(dim),
                     .dtype = out_a.dtype()};
  for (int side = 0; side < 2; ++side) {
    const Argument &side_out = side == 0 ? out_a : out_b, &side_lse = side == 0 ? lse_a : lse_b;
    side_out.expect_like(out_a);
    side_lse.expect(out_a, {ScalarType::Float}, rows, "that of out_a without dim");
    out.expect_same_as_or_apart_from(side_out);
    out.expect_apart_from(side_lse);
    params.side_outs[side] = call.contiguous<void>(side_out, 16);
    params.side_lses[side] = call.contiguous<float>(side_lse);
  }
  return params;
}

PYOPS_DEFINE_OP_WITH_OUT(merge_attention, launch_merge_attention, 2,
                         "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b")

}  // namespace
}  // namespace pyops
