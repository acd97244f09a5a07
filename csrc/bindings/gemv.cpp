#include "gemm/gemv.h"

#include "bindings/kv_cache.h"
#include "bindings/norm.h"
#include "bindings/op.h"

namespace pyops {
namespace {

GemvParams describe_gemv(Call& call, const Argument& x, const Argument& weight, const OptionalTensor& bias_tensor,
                         const OptionalTensor& scale_tensor) {
  x.is_cuda() ? x.expect_dtype({ScalarType::BFloat16, ScalarType::Half}) : x.expect_float();
  x.expect_rank(2, "[tokens, columns]");
  const int64_t columns = x.sizes[1];
  if (columns < 1 || columns % kGemvColumnMultiple != 0 || columns > kMaxGemvWidth) {
    refuse("x must have a multiple of ", kGemvColumnMultiple, " columns, up to ", kMaxGemvWidth, ", got shape ",
           describe(x.sizes));
  }
  weight.expect_device_of(x);
  weight.expect_dtype({scale_tensor ? ScalarType::Float8_e4m3fn : x.scalar_type});
  weight.expect_rank(2, "[rows, columns]");
  weight.expect_shape({weight.sizes[0], columns}, "rows, and the columns of x");
  const auto for_each_row = [&](const char* name, const OptionalTensor& tensor, ScalarType type) -> void* {
    if (!tensor) return nullptr;
    const Argument vector(name, *tensor);
    vector.expect_device_of(x);
    vector.expect_dtype({type});
    vector.expect_shape({weight.sizes[0]}, "the rows of weight");
    return call.contiguous<void>(vector);
  };
  const void* rows = call.contiguous<void>(weight, 16);
  return {.weight = rows,
          .scales = static_cast<float*>(for_each_row("weight_scale", scale_tensor, ScalarType::Float)),
          .bias = for_each_row("bias", bias_tensor, x.scalar_type),
          .num_tokens = bounded(x.sizes[0], "the tokens of x"),
          .num_rows = bounded(weight.sizes[0], "the rows of weight"),
          .num_columns = static_cast<int>(columns),
          .dtype = x.dtype(),
          .is_weight_a_copy = rows != weight.data};
}

GemvParams gemv(Call& call, const Tensor& x_tensor, const Tensor& weight, const OptionalTensor& bias,
                const OptionalTensor& weight_scale) {
  const Argument x("x", x_tensor);
  GemvParams params = describe_gemv(call, x, {"weight", weight}, bias, weight_scale);
  const int64_t shape[] = {x.sizes[0], params.num_rows};
  params.x = call.contiguous<void>(x, 16), params.out = call.out(x, shape).data;
  return params;
}

QkvParams qkv_gemv(Call& call, const Tensor& x_tensor, const OptionalTensor& residual, const Tensor& norm_weight,
                   double eps, const Tensor& weight, const OptionalTensor& bias, const OptionalTensor& weight_scale,
                   const Tensor& positions, const Tensor& cos_sin, const Tensor& k_cache, const Tensor& v_cache,
                   const Tensor& slots, const OptionalTensor& k_scale, const OptionalTensor& v_scale) {
  const Argument x("x", x_tensor), k("k_cache", k_cache);
  QkvParams params;
  auto& [projection, norm, rope] = params;
  projection = describe_gemv(call, x, {"weight", weight}, bias, weight_scale);
  k.expect_rank(4, "[pages, page_size, kv_heads, dim]");
  const int64_t head_dim = std::max<int64_t>(k.sizes[3], 1),
                num_q_heads = projection.num_rows / head_dim - 2 * k.sizes[2];
  if (projection.num_rows % head_dim != 0 || num_q_heads < 1) {
    refuse("weight must have the rows of some query heads, and of k_cache's heads twice, got ", projection.num_rows,
           " rows and a k_cache of shape ", describe(k.sizes));
  }
  const int64_t shape[] = {x.sizes[0], num_q_heads, k.sizes[3]};
  Argument q = call.out(x, shape);
  q.name = "q";
  norm =
      describe_norm(x, optional_argument("residual", residual), {"norm_weight", norm_weight}, eps, false, std::nullopt);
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
