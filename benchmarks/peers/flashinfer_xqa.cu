// FlashInfer's XQA decode over contiguous [pages, page_size, kv_heads, dim] caches, for ctypes.
// The page size, head size and head group are compile-time definitions. Returns null, or a message if it failed.
#include <exception>
#include <string>

#include "mha.h"

extern "C" const char* decode(InputHead const* q, GMemCacheHead* k_cache, GMemCacheHead* v_cache,
                              KVCachePageIndex const* page_table, uint32_t const* kv_lens, float const* sinks,
                              OutputHead* out, uint32_t* semaphores, void* scratch, int batch, int max_pages,
                              int num_kv_heads, int window, int num_sms, cudaStream_t stream) {
  constexpr bool kDependentLaunch = __CUDA_ARCH_LIST__ >= 900;
  const uint64_t token_stride = uint64_t{HEAD_ELEMS} * num_kv_heads;
  try {
    // The kernel itself divides the scores by sqrt(dim); qScale is a further factor.
    launchMHAFlashInfer(num_sms, num_kv_heads, window, /*qScale=*/1.0f, /*qScalePtr=*/nullptr, out, q, sinks, k_cache,
                        v_cache, page_table, /*maxSeqLen=*/max_pages * TOKENS_PER_PAGE, kv_lens, batch,
                        /*kvCacheScale=*/1.0f, /*kvScalePtr=*/nullptr, semaphores, scratch, kDependentLaunch,
                        /*kv_stride_page=*/token_stride * TOKENS_PER_PAGE, token_stride, /*kv_stride_head=*/HEAD_ELEMS,
                        stream);
    return nullptr;
  } catch (const std::exception& failure) {
    static std::string message;
    message = failure.what();
    return message.c_str();
  }
}
