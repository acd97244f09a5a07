#include "gemm/gemv.h"

#include "bindings/kv_cache.h"
#include "bindings/norm.h"
#include "bindings/op.h"

namespace pyops {

template <typename Params>
struct WithCopies {
  Params params;
  Copies copies;
};

inline Status launch(const WithCopies<GemvParams>& gemv, CudaCall& call) {
  return launch_gemv(gemv.params, call.stream());
}
inline Status launch(const WithCopies<QkvParams>& qkv, CudaCall& call) {
  return launch_qkv_gemv(qkv.params, call.stream());
}

namespace {

GemvParams describe_gemv(const Argument& x, const Argument& weight, const OptionalTensor& bias_tensor,
                         const OptionalTensor& scale_tensor, Copies& copies) {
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
    return copies.contiguous<void>(vector);
  };
  const void* rows = copies.contiguous<void>(weight, 16);
  return {.weight = rows,
          .scales = static_cast<float*>(for_each_row("weight_scale", scale_tensor, ScalarType::Float)),
          .bias = for_each_row("bias", bias_tensor, x.scalar_type),
          .num_tokens = bounded(x.sizes[0], "the tokens of x"),
          .num_rows = bounded(weight.sizes[0], "the rows of weight"),
          .num_columns = static_cast<int>(columns),
          .dtype = x.dtype(),
          .is_weight_a_copy = rows != weight.data};
}

WithCopies<GemvParams> gemv(Results& results, const Tensor& x_tensor, const Tensor& weight, const OptionalTensor& bias,
                            const OptionalTensor& weight_scale) {
  const Argument x("x", x_tensor);
  WithCopies<GemvParams> call;
  call.params = describe_gemv(x, {"weight", weight}, bias, weight_scale, call.copies);
  const int64_t shape[] = {x.sizes[0], call.params.num_rows};
  call.params.x = call.copies.contiguous<void>(x, 16), call.params.out = results.out(x, shape).data;
  return call;
}

WithCopies<QkvParams> qkv_gemv(Results& results, const Tensor& x_tensor, const OptionalTensor& residual,
                               const Tensor& norm_weight, double eps, const Tensor& weight, const OptionalTensor& bias,
                               const OptionalTensor& weight_scale, const Tensor& positions, const Tensor& cos_sin,
                               const Tensor& k_cache, const Tensor& v_cache, const Tensor& slots,
                               const OptionalTensor& k_scale, const OptionalTensor& v_scale) {
  const Argument x("x", x_tensor), k("k_cache", k_cache);
  WithCopies<QkvParams> call;
  auto& [projection, norm, rope] = call.params;
  projection = describe_gemv(x, {"weight", weight}, bias, weight_scale, call.copies);
  k.expect_rank(4, "[pages, page_size, kv_heads, dim]");
  const int64_t head_dim = std::max<int64_t>(k.sizes[3], 1),
                num_q_heads = projection.num_rows / head_dim - 2 * k.sizes[2];
  if (projection.num_rows % head_dim != 0 || num_q_heads < 1) {
    refuse("weight must have the rows of some query heads, and of k_cache's heads twice, got ", projection.num_rows,
           " rows and a k_cache of shape ", describe(k.sizes));
  }
  const int64_t shape[] = {x.sizes[0], num_q_heads, k.sizes[3]};
  Argument q = results.out(x, shape);
  q.name = "q";
  norm =
      describe_norm(x, optional_argument("residual", residual), {"norm_weight", norm_weight}, eps, false, std::nullopt);
  rope = describe_append(q, num_q_heads, k_cache, v_cache, slots, {k_scale}, {v_scale});
  describe_rotation(rope, q, positions, cos_sin);
  return call;
}

PYOPS_DEFINE_OP(gemv, 1, "Tensor x, Tensor weight, Tensor? bias, Tensor? weight_scale")
PYOPS_DEFINE_OP(qkv_gemv, 1,
                "Tensor x, Tensor(a!)? residual, Tensor norm_weight, float eps, Tensor weight, Tensor? bias, "
                "Tensor? weight_scale, Tensor positions, Tensor cos_sin, Tensor(b!) k_cache, Tensor(c!) v_cache, "
                "Tensor slots, Tensor? k_scale, Tensor? v_scale")

}  // namespace
}  // namespace pyops
