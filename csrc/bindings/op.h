// Registers an op with torch's dispatcher, and connects its launcher to torch's stream and allocator.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include <memory>
#include <string>
#include <tuple>
#include <utility>

#include "bindings/call.h"
#include "common/runtime.h"

#ifdef PYOPS_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

// Weak, because they live in libtorch_cuda, which a CPU build of torch lacks.
extern "C" {
#define PYOPS_WEAK [[gnu::weak, gnu::visibility("default")]]
PYOPS_WEAK AOTITorchError aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);
PYOPS_WEAK AOTITorchError aoti_torch_cuda_caching_allocator_raw_alloc(uint64_t bytes, void** memory);
PYOPS_WEAK AOTITorchError aoti_torch_cuda_caching_allocator_raw_delete(void* memory);
#undef PYOPS_WEAK
}

namespace pyops {

// One call of an op on a CUDA device, which stays current for as long as this lives.
class CudaCall final : public ScratchAllocator {
 public:
  CudaCall(int device, int current_device) : device_(device) {
    if (device != current_device) guard();
  }

  Stream stream() {
    void* handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_, &handle));
    return {device_, static_cast<CUstream_st*>(handle), this};
  }

  void* allocate(size_t bytes) override {
    guard();  // torch allocates on the device that it takes to be current, which it may not have told CUDA yet
    void* memory;
    if (aoti_torch_cuda_caching_allocator_raw_alloc(bytes, &memory) != AOTI_TORCH_SUCCESS) {
      throw std::runtime_error("pyops is out of memory for " + std::to_string(bytes) + " bytes of scratch");
    }
    scratch_.reset(memory);
    return memory;
  }

 private:
  void guard() {
    if (!guard_) guard_ = std::make_unique<torch::stable::accelerator::DeviceGuard>(device_);
  }

  struct Free {
    void operator()(void* memory) const { aoti_torch_cuda_caching_allocator_raw_delete(memory); }
  };

  int device_;
  std::unique_ptr<torch::stable::accelerator::DeviceGuard> guard_;
  std::unique_ptr<void, Free> scratch_;
};

#ifdef PYOPS_WITH_CUDA
inline void expect_success(Status status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // reported here, so not again by the next launch
  if (status == cudaErrorNoKernelImageForDevice) {
    throw std::runtime_error(
        "pyops was not compiled for this GPU (see `pyops info`). It needs compute capability 8.0 or later; "
        "reinstall it with TORCH_CUDA_ARCH_LIST set to this GPU's.");
  }
  std::string cause = cudaGetErrorString(static_cast<cudaError_t>(status));
  int driver = 0;
  if (cudaDriverGetVersion(&driver) == cudaSuccess && driver < CUDART_VERSION) {
    const auto dotted = [](int version) {
      return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
    };
    cause += ". pyops was built with CUDA " + dotted(CUDART_VERSION) + ", and the driver supports " + dotted(driver);
    if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion)
      cause += ": update the driver, or rebuild pyops with an older toolkit";
  }
  throw std::runtime_error("pyops could not launch a kernel: " + cause);
}
#endif

// What a binding's parameter of type T is on the dispatcher's stack.
template <typename T>
using OnStack = std::conditional_t<std::is_same_v<T, Argument>, Tensor,
                                   std::conditional_t<std::is_same_v<T, OptionalArgument>, std::optional<Tensor>, T>>;

auto as_parameter(std::string_view, auto scalar) { return scalar; }
inline Argument as_parameter(std::string_view name, const Tensor& tensor) { return {name, tensor.get(), &tensor}; }
inline OptionalArgument as_parameter(std::string_view name, const std::optional<Tensor>& tensor) {
  return tensor ? std::make_optional<Argument>(name, tensor->get(), &*tensor) : std::nullopt;
}

// The last word of one of a schema's arguments.
consteval std::string_view argument_name(std::string_view arguments, size_t index) {
  for (; index > 0; --index) arguments.remove_prefix(arguments.find(',') + 1);
  const std::string_view argument = arguments.substr(0, arguments.find(','));
  return argument.substr(argument.rfind(' ') + 1);
}

// `describe` checks an op's arguments, asks for its results, and returns the parameters with which `launch` queues the
// kernels. Given CPU tensors, the op stops short of that, and Python fills the results in.
template <auto launch, const char* kSchemaArguments, typename Params, typename... Arguments, size_t... kIndices>
void run(Params (*describe)(Call&, Arguments...), StableIValue* stack, bool has_out, int num_results,
         std::index_sequence<kIndices...>) {
  using torch::stable::detail::to;
  const std::tuple arguments{to<OnStack<std::decay_t<Arguments>>>(stack[kIndices])...};
  Call call(has_out ? to<AtenTensorHandle>(stack[sizeof...(Arguments)]) : nullptr);
  [[maybe_unused]] const Params params =
      describe(call, as_parameter(argument_name(kSchemaArguments, kIndices), std::get<kIndices>(arguments))...);
  if (const Tensor& first = std::get<0>(arguments); first.is_cuda()) {
#ifdef PYOPS_WITH_CUDA
    int current_device;
    expect_success(cudaGetDevice(&current_device));
    CudaCall cuda(first.get_device_index(), current_device);
    expect_success(launch(params, cuda.stream()));
#else
    throw std::runtime_error(
        "pyops was built without its CUDA kernels. Put nvcc on PATH or set CUDA_HOME, then rebuild it from its source "
        "folder: pip install --force-reinstall --no-deps .");
#endif
  }
  call.move_results_to(stack, num_results);
}

// Either overload, as the dispatcher calls it.
template <auto describe, auto launch, const char* kSchemaArguments>
void boxed(StableIValue* stack, uint64_t num_arguments, uint64_t num_results) {
  constexpr size_t kInputs = []<typename Params, typename... Arguments>(Params (*)(Call&, Arguments...)) {
    return sizeof...(Arguments);
  }(describe);
  run<launch, kSchemaArguments>(describe, stack, num_arguments > kInputs, num_results,
                                std::make_index_sequence<kInputs>());
}

inline std::string schema(const std::string& signature, int num_results) {
  std::string results;
  for (int i = 0; i < num_results; ++i) results += i == 0 ? "Tensor" : ", Tensor";
  return signature + " -> (" + results + ")";
}

}  // namespace pyops

#define PYOPS_DEFINE_OVERLOAD(name, describe, launch, num_results, arguments)          \
  STABLE_TORCH_LIBRARY_FRAGMENT(pyops, library) {                                      \
    library.def(schema(name "(" + std::string(arguments) + ")", num_results).c_str()); \
  }                                                                                    \
  STABLE_TORCH_LIBRARY_IMPL(pyops, CUDA, library) {                                    \
    static constexpr char kArguments[] = arguments;                                    \
    library.impl(name, &boxed<describe, launch, kArguments>);                          \
  }

// Defines an op that returns new tensors. The function `name` gets each tensor as an Argument with the schema's name.
#define PYOPS_DEFINE_OP(name, launch, num_results, arguments) \
  PYOPS_DEFINE_OVERLOAD(#name, name, launch, num_results, arguments)

// The same, and `name.out`, which writes the first result to one more argument. Unlike torch's own, it returns only
// the others: torch.compile cannot trace a custom op that returns its argument. And `out` is positional, since a
// keyword would cost the host half a microsecond.
#define PYOPS_DEFINE_OP_WITH_OUT(name, launch, num_results, arguments) \
  PYOPS_DEFINE_OP(name, launch, num_results, arguments)                \
  PYOPS_DEFINE_OVERLOAD(#name ".out", name, launch, num_results - 1, arguments ", Tensor(z!) out")
