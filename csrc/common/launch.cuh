// Launches a kernel, as a programmatic dependent of the one before it where the GPU allows.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string_view>

#include "common/runtime.h"

#define PYOPS_TRY(call)                                                     \
  do {                                                                      \
    if (const Status status = (call); status != cudaSuccess) return status; \
  } while (false)

namespace pyops {

constexpr int kMaxDevices = 128;  // torch numbers them in a signed byte

// What a block may have on sm_86, sm_89 and sm_120.
constexpr int kPortableSharedBytes = 99 * 1024;
constexpr int kHopperSharedBytes = 227 * 1024;

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes;
};

template <cudaDeviceAttr kAttribute>
int device_attribute(int device) {
  static std::atomic<int> cache[kMaxDevices];
  int value = cache[device].load(std::memory_order_relaxed);
  if (value == 0 && cudaDeviceGetAttribute(&value, kAttribute, device) == cudaSuccess) cache[device] = value;
  return value;
}

// Whether to go beyond what every GPU has.
inline bool use_hopper_kernels(int device) {
  static const bool portable = [] {
    const char* setting = std::getenv("PYOPS_PORTABLE_KERNELS");
    return setting && std::string_view(setting) == "1";
  }();
  return !portable && device_attribute<cudaDevAttrComputeCapabilityMajor>(device) == 9;
}

inline int tune(const char* name, int otherwise) {  // TUNING
  const char* setting = std::getenv(name);
  return setting ? std::atoi(setting) : otherwise;
}

// The kernel must call wait_for_earlier_kernels(). kMaxSharedBytes bounds shape.shared_bytes over all its launches.
template <auto kKernel, int kMaxSharedBytes = 0, typename... Arguments>
Status launch_kernel(const LaunchShape& shape, Queue queue, const Arguments&... arguments) {
  // What the code was compiled for decides, not the GPU: sm_80's PTX runs on an H100, but lacks the wait.
  static std::atomic<int> compiled_for[kMaxDevices];
  if (compiled_for[queue.device] == 0) {
    cudaFuncAttributes attributes;
    PYOPS_TRY(cudaFuncGetAttributes(&attributes, kKernel));
    if constexpr (kMaxSharedBytes > 0) {
      const int most = std::min(kMaxSharedBytes, device_attribute<cudaDevAttrMaxSharedMemoryPerBlockOptin>(queue.device));
      PYOPS_TRY(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    }
    compiled_for[queue.device] = attributes.ptxVersion;
  }

  cudaLaunchAttribute dependent{};
  dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = shape.block,
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = queue.stream,
                                  .attrs = &dependent,
                                  .numAttrs = compiled_for[queue.device] >= 90};
  return cudaLaunchKernelEx(&config, kKernel, arguments...);
}

}  // namespace pyops
