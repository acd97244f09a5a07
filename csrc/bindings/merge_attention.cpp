#include "attention/merge_attention.h"

#include "bindings/kv_cache.h"
#include "bindings/op.h"

namespace pyops {
namespace {

MergeParams merge_attention(Call& call, const Tensor& out_a, const Tensor& lse_a, const Tensor& out_b,
                            const Tensor& lse_b) {
  const Argument outs[] = {{"out_a", out_a}, {"out_b", out_b}}, lses[] = {{"lse_a", lse_a}, {"lse_b", lse_b}};
  const Argument& first = outs[0];
  first.expect_float();
  const int64_t dim = first.rank() > 0 ? first.sizes.back() : 0;
  if (dim == 0 || dim % 8 != 0 || dim > kMaxMergeDim) {
    refuse("out_a must have shape [..., dim], with dim a multiple of 8 from 8 to ", kMaxMergeDim, ", got ",
           describe(first.sizes));
  }
  const Sizes rows = first.sizes.first(first.rank() - 1);
  const Argument out = call.out(first);
  out.expect_like(first);
  out.expect_contiguous();
  out.expect_vector_rows();

  MergeParams params{.out = out.data,
                     .lse = call.result<float>(rows, first),
                     .num_rows = bounded(first.numel / dim, "the rows of out_a"),
                     .dim = static_cast<int>(dim),
                     .dtype = first.dtype()};
  for (int side = 0; side < 2; ++side) {
    outs[side].expect_like(first);
    lses[side].expect_device_of(first);
    lses[side].expect_dtype({ScalarType::Float});
    lses[side].expect_shape(rows, "that of out_a without dim");
    out.expect_same_as_or_apart_from(outs[side]);
    out.expect_apart_from(lses[side]);
    params.side_outs[side] = call.contiguous<void>(outs[side], 16);
    params.side_lses[side] = call.contiguous<float>(lses[side]);
  }
  return params;
}

PYOPS_DEFINE_OP_WITH_OUT(merge_attention, launch_merge_attention, 2,
                         "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b")

}  // namespace
}  // namespace pyops
