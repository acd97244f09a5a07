// An op's results, which it asks for in the order of its schema. Those that it does not ask for are None.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "bindings/argument.h"

namespace pyops {

// It owns bare handles, since wrapping each in a Tensor and out again is a tenth of a router's time on the host.
class Results {
 public:
  explicit Results(AtenTensorHandle out) : out_(out) {}
  Results(const Results&) = delete;
  ~Results() {
    if (out_) aoti_torch_delete_tensor_object(out_);
    while (count_ > 0) aoti_torch_delete_tensor_object(handles_[--count_]);
  }

  // The caller's `out` if there is one, or else a contiguous tensor like `x`, or of these sizes.
  Argument out(const Argument& x) { return out(x, x.sizes); }
  Argument out(const Argument& x, Sizes sizes) {
    return {"out", out_ ? out_ : keep(new_tensor(sizes, x.dtype_code, x))};
  }

  // The same, but a new tensor keeps the order of x's strides, as that of an elementwise op of torch's does.
  Argument out_laid_out_as(const Argument& x, const Tensor& tensor) {
    if (out_ || x.is_contiguous()) return out(x);
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(torch::stable::empty_like(tensor).get(), &handle));
    return {"out", keep(handle)};
  }

  // A contiguous tensor of float, int32_t or int64_t, on the device of `other`.
  template <typename T>
  T* add(Sizes sizes, const Argument& other) {
    const int32_t dtype = std::is_same_v<T, float> ? aoti_torch_dtype_float32()
                          : sizeof(T) == 4         ? aoti_torch_dtype_int32()
                                                   : aoti_torch_dtype_int64();
    void* data;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(keep(new_tensor(sizes, dtype, other)), &data));
    return static_cast<T*>(data);
  }

  // The dispatcher then owns them.
  void move_to(StableIValue* stack, int num_results) {
    for (; count_ < num_results; ++count_)
      TORCH_ERROR_CODE_CHECK(aoti_torch_new_uninitialized_tensor(handles_ + count_));
    while (count_ > 0) --count_, stack[count_] = torch::stable::detail::from(handles_[count_]);
  }

 private:
  AtenTensorHandle keep(AtenTensorHandle handle) { return handles_[count_++] = handle; }

  AtenTensorHandle out_;
  AtenTensorHandle handles_[5];
  int count_ = 0;
};

}  // namespace pyops
