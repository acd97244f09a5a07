#include "bindings/norm.h"

#include <cmath>

#include "bindings/op.h"

namespace pyops {
namespace {

// Lists the leading dimensions innermost first, merging neighbours that are evenly spaced in all three tensors.
void describe_rows(NormParams& params, const Argument& x, const Argument& residual, const Argument& out) {
  const std::pair<const Argument&, NormTensor&> tensors[] = {
      {x, params.x}, {residual, params.residual}, {out, params.out}};
  for (auto [argument, tensor] : tensors) tensor = {argument.data, argument.strides.back(), {}};

  int count = 0;
  for (int dim = x.rank() - 2; dim >= 0; --dim) {
    if (x.sizes[dim] == 1) continue;
    bool merges = count > 0;
    for (auto [argument, tensor] : tensors) {
      merges = merges && argument.strides[dim] == tensor.row_strides[count - 1] * params.row_sizes[count - 1];
    }
    if (merges) {
      params.row_sizes[count - 1] *= x.sizes[dim];
      continue;
    }
    if (count == kMaxRowDims) {
      refuse("x must have at most ", kMaxRowDims, " leading dimensions whose strides do not merge, got shape ",
             describe(x.sizes), " with strides ", describe(x.strides));
    }
    for (auto [argument, tensor] : tensors) tensor.row_strides[count] = argument.strides[dim];
    params.row_sizes[count++] = x.sizes[dim];
  }
  params.num_row_dims = std::max(count, 1);
}

}  // namespace

NormParams describe_norm(const Argument& x, const OptionalArgument& residual, const Argument& weight, double eps,
                         bool round_first, const OptionalArgument& out) {
  x.expect_dtype(kFloats);
  if (x.rank() == 0) refuse("x must have shape [..., width], got a scalar");
  weight.expect(x, {x.scalar_type, ScalarType::Float}, {x.sizes.back()}, "the width of x");
  if (!std::isfinite(eps) || eps < 0) refuse("eps must be finite and not negative, got ", eps);
  const auto expect_output = [&](const Argument& written) {
    written.expect_like(x);
    written.expect_writable();
    written.expect_same_as_or_apart_from(x);
    written.expect_apart_from(weight);
  };
  if (residual) expect_output(*residual);
  if (residual && out) out->expect_apart_from(*residual);
  if (out) expect_output(*out);

  NormParams params{};
  if (x.numel == 0) return params;
  params.width = x.sizes.back();
  params.num_rows = x.numel / params.width;
  params.eps = static_cast<float>(eps);
  params.round_first = round_first;
  params.dtype = x.dtype();
  params.weight_dtype = weight.dtype();
  params.weight = weight.data;
  params.weight_stride = weight.strides[0];
  describe_rows(params, x, residual ? *residual : x, out ? *out : x);
  if (!residual) params.residual.data = nullptr;
  return params;
}

namespace {

NormParams rms_norm(Call& call, const Argument& x, const Argument& weight, double eps, bool round_first) {
  return describe_norm(x, std::nullopt, weight, eps, round_first, call.out_laid_out_as(x));
}

NormParams add_rms_norm(Call& call, const Argument& x, const Argument& residual, const Argument& weight, double eps,
                        bool round_first) {
  return describe_norm(x, residual, weight, eps, round_first, call.out_laid_out_as(x));
}

PYOPS_DEFINE_OP_WITH_OUT(rms_norm, launch_rms_norm, 1, "Tensor x, Tensor weight, float eps, bool round_first")
PYOPS_DEFINE_OP_WITH_OUT(add_rms_norm, launch_rms_norm, 1,
                         "Tensor x, Tensor(a!) residual, Tensor weight, float eps, bool round_first")

}  // namespace
}  // namespace pyops
