// FlashInfer's bf16 norms over contiguous rows, for ctypes. Each returns its launch's status.
#include <flashinfer/norm.cuh>

namespace {

constexpr bool kDependentLaunch = __CUDA_ARCH_LIST__ >= 900;
constexpr float kEps = 1e-5f;

}  // namespace

extern "C" cudaError_t rms_norm(nv_bfloat16* x, nv_bfloat16* weight, nv_bfloat16* out, int rows, int width,
                                cudaStream_t stream) {
  return flashinfer::norm::RMSNorm(x, weight, out, rows, width, /*stride_input=*/width, /*stride_output=*/width, kEps,
                                   kDependentLaunch, stream);
}

extern "C" cudaError_t add_rms_norm(nv_bfloat16* x, nv_bfloat16* residual, nv_bfloat16* weight, int rows, int width,
                                    cudaStream_t stream) {
  return flashinfer::norm::FusedAddRMSNorm(x, residual, weight, rows, width, /*stride_input=*/width,
                                           /*stride_residual=*/width, kEps, kDependentLaunch, stream);
}
