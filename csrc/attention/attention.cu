// Chooses the kernels for an attention call. The host knows shapes but no lengths, so every choice here is about speed
// alone: each kernel is right for any lengths.

#include "attention/kernels.cuh"

namespace pyops {
namespace {

constexpr int kDecodeRows = 64;       // up to here, a sequence's rows are too few to fill a prefill tile
constexpr int kMixedDecodeRows = 32;  // beside prefills, one tile of the decode kernel
constexpr int kFewKeys = 1024;        // up to here, splitting a sequence's keys cannot pay for a second launch

Status launch_best_prefill(const AttentionParams& p, int decoded_q_len, Stream stream) {
#ifdef PYOPS_WITH_HOPPER
  if (!p.cache.is_fp8 && use_hopper_kernels(stream.device)) return launch_prefill_hopper(p, decoded_q_len, stream);
#endif
  return launch_prefill(p, decoded_q_len, stream);
}

}  // namespace

Status launch_attention(const AttentionParams& p, ScratchAllocator& scratch, Stream stream) {
  if (p.num_tokens == 0) return cudaSuccess;
  // One kernel that never splits keys sums every query in one order.
  if (p.batch_invariant || p.batch == 0) return launch_prefill(p, 0, stream);

  const int max_rows = p.max_q_len * p.group_size.value;
  const bool may_be_long = max_visible_keys(p, 1) > kFewKeys;
  const int64_t prefill_tiles = int64_t{ceil_div(max_rows, kHopperTileRows)} * p.batch * p.cache.num_heads;
  const bool prefill_would_idle = prefill_tiles * 4 <= device_attribute<cudaDevAttrMultiProcessorCount>(stream.device);
  if (p.max_q_len == 1 || max_rows <= kDecodeRows || (may_be_long && prefill_would_idle)) {
    return launch_decode(p, p.max_q_len, scratch, stream);
  }

  const int short_q_len = std::max(1, kMixedDecodeRows / p.group_size.value);
  const int64_t shortest_q_len = p.num_tokens - int64_t{p.batch - 1} * p.max_q_len;  // if no row is padding
  if (!may_be_long || shortest_q_len > short_q_len) return launch_best_prefill(p, 0, stream);
  PYOPS_TRY(launch_decode(p, short_q_len, scratch, stream));
  return launch_best_prefill(p, short_q_len, stream);
}

}  // namespace pyops
