// An op's results, which it asks for in the order of its schema. Those that it does not ask for are None.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <tuple>
#include <utility>

#include "bindings/argument.h"

namespace pyops {

class Results {
 public:
  explicit Results(const Tensor* out) : out_(out) {}

  // The caller's `out` if there is one, or else a contiguous tensor like `x`.
  Argument out(const Argument& x) { return {"out", out_ ? *out_ : keep(new_tensor(x.sizes, x.dtype_code(), x))}; }

  // The same, but a new tensor keeps the order of x's strides, as that of an elementwise op of torch's does.
  Argument out_laid_out_as(const Tensor& tensor) {
    const Argument x("x", tensor);
    return out_ || x.is_contiguous() ? out(x) : Argument("out", keep(torch::stable::empty_like(tensor)));
  }

  // A contiguous tensor of float or int32_t, on the device of `other`.
  template <typename T>
  T* add(Sizes sizes, const Argument& other) {
    const int32_t dtype = std::is_same_v<T, float> ? aoti_torch_dtype_float32() : aoti_torch_dtype_int32();
    return static_cast<T*>(keep(new_tensor(sizes, dtype, other)).data_ptr());
  }

  // Nothing, a tensor or a tuple.
  template <size_t... kIndices>
  auto take(std::index_sequence<kIndices...>) {
    [[maybe_unused]] const auto get = [&](size_t index) {
      return tensors_[index] ? std::move(*tensors_[index]) : Tensor();
    };
    if constexpr (sizeof...(kIndices) > 1)
      return std::tuple(get(kIndices)...);
    else
      return (get(kIndices), ...);
  }

 private:
  const Tensor& keep(Tensor tensor) { return tensors_[count_++].emplace(std::move(tensor)); }

  const Tensor* out_;
  std::optional<Tensor> tensors_[5];
  int count_ = 0;
};

}  // namespace pyops
