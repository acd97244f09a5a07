// Registers an op with torch's dispatcher, and connects its launcher to torch's stream and allocator.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include <memory>
#include <string>

#include "bindings/argument.h"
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

  Stream stream() const {
    void* handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_, &handle));
    return {device_, static_cast<CUstream_st*>(handle)};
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

// `describe` checks an op's arguments and returns its launcher's parameters; an overload of
// `Status launch(const Params&, CudaCall&)` queues the kernels. Outputs are mutable arguments.
template <auto describe>
struct Op;

template <typename Params, typename... Rest, Params (*describe)(const Tensor&, Rest...)>
struct Op<describe> {
  static void check(const Tensor& first, Rest... rest) { describe(first, rest...); }

  static void run_on_cuda(const Tensor& first, Rest... rest) {
    [[maybe_unused]] const Params params = describe(first, rest...);
#ifdef PYOPS_WITH_CUDA
    int current_device;
    expect_success(cudaGetDevice(&current_device));
    CudaCall call(first.get_device_index(), current_device);
    expect_success(launch(params, call));
#else
    throw std::runtime_error(
        "pyops was built without its CUDA kernels. Put nvcc on PATH or set CUDA_HOME, then rebuild it from its source "
        "folder: pip install --force-reinstall --no-deps .");
#endif
  }
};

}  // namespace pyops

// Defines `name` for CUDA, and `check_<name>`, which the CPU path calls first.
#define PYOPS_DEFINE_OP(name, arguments)                                                                         \
  using name##_op = ::pyops::Op<name>;                                                                           \
  STABLE_TORCH_LIBRARY_FRAGMENT(pyops, library) {                                                                \
    library.def(#name "(" arguments ") -> ()");                                                                  \
    library.def("check_" #name "(" arguments ") -> ()");                                                         \
  }                                                                                                              \
  STABLE_TORCH_LIBRARY_IMPL(pyops, CPU, library) { library.impl("check_" #name, TORCH_BOX(&name##_op::check)); } \
  STABLE_TORCH_LIBRARY_IMPL(pyops, CUDA, library) { library.impl(#name, TORCH_BOX(&name##_op::run_on_cuda)); }

// Defines a CUDA op that allocates its results and calls another. That costs the host a fifth less than allocating
// them in Python and converting every argument.
#define PYOPS_DEFINE_SHORTCUT(name, signature)                                    \
  STABLE_TORCH_LIBRARY_FRAGMENT(pyops, library) { library.def(#name signature); } \
  STABLE_TORCH_LIBRARY_IMPL(pyops, CUDA, library) { library.impl(#name, TORCH_BOX(&name)); }
