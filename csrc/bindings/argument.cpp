#include "bindings/argument.h"

#include <algorithm>
#include <cctype>

namespace pyops {
namespace {

std::string describe(ScalarType type) {
  switch (type) {
    case ScalarType::Half:
      return "float16";
    case ScalarType::Float:
      return "float32";
    case ScalarType::Double:
      return "float64";
    case ScalarType::Byte:
      return "uint8";
    case ScalarType::Char:
      return "int8";
    case ScalarType::Short:
      return "int16";
    case ScalarType::Int:
      return "int32";
    case ScalarType::Long:
      return "int64";
    default:
      std::string name = torch::headeronly::toString(type);
      for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
      return name;
  }
}

std::string describe_device(const Argument& argument) {
  if (argument.device_type == aoti_torch_device_type_cpu()) return "cpu";
  if (argument.is_cuda()) return "cuda:" + std::to_string(argument.device_index);
  return "another kind of device";
}

}  // namespace

std::string describe(Sizes sizes) {
  std::string text;
  for (int64_t size : sizes) text.append(text.empty() ? "" : ", ").append(std::to_string(size));
  return '[' + text + ']';
}

Argument::Argument(std::string_view name, AtenTensorHandle handle, const Tensor* input) : name(name), input(input) {
  int64_t num_dims, *size_data, *stride_data;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(handle, &data) || aoti_torch_get_dim(handle, &num_dims) ||
                         aoti_torch_get_sizes(handle, &size_data) || aoti_torch_get_strides(handle, &stride_data) ||
                         aoti_torch_get_numel(handle, &numel) || aoti_torch_get_dtype(handle, &dtype_code) ||
                         aoti_torch_get_device_type(handle, &device_type) ||
                         aoti_torch_get_device_index(handle, &device_index));
  sizes = Sizes(size_data, num_dims), strides = Sizes(stride_data, num_dims);
  scalar_type = torch::stable::detail::to<ScalarType>(torch::stable::detail::from(dtype_code));
  element_bytes = aoti_torch_dtype_element_size(dtype_code);
}

Argument Argument::named(std::string_view other_name) const {
  Argument renamed = *this;
  renamed.name = other_name;
  return renamed;
}

Dtype Argument::dtype() const {
  if (scalar_type == ScalarType::BFloat16) return Dtype::kBf16;
  return scalar_type == ScalarType::Half ? Dtype::kFp16 : Dtype::kFp32;
}

void Argument::expect_rank(int expected, const char* layout) const {
  if (rank() != expected) refuse(name, " must have shape ", layout, ", got ", describe(sizes));
}

void Argument::expect_shape(Sizes expected, const char* meaning) const {
  if (sizes.equals(expected)) return;
  refuse(name, " must have shape ", describe(expected), " (", meaning, "), got ", describe(sizes));
}

void Argument::expect_dtype(ScalarTypes allowed) const {
  if (std::ranges::count(allowed, scalar_type)) return;
  std::string names;
  for (const ScalarType* type = allowed.begin(); type != allowed.end(); ++type) {
    if (std::find(allowed.begin(), type, *type) != type) continue;
    names.append(names.empty() ? "" : " or ").append(describe(*type));
  }
  refuse(name, " must have dtype ", names, ", got ", describe(scalar_type));
}

void Argument::expect_tensor_core_dtype() const {
  is_cuda() ? expect_dtype({ScalarType::BFloat16, ScalarType::Half}) : expect_dtype(kFloats);
}

void Argument::expect_device_of(const Argument& other) const {
  if (device_type == other.device_type && device_index == other.device_index) return;
  refuse(name, " must be on the device of ", other.name, ", ", describe_device(other), ", got ",
         describe_device(*this));
}

void Argument::expect_like(const Argument& other) const {
  expect_device_of(other);
  if (scalar_type != other.scalar_type) {
    refuse(name, " must have the dtype of ", other.name, ", ", describe(other.scalar_type), ", got ",
           describe(scalar_type));
  }
  if (!sizes.equals(other.sizes)) {
    refuse(name, " must have the shape of ", other.name, ", ", describe(other.sizes), ", got ", describe(sizes));
  }
}

void Argument::expect(const Argument& device_of, ScalarTypes allowed, Sizes shape, const char* meaning) const {
  expect_device_of(device_of);
  expect_dtype(allowed);
  expect_shape(shape, meaning);
}

void Argument::expect_matrix(const Argument& device_of, ScalarType type, const char* layout) const {
  expect_device_of(device_of);
  expect_dtype({type});
  expect_rank(2, layout);
}

bool Argument::is_contiguous() const {
  int64_t expected = 1;
  for (int dim = rank() - 1; dim >= 0 && numel > 0; expected *= sizes[dim--]) {
    if (sizes[dim] > 1 && strides[dim] != expected) return false;
  }
  return true;
}

void Argument::expect_contiguous() const {
  if (!is_contiguous()) refuse(name, " must be contiguous, got strides ", describe(strides));
}

void Argument::expect_vector_rows() const {
  if (numel == 0) return;
  if (strides.back() != 1) refuse(name, " must have stride 1 in its last dimension, got strides ", describe(strides));
  for (int dim = 0; dim < rank() - 1; ++dim) {
    if (sizes[dim] > 1 && strides[dim] * element_bytes % 16 != 0) {
      refuse(name, " must have strides that are multiples of 16 bytes, got ", describe(strides), " elements of ",
             element_bytes, " bytes");
    }
  }
  if (const auto excess = reinterpret_cast<uintptr_t>(data) % 16) {
    refuse(name, " must be aligned to 16 bytes, got an address ", excess, " bytes past that");
  }
}

// Sufficient, and true of every slice or permutation of a dense tensor: each dimension steps over all the smaller ones.
void Argument::expect_writable() const {
  if (numel == 0) return;
  for (int dim = 0; dim < rank(); ++dim) {
    int64_t reach = 0;
    for (int other = 0; other < rank(); ++other) {
      if (other != dim && strides[other] <= strides[dim]) reach += (sizes[other] - 1) * strides[other];
    }
    if (sizes[dim] > 1 && strides[dim] <= reach) {
      refuse(name, " is written, so its elements must not overlap, got shape ", describe(sizes), " with strides ",
             describe(strides));
    }
  }
}

bool Argument::is_dense() const {
  int64_t last = 0;
  for (int dim = 0; dim < rank(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  return last == numel - 1;
}

void Argument::expect_apart_from(const Argument& other) const {
  if (numel == 0 || other.numel == 0) return;
  const auto begin = reinterpret_cast<intptr_t>(data), other_begin = reinterpret_cast<intptr_t>(other.data);
  const bool meet =
      begin < other_begin + other.numel * other.element_bytes && other_begin < begin + numel * element_bytes;
  if (begin == other_begin || (meet && is_dense() && other.is_dense()))
    refuse(name, " must not share memory with ", other.name);
}

void Argument::expect_same_as_or_apart_from(const Argument& other) const {
  if (numel == 0 || data != other.data) return expect_apart_from(other);
  for (int dim = 0; dim < rank(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] != other.strides[dim]) {
      refuse(name, " shares memory with ", other.name, ", so it must have its strides, ", describe(other.strides),
             ", got ", describe(strides));
    }
  }
}

}  // namespace pyops
