#include <cmath>

#include "bindings/op.h"
#include "sampling/sample.h"

namespace pyops {
namespace {

RowValues one_for_each_row(const Argument& values, const Argument& logits, bool is_integer = false) {
  static constexpr ScalarType kIntegers[] = {ScalarType::Int, ScalarType::Long};
  static constexpr ScalarType kReals[] = {ScalarType::Float, ScalarType::Double};
  values.expect(logits, is_integer ? kIntegers : kReals, {logits.sizes[0]}, "one for each row of logits");
  return {.data = values.data,
          .stride_bytes = values.strides[0] * values.element_bytes,
          .is_wide = values.element_bytes == 8,
          .is_integer = is_integer};
}

// An option's tensor, if there is one, stands in for its number.
SampleParams sample(Call& call, const Argument& logits, const Argument& uniforms, double temperature,
                    const OptionalArgument& temperatures, int64_t top_k, const OptionalArgument& top_ks, double top_p,
                    const OptionalArgument& top_ps, double min_p, const OptionalArgument& min_ps) {
  logits.expect_dtype(kFloats);
  logits.expect_rank(2, "[rows, vocab]");
  if (logits.sizes[0] >= kMaxSampleSize || logits.sizes[1] >= kMaxSampleSize || logits.sizes[1] == 0) {
    refuse("logits must have at least one token, and sizes below 2**30, got shape ", describe(logits.sizes));
  }
  if (!std::isfinite(temperature) || temperature < 0)
    refuse("temperature must be finite and not negative, got ", temperature);
  if (top_k < 0) refuse("top_k must be positive, or 0 for no limit, got ", top_k);
  if (!(top_p >= 0 && top_p <= 1)) refuse("top_p must be from 0 to 1, got ", top_p);
  if (!(min_p >= 0 && min_p <= 1)) refuse("min_p must be from 0 to 1, got ", min_p);

  const auto option = [&]<typename Number>(const char* name, Number number, const OptionalArgument& tensor) {
    return tensor ? one_for_each_row(tensor->named(name), logits, std::is_integral_v<Number>)
                  : RowValues{.number = static_cast<double>(number)};
  };
  const bool has_dense_rows = logits.strides[1] == 1;
  return {.logits = has_dense_rows ? logits.data : call.contiguous<void>(logits),
          .row_stride = has_dense_rows ? logits.strides[0] : logits.sizes[1],
          .num_rows = logits.sizes[0],
          .vocab = static_cast<int>(logits.sizes[1]),
          .dtype = logits.dtype(),
          .options = {one_for_each_row(uniforms, logits), option("temperature", temperature, temperatures),
                      option("top_k", top_k, top_ks), option("top_p", top_p, top_ps), option("min_p", min_p, min_ps)},
          .tokens = call.result<int64_t>({logits.sizes[0]}, logits)};
}

PYOPS_DEFINE_OP(sample, launch_sample, 1,
                "Tensor logits, Tensor uniforms, float temperature, Tensor? temperatures, int top_k, Tensor? top_ks, "
                "float top_p, Tensor? top_ps, float min_p, Tensor? min_ps")

}  // namespace
}  // namespace pyops
