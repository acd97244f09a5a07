// The tensors that one call of an op makes: its results, and copies of inputs that its kernels cannot read in place.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <vector>

#include "bindings/argument.h"

namespace pyops {

// An op asks for its results in the order of its schema, and those that it does not ask for are None. They are bare
// handles, since wrapping each in a Tensor and out again is a tenth of a router's time on the host.
class Call {
 public:
  explicit Call(AtenTensorHandle out) : out_(out) {}
  Call(const Call&) = delete;
  ~Call() {
    if (out_) aoti_torch_delete_tensor_object(out_);
    while (count_ > 0) aoti_torch_delete_tensor_object(handles_[--count_]);
  }

  // The caller's `out` if there is one, or else a contiguous tensor like `x`, or of these sizes.
  Argument out(const Argument& x) { return out(x, x.sizes); }
  Argument out(const Argument& x, Sizes sizes) {
    return {"out", out_ ? out_ : keep(new_tensor(sizes, x.dtype_code, x))};
  }

  // The same, but a new tensor keeps the order of x's strides, as that of an elementwise op of torch's does.
  Argument out_laid_out_as(const Argument& x) {
    if (out_ || x.is_contiguous()) return out(x);
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(torch::stable::empty_like(*x.input).get(), &handle));
    return {"out", keep(handle)};
  }

  // A contiguous tensor of float, int32_t or int64_t, on the device of `other`.
  template <typename T>
  T* result(Sizes sizes, const Argument& other) {
    const int32_t dtype = std::is_same_v<T, float> ? aoti_torch_dtype_float32()
                          : sizeof(T) == 4         ? aoti_torch_dtype_int32()
                                                   : aoti_torch_dtype_int64();
    void* data;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(keep(new_tensor(sizes, dtype, other)), &data));
    return static_cast<T*>(data);
  }

  // The argument's own data if that is contiguous and aligned, or on the CPU; otherwise a copy's.
  template <typename T>
  T* contiguous(const Argument& argument, size_t alignment = 1) {
    const bool suits = argument.is_contiguous() && reinterpret_cast<uintptr_t>(argument.data) % alignment == 0;
    if (suits || !argument.is_cuda()) return static_cast<T*>(argument.data);
    const Tensor& copy = copies_.emplace_back(new_tensor(argument.sizes, argument.dtype_code, argument));
    TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.get(), argument.input->get(), false));
    return static_cast<T*>(copy.data_ptr());
  }

  // The dispatcher then owns them.
  void move_results_to(StableIValue* stack, int num_results) {
    for (; count_ < num_results; ++count_)
      TORCH_ERROR_CODE_CHECK(aoti_torch_new_uninitialized_tensor(handles_ + count_));
    while (count_ > 0) --count_, stack[count_] = torch::stable::detail::from(handles_[count_]);
  }

 private:
  // A contiguous tensor on the device of `other`, which the caller owns.
  static AtenTensorHandle new_tensor(Sizes sizes, int32_t dtype_code, const Argument& other) {
    std::vector<int64_t> strides(sizes.size());
    int64_t stride = 1;
    for (size_t dim = sizes.size(); dim-- > 0; stride *= std::max<int64_t>(sizes[dim], 1)) strides[dim] = stride;
    AtenTensorHandle handle;
    if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype_code, other.device_type,
                                 other.device_index, &handle) != AOTI_TORCH_SUCCESS) {
      throw std::runtime_error("pyops is out of memory for a result of shape " + describe(sizes));
    }
    return handle;
  }

  AtenTensorHandle keep(AtenTensorHandle handle) { return handles_[count_++] = handle; }

  AtenTensorHandle out_;
  AtenTensorHandle handles_[5];
  int count_ = 0;
  std::vector<Tensor> copies_;
};

}  // namespace pyops
