// A tensor argument with its name, and the checks that the ops make of one. A failed check is a ValueError.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "common/dtype.h"

namespace pyops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;
using ScalarTypes = torch::headeronly::HeaderOnlyArrayRef<ScalarType>;

constexpr ScalarType kFloats[] = {ScalarType::BFloat16, ScalarType::Half, ScalarType::Float};

template <typename... Parts>
[[noreturn, gnu::cold]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  message << "pyops: ";  // Python knows a refusal by this, where torch has dropped the exception's type
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

std::string describe(Sizes sizes);

class Argument {
 public:
  Argument(std::string_view name, AtenTensorHandle handle, const Tensor* input = nullptr);

  std::string_view name;
  const Tensor* input;  // null for a result
  void* data;
  Sizes sizes;
  Sizes strides;       // in elements
  int32_t dtype_code;  // the C interface's
  ScalarType scalar_type;
  int32_t device_type;
  int32_t device_index;
  int64_t element_bytes;
  int64_t numel;

  // For a tensor that the user knows by another name than the schema's.
  Argument named(std::string_view other_name) const;

  int rank() const { return static_cast<int>(sizes.size()); }
  Dtype dtype() const;
  bool is_contiguous() const;
  bool is_cuda() const { return device_type == aoti_torch_device_type_cuda(); }

  void expect_device_of(const Argument& other) const;
  void expect_dtype(ScalarTypes allowed) const;
  void expect_tensor_core_dtype() const;  // 16 bits on a GPU, and any of kFloats on the CPU
  void expect_rank(int expected, const char* layout) const;
  void expect_shape(Sizes expected, const char* meaning) const;

  // Each checks the device, then the dtype, then the shape or just the rank.
  void expect(const Argument& device_of, ScalarTypes allowed, Sizes shape, const char* meaning) const;
  void expect_like(const Argument& other) const;
  void expect_matrix(const Argument& device_of, ScalarType type, const char* layout) const;

  void expect_contiguous() const;
  void expect_vector_rows() const;  // each run along the last dimension is dense and starts on 16 bytes
  void expect_writable() const;     // no two elements share an address

  // Both catch tensors that begin at one address, and dense ones that overlap. Views with gaps may interleave in one
  // buffer, as slices of a fused projection do.
  void expect_apart_from(const Argument& other) const;
  void expect_same_as_or_apart_from(const Argument& other) const;

 private:
  bool is_dense() const;
};

using OptionalArgument = std::optional<Argument>;

}  // namespace pyops
