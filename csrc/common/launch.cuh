// Launches a kernel, as a programmatic dependent of the one before it where the GPU allows.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>

#include "common/config.h"
#include "common/runtime.h"

#define PYOPS_TRY(call)                                                     \
  do {                                                                      \
    if (const Status status = (call); status != cudaSuccess) return status; \
  } while (false)

namespace pyops {

#ifdef PYOPS_WITH_HOPPER
constexpr bool kHasHopperKernels = true;
#else
constexpr bool kHasHopperKernels = false;
#endif

constexpr int kMaxDevices = 128;  // torch numbers them in a signed byte

// What a block may have on sm_86, sm_89 and sm_120.
constexpr int kPortableSharedBytes = 99 * 1024;
constexpr int kHopperSharedBytes = 227 * 1024;
// For a kernel whose blocks share their SMs with the next one's. CUDA would set aside only what this kernel needs.
constexpr int kAllSharedBytes = 226 * 1024;

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes;
  unsigned cluster = 1;  // blocks, along x; more need sm_90
};

template <cudaDeviceAttr kAttribute>
int device_attribute(int device) {
  static std::atomic<int> cache[kMaxDevices];
  int value = cache[device].load(std::memory_order_relaxed);
  if (value == 0 && cudaDeviceGetAttribute(&value, kAttribute, device) == cudaSuccess) cache[device] = value;
  return value;
}

inline Gpu describe_gpu(int device) {
  static const bool may_be_hopper = kHasHopperKernels && !is_switched_on("PYOPS_PORTABLE_KERNELS");
  return {.num_sms = device_attribute<cudaDevAttrMultiProcessorCount>(device),
          .is_hopper = may_be_hopper && device_attribute<cudaDevAttrComputeCapabilityMajor>(device) == 9};
}

// What the code was compiled for decides, not the GPU: sm_80's PTX runs on an H100, but lacks the wait.
inline bool use_dependent_launch(int compiled_for) {
  static const bool disabled = is_switched_on("PYOPS_DISABLE_PDL");
  return !disabled && compiled_for >= 90;
}

inline bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status;
  return cudaStreamIsCapturing(stream.handle, &status) == cudaSuccess && status == cudaStreamCaptureStatusActive;
}

// A launch as CUDA takes it.
struct LaunchConfig : cudaLaunchConfig_t {
  cudaLaunchAttribute attributes[2] = {};

  LaunchConfig(const LaunchShape& shape, Stream stream, bool is_dependent)
      : cudaLaunchConfig_t{shape.grid, shape.block, static_cast<size_t>(shape.shared_bytes), stream.handle,
                           attributes} {
    if (shape.cluster > 1) {
      attributes[numAttrs].id = cudaLaunchAttributeClusterDimension;
      attributes[numAttrs++].val.clusterDim = {shape.cluster, 1, 1};
    }
    if (is_dependent) {
      attributes[numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;
};

// Allows a kernel its shared memory, once for each device, and gives the architecture that it was compiled for.
template <auto kKernel, int kMaxSharedBytes>
Status prepare_kernel(int device, int* compiled_for) {
  static std::atomic<int> cache[kMaxDevices];
  if ((*compiled_for = cache[device]) != 0) return cudaSuccess;
  cudaFuncAttributes attributes;
  PYOPS_TRY(cudaFuncGetAttributes(&attributes, kKernel));
  if constexpr (kMaxSharedBytes > 0) {
    const int most = std::min(kMaxSharedBytes, device_attribute<cudaDevAttrMaxSharedMemoryPerBlockOptin>(device));
    PYOPS_TRY(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  }
  if constexpr (kMaxSharedBytes == kAllSharedBytes)
    PYOPS_TRY(
        cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
  cache[device] = *compiled_for = attributes.ptxVersion;
  return cudaSuccess;
}

// The kernel must call pdl_wait(). kMaxSharedBytes bounds shape.shared_bytes over all its launches.
template <auto kKernel, int kMaxSharedBytes = 0, typename... Arguments>
Status launch_kernel(const LaunchShape& shape, Stream stream, const Arguments&... arguments) {
  int compiled_for;
  PYOPS_TRY((prepare_kernel<kKernel, kMaxSharedBytes>(stream.device, &compiled_for)));
  const LaunchConfig config(shape, stream, use_dependent_launch(compiled_for));
  return cudaLaunchKernelEx(&config, kKernel, arguments...);
}

// How many clusters the GPU holds at once, for a kernel whose launches differ only in their grid and cluster.
template <auto kKernel, int kSharedBytes>
Status count_resident_clusters(const LaunchShape& shape, Stream stream, int* count) {
  static std::atomic<int> cache[kMaxDevices][8];
  std::atomic<int>& known = cache[stream.device][shape.cluster - 1];
  if ((*count = known) != 0) return cudaSuccess;
  int compiled_for;
  PYOPS_TRY((prepare_kernel<kKernel, kSharedBytes>(stream.device, &compiled_for)));
  const LaunchConfig config(shape, {stream.device, nullptr}, false);
  PYOPS_TRY(cudaOccupancyMaxActiveClusters(count, kKernel, &config));
  known = *count;
  return cudaSuccess;
}

}  // namespace pyops
