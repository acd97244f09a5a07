// FlashInfer's bf16 norms over contiguous rows, for ctypes. Each returns null, or a message if it failed.
#include <flashinfer/norm.cuh>

namespace {

constexpr bool kDependentLaunch = __CUDA_ARCH_LIST__ >= 900;

const char* message(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

}  // namespace

extern "C" const char* rms_norm(nv_bfloat16* x, nv_bfloat16* weight, nv_bfloat16* out, int rows, int width, float eps,
                                cudaStream_t stream) {
  return message(flashinfer::norm::RMSNorm(x, weight, out, rows, width, /*stride_input=*/width,
                                           /*stride_output=*/width, eps, kDependentLaunch, stream));
}

extern "C" const char* add_rms_norm(nv_bfloat16* x, nv_bfloat16* residual, nv_bfloat16* weight, int rows, int width,
                                    float eps, cudaStream_t stream) {
  return message(flashinfer::norm::FusedAddRMSNorm(x, residual, weight, rows, width, /*stride_input=*/width,
                                                   /*stride_residual=*/width, eps, kDependentLaunch, stream));
}
