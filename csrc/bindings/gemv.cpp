#include "gemm/gemv.h"

#include "bindings/kv_cache.h"
#include "bindings/norm.h"
#include "bindings/op.h"

namespace pyops {
namespace {

GemvParams describe_gemv(Call& call, const Argument& x, const Argument& weight, const OptionalArgument& bias,
                         const OptionalArgument& scale) {
  x.expect_tensor_core_dtype();
  x.expect_rank(2, "[tokens, columns]");
  const int64_t columns = x.sizes[1];
  if (columns < 1 || columns % kGemvColumnMultiple != 0 || columns > kMaxGemvWidth) {
    refuse("x must have a multiple of ", kGemvColumnMultiple, " columns, up to ", kMaxGemvWidth, ", got shape ",
           describe(x.sizes));
  }
  weight.expect_matrix(x, scale ? ScalarType::Float8_e4m3fn : x.scalar_type, "[rows, columns]");
  weight.expect_shape({weight.sizes[0], columns}, "rows, and the columns of x");
  const auto for_each_row = [&](const OptionalArgument& vector, ScalarType type) -> void* {
    if (!vector) return nullptr;
    vector->expect(x, {type}, {weight.sizes[0]}, "the rows of weight");
    return call.contiguous<void>(*vector);
  };
  const void* rows = call.contiguous<void>(weight, 16);
  return {.weight = rows,
          .scales = static_cast<float*>(for_each_row(scale, ScalarType::Float)),
          .bias = for_each_row(bias, x.scalar_type),
          .num_tokens = bounded(x.sizes[0], "the tokens of x"),
          .num_rows = bounded(weight.sizes[0], "the rows of weight"),
          .num_columns = static_cast<int>(columns),
          .dtype = x.dtype(),
          .is_weight_a_copy = rows != weight.data};
}

GemvParams gemv(Call& call, const Argument& x, const Argument& weight, const OptionalArgument& bias,
                const OptionalArgument& weight_scale) {
  GemvParams params = describe_gemv(call, x, weight, bias, weight_scale);
  params.x = call.contiguous<void>(x, 16), params.out = call.out(x, {x.sizes[0], params.num_rows}).data;
  return params;
}

QkvParams qkv_gemv(Call& call, const Argument& x, const OptionalArgument& residual, const Argument& norm_weight,
                   double eps, const Argument& weight, const OptionalArgument& bias,
                   const OptionalArgument& weight_scale, const Argument& positions, const Argument& cos_sin,
                   const Argument& k_cache, const Argument& v_cache, const Argument& slots,
                   const OptionalArgument& k_scale, const OptionalArgument& v_scale) {
  QkvParams params;
  auto& [projection, norm, rope] = params;
  projection = describe_gemv(call, x, weight, bias, weight_scale);
  k_cache.expect_rank(4, "[pages, page_size, kv_heads, dim]");
  const int64_t head_dim = std::max<int64_t>(k_cache.sizes[3], 1),
                num_q_heads = projection.num_rows / head_dim - 2 * k_cache.sizes[2];
  if (projection.num_rows % head_dim != 0 || num_q_heads < 1) {
    refuse("weight must have the rows of some query heads, and of k_cache's heads twice, got ", projection.num_rows,
           " rows and a k_cache of shape ", describe(k_cache.sizes));
  }
  const Argument q = call.out(x, {x.sizes[0], num_q_heads, k_cache.sizes[3]}).named("q");
  norm = describe_norm(x, residual, norm_weight, eps, false, std::nullopt);
  rope = describe_append(q, num_q_heads, k_cache, v_cache, slots, {k_scale}, {v_scale});
  describe_rotation(rope, q, positions, cos_sin);
  return params;
}

PYOPS_DEFINE_OP(gemv, launch_gemv, 1, "Tensor x, Tensor weight, Tensor? bias, Tensor? weight_scale")
PYOPS_DEFINE_OP(qkv_gemv, launch_qkv_gemv, 1,
                "Tensor x, Tensor(a!)? residual, Tensor norm_weight, float eps, Tensor weight, Tensor? bias, "
                "Tensor? weight_scale, Tensor positions, Tensor cos_sin, Tensor(b!) k_cache, Tensor(c!) v_cache, "
                "Tensor slots, Tensor? k_scale, Tensor? v_scale")

}  // namespace
}  // namespace pyops
